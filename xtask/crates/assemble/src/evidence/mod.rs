//! What a build says about an image: its provenance, its SBOM and the manifests of its payloads.

mod files;
mod provenance;
mod sbom;

use std::collections::BTreeMap;

use dunnage_oci::place::Local;
use dunnage_oci::{Descriptor, Evidence, Manifest, media};
use dunnage_steps::Package;
use dunnage_store::{Context, Result, Store, progress};
use serde::Serialize;

use crate::Stacked;

pub use files::{FileRecord, PayloadManifests};
pub use provenance::{Description, Front, PROVENANCE_PREDICATE, Part, Provenance};

pub fn store_json(store: &Store, media_type: &str, value: &impl Serialize) -> Result<Descriptor> {
    let json = serde_json::to_vec(value).or_failed(media_type)?;
    Ok(Descriptor::new(media_type, store.put(&json)?))
}

/// Attaches the three documents to the image in the store, and returns their manifests.
pub fn describe(
    local: &Local,
    stacked: &Stacked,
    description: &Description,
) -> Result<Vec<Manifest>> {
    let Stacked { image, changes, .. } = stacked;
    let _spinner = progress::waiting("writing the evidence");
    let store = local.store();

    let store_files = || store_json(store, media::FILES, &PayloadManifests::of(image, changes));
    let store_sbom = || store_json(store, media::SPDX, &sbom::document(image, description));
    let store_provenance = || {
        let statement = description.provenance(image.digest());
        store_json(store, media::IN_TOTO, &statement)
    };
    let (files, (sbom, provenance)) =
        rayon::join(store_files, || rayon::join(store_sbom, store_provenance));

    let documents = [
        (media::FILES, files?),
        (media::SPDX, sbom?),
        (media::PROVENANCE, provenance?),
    ];
    let no_annotations = BTreeMap::new();
    let mut manifests = Vec::new();
    for (kind, blob) in documents {
        let evidence = Evidence::new(store, image.manifest(), kind, &[blob], &no_annotations)?;
        local.supersede(&evidence.manifest)?;
        manifests.push(evidence.manifest);
    }
    Ok(manifests)
}
