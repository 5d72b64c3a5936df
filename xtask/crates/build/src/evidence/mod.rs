//! What a build says about an image: its provenance, its SBOM and the manifests of its payloads.

mod files;
mod provenance;
mod sbom;

use std::collections::BTreeMap;

use dunnage_inspect::Facts;
use dunnage_oci::layer::Changes;
use dunnage_oci::place::Local;
use dunnage_oci::{Descriptor, Evidence, Image, Manifest, media};
use dunnage_store::{Context, Digest, Result, Store, progress};
use serde::{Deserialize, Serialize};

pub(crate) use files::{FileRecord, PayloadManifests};
pub use provenance::{Description, Front, Part};

/// Something of someone else's that went into an image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub purl: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub license: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Digest>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub patches: BTreeMap<String, Digest>,
    /// Its files in a step's output. With none listed, it counts as part of every file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) paths: Vec<String>,
}

impl Package {
    pub(crate) fn new(name: &str, version: &str, purl: String) -> Self {
        let (license, sha256, patches, paths) = Default::default();
        Self {
            name: name.into(),
            version: version.into(),
            purl,
            license,
            sha256,
            patches,
            paths,
        }
    }
}

pub(crate) fn store_json(
    store: &Store,
    media_type: &str,
    value: &impl Serialize,
) -> Result<Descriptor> {
    Ok(Descriptor::new(
        media_type,
        store.put(&serde_json::to_vec(value).or_failed(media_type)?)?,
    ))
}

/// Attaches the three documents to the image in the store, and returns their manifests.
pub(crate) fn describe(
    local: &Local,
    image: &Image,
    description: &Description,
    changes: &[Changes<Facts>],
) -> Result<Vec<Manifest>> {
    let _spinner = progress::waiting("writing the evidence");
    let (store, payloads) = (local.store(), PayloadManifests::of(image, changes));
    let (files, (sbom, provenance)) = rayon::join(
        || store_json(store, media::FILES, &payloads),
        || {
            let provenance = || {
                store_json(
                    store,
                    media::IN_TOTO,
                    &description.provenance(image.digest()),
                )
            };
            rayon::join(
                || {
                    store_json(
                        store,
                        media::SPDX,
                        &sbom::Document::new(image, description, &payloads),
                    )
                },
                provenance,
            )
        },
    );
    let attach = |(artifact_type, blob): (&str, Descriptor)| {
        let manifest = Evidence::new(
            store,
            image.manifest(),
            artifact_type,
            &[blob],
            &BTreeMap::new(),
        )?
        .manifest;
        local.supersede(&manifest).map(|()| manifest)
    };
    [
        (media::FILES, files?),
        (media::SPDX, sbom?),
        (media::PROVENANCE, provenance?),
    ]
    .into_iter()
    .map(attach)
    .collect()
}
