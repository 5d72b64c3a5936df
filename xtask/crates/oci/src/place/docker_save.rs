//! What `docker save` wrote before Docker 25 has no manifest. This makes one, and presents the archive as a layout.

use std::io::{self, Read};

use dunnage_store::{Content, Context, Digest, Entry, Hashing, Result, bad_input, disk};
use serde::Deserialize;
use serde_json::json;

use super::archive::{Archive, Member};
use super::layout::{INDEX, blob_name, read_document};
use crate::layer::Compression;
use crate::{Descriptor, Index, canonical_json, media};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

pub(super) fn add_layout(archive: &mut Archive) -> Result<()> {
    let listing = archive
        .open("manifest.json")
        .ok_or_else(|| bad_input!("it has no {INDEX} and no manifest.json"))?;
    let saved: Vec<Saved> = serde_json::from_slice(&read_document(listing, "manifest.json")?)
        .or_bad_input("manifest.json")?;
    let mut entries = Vec::new();
    for image in saved {
        let entry = add_image(archive, &image)?;
        let names = image.repo_tags.unwrap_or_default();
        entries.extend(names.iter().map(|name| {
            entry
                .clone()
                .annotated(media::ANNOTATION_REF_NAME, name)
                .annotated(media::CONTAINERD_NAME_ANNOTATION, name)
        }));
        entries.extend(names.is_empty().then_some(entry));
    }
    archive.members.insert(
        format!("/{INDEX}"),
        Entry::file(Member::Made(canonical_json(&Index::new(entries))), false),
    );
    Ok(())
}

fn add_image(archive: &mut Archive, image: &Saved) -> Result<Descriptor> {
    let missing = |name: &str| bad_input!("{name} is missing from the archive");
    let config = read_document(
        archive
            .open(&image.config)
            .ok_or_else(|| missing(&image.config))?,
        &image.config,
    )?;
    let parsed: serde_json::Value = serde_json::from_slice(&config).or_bad_input(&image.config)?;
    let mut layers = Vec::new();
    for (position, name) in image.layers.iter().flatten().enumerate() {
        let (Some(mut data), Some(&Member::InTar { offset, size })) =
            (archive.open(name), archive.member(name))
        else {
            return Err(missing(name));
        };
        let mut start = Vec::new();
        data.by_ref()
            .take(4)
            .read_to_end(&mut start)
            .or_bad_input(name)?;
        let layer = match Compression::sniff(&start) {
            // The digest of an uncompressed layer is its diff ID, and is checked when the layer is read.
            None => {
                let digest = Digest::deserialize(&parsed["rootfs"]["diff_ids"][position])
                    .or_bad_input("diff ID")?;
                Descriptor::new(media::OCI_TAR, Content { size, digest })
            }
            Some(compression) => {
                let mut whole = Hashing::new(start.chain(data));
                disk::copy(&mut whole, io::sink()).or_bad_input(name)?;
                Descriptor::new(compression.media_type(), whole.content())
            }
        };
        layers.push(add_blob(archive, layer, Member::InTar { offset, size }));
    }
    let config = add_blob(
        archive,
        Descriptor::new(media::OCI_CONFIG, Content::of(&config)),
        Member::Made(config),
    );
    let manifest = json!({"schemaVersion": 2, "mediaType": media::OCI_MANIFEST, "config": config, "layers": layers});
    let manifest = canonical_json(&manifest);
    Ok(add_blob(
        archive,
        Descriptor::new(media::OCI_MANIFEST, Content::of(&manifest)),
        Member::Made(manifest),
    ))
}

fn add_blob(archive: &mut Archive, blob: Descriptor, member: Member) -> Descriptor {
    archive.members.insert(
        format!("/{}", blob_name(blob.digest)),
        Entry::file(member, false),
    );
    blob
}
