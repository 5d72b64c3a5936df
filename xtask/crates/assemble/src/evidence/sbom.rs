//! An SPDX 2.3 document, from the same data as the image. Files have SHA-256 alone: SHA-1 would be a fourth pass.

use dunnage_oci::Image;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Description, Package, PayloadManifests};

const IMAGE: &str = "SPDXRef-Image";

#[derive(Serialize)]
pub(super) struct Document<'a> {
    #[serde(flatten)]
    head: Value,
    files: Vec<File<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct File<'a> {
    #[serde(rename = "SPDXID")]
    id: String,
    file_name: &'a str,
    checksums: [Checksum<'a>; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Checksum<'a> {
    algorithm: &'static str,
    checksum_value: &'a str,
}

fn sha256(checksum_value: &str) -> [Checksum<'_>; 1] {
    [Checksum {
        algorithm: "SHA256",
        checksum_value,
    }]
}

impl<'a> Document<'a> {
    pub(super) fn new(
        image: &Image,
        description: &Description,
        manifests: &'a PayloadManifests,
    ) -> Self {
        let relation = |from: &str, kind: &str, to: &str| json!({"spdxElementId": from, "relationshipType": kind, "relatedSpdxElement": to});
        let mut relationships = vec![relation("SPDXRef-DOCUMENT", "DESCRIBES", IMAGE)];
        let mut packages = vec![json!({
            "SPDXID": IMAGE, "name": description.name, "versionInfo": description.version, "primaryPackagePurpose": "CONTAINER",
            "downloadLocation": "NOASSERTION", "filesAnalyzed": false, "checksums": sha256(&image.digest().hex()),
        })];
        for (number, package) in description.packages().enumerate() {
            let id = format!("SPDXRef-Package-{number}");
            relationships.push(relation(IMAGE, "CONTAINS", &id));
            packages.push(describe(&id, package));
        }
        let records = manifests
            .payloads
            .iter()
            .flat_map(|payload| &payload.files)
            .enumerate();
        let files = records.filter_map(|(number, record)| {
            Some(File {
                id: format!("SPDXRef-File-{number}"),
                file_name: &record.path[1..],
                checksums: sha256(record.sha256.as_ref()?),
            })
        });
        let head = json!({
            "spdxVersion": "SPDX-2.3",
            "dataLicense": "CC0-1.0",
            "SPDXID": "SPDXRef-DOCUMENT",
            "name": description.name,
            "documentNamespace": format!("urn:dunnage:sbom:{}", image.digest()),
            "creationInfo": {"created": image.config()["created"], "creators": [concat!("Tool: dunnage-", env!("CARGO_PKG_VERSION"))]},
            "packages": packages,
            "relationships": relationships,
        });
        Self {
            head,
            files: files.collect(),
        }
    }
}

fn describe(id: &str, package: &Package) -> Value {
    let mut described = json!({
        "SPDXID": id, "name": package.name, "versionInfo": package.version, "downloadLocation": "NOASSERTION", "filesAnalyzed": false,
        "externalRefs": [{"referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl", "referenceLocator": package.purl}],
    });
    if let Some(digest) = package.sha256 {
        described["checksums"] = json!(sha256(&digest.hex()));
    }
    // Old crates write `MIT/Apache-2.0`. What is no expression at all goes into a comment.
    match package
        .license
        .as_ref()
        .map(|license| license.replace('/', " OR "))
    {
        Some(license) if is_expression(&license) => described["licenseDeclared"] = license.into(),
        Some(_) => described["licenseComments"] = json!(package.license),
        None => {}
    }
    described
}

/// Names and operators take turns. A `LicenseRef` would need its text in the document.
fn is_expression(license: &str) -> bool {
    let words: Vec<_> = license
        .split([' ', '(', ')'])
        .filter(|word| !word.is_empty())
        .collect();
    let fits = |(at, word): (usize, &&str)| {
        (at % 2 == 1) == ["AND", "OR", "WITH"].contains(word) && !word.starts_with("LicenseRef")
    };
    words.len() % 2 == 1 && words.iter().enumerate().all(fits)
}
