//! What `docker save` wrote before Docker 25 has no manifest. This makes one, and presents the
//! archive as a layout.

use std::io::{self, Read};

use dunnage_store::{Content, Context, Digest, Error, Hashing, Result, bad_input, disk};
use serde::Deserialize;
use serde_json::{Value, json};

use super::archive::{Archive, Member};
use super::layout::{INDEX, blob_name, read_document};
use crate::layer::Compression;
use crate::{Descriptor, Index, canonical_json, media};

/// Docker's own list of the images in an archive. Despite its name, it is no OCI manifest.
pub(super) const DOCKER_LISTING: &str = "manifest.json";

/// One image in that list.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

pub(super) fn add_layout(archive: &mut Archive) -> Result<()> {
    let Some(listing) = archive.open(DOCKER_LISTING) else {
        return Err(bad_input!("it has no {INDEX} and no {DOCKER_LISTING}"));
    };
    let listing = read_document(listing, DOCKER_LISTING)?;
    let saved: Vec<Saved> = serde_json::from_slice(&listing).or_bad_input(DOCKER_LISTING)?;

    let mut entries = Vec::new();
    for image in saved {
        let entry = add_image(archive, &image)?;
        let names = image.repo_tags.unwrap_or_default();
        for name in &names {
            let named = entry
                .clone()
                .annotated(media::ANNOTATION_REF_NAME, name)
                .annotated(media::CONTAINERD_NAME_ANNOTATION, name);
            entries.push(named);
        }
        if names.is_empty() {
            entries.push(entry);
        }
    }
    archive.add(INDEX, Member::Made(canonical_json(&Index::new(entries))));
    Ok(())
}

fn add_image(archive: &mut Archive, image: &Saved) -> Result<Descriptor> {
    let name = &image.config;
    let config_bytes = read_document(archive.open(name).ok_or_else(|| missing(name))?, name)?;
    let config: Value = serde_json::from_slice(&config_bytes).or_bad_input(name)?;

    let mut layers = Vec::new();
    for (position, name) in image.layers.iter().flatten().enumerate() {
        let diff_id = &config["rootfs"]["diff_ids"][position];
        layers.push(add_layer(archive, name, diff_id)?);
    }

    let manifest = canonical_json(&json!({
        "schemaVersion": 2,
        "mediaType": media::OCI_MANIFEST,
        "config": add_document(archive, media::OCI_CONFIG, config_bytes),
        "layers": layers,
    }));
    Ok(add_document(archive, media::OCI_MANIFEST, manifest))
}

/// Gives the member `name` a second name, that of its digest.
fn add_layer(archive: &mut Archive, name: &str, diff_id: &Value) -> Result<Descriptor> {
    let Some(&Member::InTar { offset, size }) = archive.member(name) else {
        return Err(missing(name));
    };
    let mut data = archive.open(name).ok_or_else(|| missing(name))?;
    let start = Compression::read_magic(&mut data).or_bad_input(name)?;

    let layer = match Compression::sniff(&start) {
        // The digest of an uncompressed layer is its diff ID, which its reader checks.
        None => {
            let digest = Digest::deserialize(diff_id).or_bad_input("diff ID")?;
            Descriptor::new(media::OCI_TAR, Content { size, digest })
        }
        Some(compression) => {
            let mut whole = Hashing::new(start.chain(data));
            disk::copy(&mut whole, io::sink()).or_bad_input(name)?;
            Descriptor::new(compression.media_type(), whole.content())
        }
    };
    archive.add(&blob_name(layer.digest), Member::InTar { offset, size });
    Ok(layer)
}

fn add_document(archive: &mut Archive, media_type: &str, bytes: Vec<u8>) -> Descriptor {
    let blob = Descriptor::new(media_type, Content::of(&bytes));
    archive.add(&blob_name(blob.digest), Member::Made(bytes));
    blob
}

fn missing(name: &str) -> Error {
    bad_input!("{name} is missing from the archive")
}
