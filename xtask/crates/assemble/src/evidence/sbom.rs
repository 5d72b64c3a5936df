//! An SPDX 2.3 document of the image's packages.
//!
//! It lists no files. SPDX demands a SHA-1 of each, which would be a fourth hash over every byte,
//! and the payload manifests already give each file's SHA-256.

use dunnage_oci::{Image, media};
use dunnage_store::Digest;
use serde_json::{Value, json};
use spdx::{Expression, ParseMode};

use super::{Description, Package};

const DOCUMENT: &str = "SPDXRef-DOCUMENT";
const IMAGE: &str = "SPDXRef-Image";
const CREATOR: &str = concat!("Tool: dunnage-", env!("CARGO_PKG_VERSION"));

pub(super) fn document(image: &Image, description: &Description) -> Value {
    let mut packages = vec![describe_image(image, description)];
    let mut relationships = vec![relationship(DOCUMENT, "DESCRIBES", IMAGE)];
    for (number, package) in description.packages().enumerate() {
        let id = format!("SPDXRef-Package-{number}");
        packages.push(describe_package(&id, package));
        relationships.push(relationship(IMAGE, "CONTAINS", &id));
    }

    json!({
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": DOCUMENT,
        "name": description.name,
        "documentNamespace": format!("urn:dunnage:sbom:{}", image.digest()),
        "comment": format!("The image's referrer of type {} lists its files.", media::FILES),
        "creationInfo": {"created": image.config()["created"], "creators": [CREATOR]},
        "packages": packages,
        "relationships": relationships,
    })
}

fn relationship(from: &str, kind: &str, to: &str) -> Value {
    json!({"spdxElementId": from, "relationshipType": kind, "relatedSpdxElement": to})
}

fn checksums(digest: Digest) -> Value {
    json!([{"algorithm": "SHA256", "checksumValue": digest.hex()}])
}

fn describe_image(image: &Image, description: &Description) -> Value {
    json!({
        "SPDXID": IMAGE,
        "name": description.name,
        "versionInfo": description.version,
        "primaryPackagePurpose": "CONTAINER",
        "downloadLocation": "NOASSERTION",
        "filesAnalyzed": false,
        "checksums": checksums(image.digest()),
    })
}

fn describe_package(id: &str, package: &Package) -> Value {
    let mut described = json!({
        "SPDXID": id,
        "name": package.name,
        "versionInfo": package.version,
        "downloadLocation": "NOASSERTION",
        "filesAnalyzed": false,
        "externalRefs": [{
            "referenceCategory": "PACKAGE-MANAGER",
            "referenceType": "purl",
            "referenceLocator": package.purl,
        }],
    });
    if let Some(digest) = package.sha256 {
        described["checksums"] = checksums(digest);
    }
    if let Some(license) = &package.license {
        match as_expression(license) {
            Some(expression) => described["licenseDeclared"] = expression.into(),
            None => described["licenseComments"] = license.as_str().into(),
        }
    }
    described
}

/// The licence as an expression of names from SPDX's list, if it is one. Nothing is guessed from a
/// name like `BSD`.
fn as_expression(license: &str) -> Option<String> {
    // SPDX's own validator does not know the operator `+`.
    if license.contains('+') {
        return None;
    }
    // Old crates write `MIT/Apache-2.0`.
    let text = license.replace('/', " OR ");
    let mode = ParseMode {
        allow_deprecated: true,
        ..ParseMode::STRICT
    };

    // A `LicenseRef` or an `AdditionRef` would need its text in the document.
    for term in Expression::parse_mode(&text, mode).ok()?.requirements() {
        term.req.license.id()?;
        if let Some(exception) = &term.req.addition {
            exception.id()?;
        }
    }
    Some(text)
}
