//! What a build says about an image: its provenance, its SBOM and the manifests of its payloads.

mod files;
mod provenance;
mod sbom;

use std::collections::BTreeMap;

use crate::Stacked;
use dunnage_oci::place::Local;
use dunnage_oci::{Descriptor, Evidence, Manifest, media};
use dunnage_steps::Package;
use dunnage_store::{Context, Result, Store, progress};
use serde::Serialize;

pub use files::{FileRecord, PayloadManifests};
pub use provenance::{Description, Front, Part, Provenance};

pub fn store_json(store: &Store, media_type: &str, value: &impl Serialize) -> Result<Descriptor> {
    Ok(Descriptor::new(
        media_type,
        store.put(&serde_json::to_vec(value).or_failed(media_type)?)?,
    ))
}

/// Attaches the three documents to the image in the store, and returns their manifests.
pub fn describe(
    local: &Local,
    stacked: &Stacked,
    description: &Description,
) -> Result<Vec<Manifest>> {
    let Stacked { image, changes, .. } = stacked;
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
