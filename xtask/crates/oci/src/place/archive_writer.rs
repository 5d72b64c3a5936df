//! Writes an image as a tar.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use dunnage_store::disk::{self, Output};
use dunnage_store::{Content, Context, Result, bad_input, progress};
use serde_json::json;

use super::docker_save::DOCKER_LISTING;
use super::layout::{ARCHIVED_REFERRERS, INDEX, MARKER, MARKER_JSON, blob_name};
use crate::layer::{decompress_ahead, padding};
use crate::media::{ANNOTATION_REF_NAME, CONTAINERD_NAME_ANNOTATION};
use crate::reference::full_name;
use crate::{Evidence, Image, Index, Layer, Opened, Source, canonical_json};

const CANNOT_WRITE: &str = "cannot write the archive";

/// How one layer goes into an archive that Docker is about to load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loading {
    AsItIs,
    /// Docker has it.
    LeftOut,
    /// As a tar of this size. Docker takes several times as long to inflate it as we do.
    Expanded(u64),
}

/// Where an archive goes. A file that is there already must be empty or an OCI archive.
pub fn archive_output(path: &Path) -> Result<Output> {
    let output = Output::at(path)?;
    if let Some(file) = output.file()
        && !may_replace(file).or_bad_input(path.display())?
    {
        let error = bad_input!("{} exists, and is not an OCI archive", path.display());
        return Err(error.hint("delete it, or name another file"));
    }
    Ok(output)
}

/// [`write_archive`] to a path that the user names.
pub fn save_archive(opened: &Opened, name: Option<&str>, path: &Path) -> Result<()> {
    let output = archive_output(path)?;
    let size = opened.image.manifest().blobs().map(|blob| blob.size).sum();
    output.require_space(size)?;
    output.write_with(|archive| write_archive(opened, name, None, archive))
}

fn may_replace(path: &Path) -> io::Result<bool> {
    if !path.exists() || path.metadata()?.len() == 0 {
        return Ok(true);
    }
    // An archive that was cut short still counts, if its marker can be read.
    let mut tar = tar::Archive::new(File::open(path)?);
    let mut members = tar.entries_with_seek()?.map_while(Result::ok);
    Ok(members.any(|member| member.path_bytes() == MARKER.as_bytes()))
}

/// Writes one archive that serves as both kinds: Docker's classic store reads `manifest.json`, and
/// all else reads `index.json`.
///
/// `name` is a tag or `NAME:TAG`. An archive for a `load` has no evidence.
pub fn write_archive(
    opened: &Opened,
    name: Option<&str>,
    load: Option<&[Loading]>,
    to: impl Write,
) -> Result<()> {
    let evidence = match load {
        Some(_) => Vec::new(),
        None => Evidence::all_about(&*opened.source, opened.image.digest())?,
    };
    let mut contents = Contents::default();
    contents.add_image(&opened.image, name, load.unwrap_or_default());
    contents.add_manifests(&opened.image, &evidence);
    contents.write(&*opened.source, to)
}

/// An archive's members, in the order in which they are written.
#[derive(Default)]
struct Contents<'a> {
    documents: Vec<(String, Vec<u8>)>,
    blobs: BTreeSet<Content>,
    /// Layers that go in uncompressed, each with the size of its tar.
    expanded: Vec<(&'a Layer, u64)>,
}

impl<'a> Contents<'a> {
    fn add_document(&mut self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.documents.push((name.into(), bytes.into()));
    }

    /// Adds the image's blobs, and lists it in both ways.
    fn add_image(&mut self, image: &'a Image, name: Option<&str>, load: &[Loading]) {
        let config = image.manifest().config.content();
        self.blobs.insert(config);

        let mut layer_names = Vec::new();
        for (position, layer) in image.layers().iter().enumerate() {
            let loading = load.get(position).copied().unwrap_or(Loading::AsItIs);
            layer_names.push(self.add_layer(layer, loading));
        }

        let repo_tag = name.filter(|name| full_name(name).is_some());
        let docker_listing = json!([{
            "Config": blob_name(config.digest),
            "RepoTags": repo_tag.as_slice(),
            "Layers": layer_names,
        }]);
        self.add_document(MARKER, MARKER_JSON);
        self.add_document(INDEX, canonical_json(&index_of(image, name)));
        self.add_document(DOCKER_LISTING, canonical_json(&docker_listing));
    }

    /// Returns the name under which Docker looks for the layer.
    fn add_layer(&mut self, layer: &'a Layer, loading: Loading) -> String {
        match loading {
            Loading::AsItIs => {
                self.blobs.insert(layer.blob.content());
                blob_name(layer.blob.digest)
            }
            Loading::LeftOut => blob_name(layer.blob.digest),
            Loading::Expanded(size) => {
                self.expanded.push((layer, size));
                blob_name(layer.diff_id.0)
            }
        }
    }

    /// Adds the image's manifest, and all of its evidence.
    fn add_manifests(&mut self, image: &Image, evidence: &[Evidence]) {
        if !evidence.is_empty() {
            let entries = evidence.iter().map(|item| item.manifest.descriptor());
            let referrers = Index::new(entries.collect());
            self.add_document(ARCHIVED_REFERRERS, canonical_json(&referrers));
        }
        self.add_document(&blob_name(image.digest()), image.manifest().bytes());
        for Evidence { manifest, .. } in evidence {
            self.add_document(&blob_name(manifest.digest()), manifest.bytes());
            self.blobs.extend(manifest.blobs());
        }
    }

    fn write(&self, source: &dyn Source, to: impl Write) -> Result<()> {
        let blob_bytes: u64 = self.blobs.iter().map(|blob| blob.size).sum();
        let expanded_bytes: u64 = self.expanded.iter().map(|(_, size)| size).sum();
        let bar = progress::bytes("writing the archive", blob_bytes + expanded_bytes);
        let mut tar = tar::Builder::new(BufWriter::with_capacity(disk::BUFFER, bar.wrap_write(to)));

        for (name, bytes) in &self.documents {
            append(&mut tar, name, bytes.len() as u64, bytes.as_slice())?;
        }
        for &blob in &self.blobs {
            append(
                &mut tar,
                &blob_name(blob.digest),
                blob.size,
                source.blob(blob)?,
            )?;
        }
        for &(layer, size) in &self.expanded {
            std::thread::scope(|scope| {
                let raw = source.layer(layer)?;
                let plain = decompress_ahead(scope, raw).or_bad_input(layer.blob.digest)?;
                append(&mut tar, &blob_name(layer.diff_id.0), size, plain)
            })?;
        }

        let mut buffered = tar.into_inner().or_failed(CANNOT_WRITE)?;
        buffered.flush().or_failed(CANNOT_WRITE)
    }
}

/// An index of the one image. OCI tools look for its tag, and containerd for its full name.
fn index_of(image: &Image, name: Option<&str>) -> Index {
    let mut entry = image.manifest().descriptor();
    if let Some(name) = name {
        entry = match full_name(name) {
            Some(full) => entry
                .annotated(ANNOTATION_REF_NAME, full.tag_or_default())
                .annotated(CONTAINERD_NAME_ANNOTATION, &full.in_full()),
            None => entry.annotated(ANNOTATION_REF_NAME, name),
        };
    }
    Index::new(vec![entry])
}

fn append(
    tar: &mut tar::Builder<impl Write>,
    name: &str,
    size: u64,
    data: impl Read,
) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    // The tar crate gets only the header, since it would copy the data 8 KiB at a time.
    tar.append_data(&mut header, name, io::empty())
        .or_failed(CANNOT_WRITE)?;
    disk::copy(data.chain(padding(size)), tar.get_mut()).or_failed(CANNOT_WRITE)
}
