//! Writes an image or an index as a tar.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use dunnage_store::disk::{self, Output};
use dunnage_store::{Content, Context, Digest, Result, bad_input, progress};
use serde_json::json;

use super::docker_save::DOCKER_LISTING;
use super::layout::{ARCHIVED_REFERRERS, INDEX, MARKER, MARKER_JSON, blob_name};
use crate::layer::{decompress_ahead, padding};
use crate::media::{ANNOTATION_REF_NAME, CONTAINERD_NAME_ANNOTATION};
use crate::reference::full_name;
use crate::{
    Descriptor, Evidence, Index, Layer, Manifest, Opened, OpenedIndex, Source, canonical_json,
};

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

/// Saves all of an index. Docker's classic store loads from it the image for this machine, or else
/// the first.
pub fn save_index_archive(index: &OpenedIndex, name: Option<&str>, path: &Path) -> Result<()> {
    index.require_whole()?;
    let Some(for_docker) = index.image_for(None).ok().or(index.images.first()) else {
        return Err(bad_input!("the index lists no image"));
    };

    let mut contents = Contents::default();
    contents.list(index.document.descriptor(), name);
    contents.add_for_docker(for_docker, name, &[]);
    for document in index.nested.iter().chain([&index.document]) {
        contents.add_document(&blob_name(document.digest()), document.bytes());
    }
    for Opened { image, source } in &index.images {
        contents.add_manifest(image.manifest(), &**source);
        contents.add_evidence(image.digest(), &**source)?;
    }
    for attestation in &index.attestations {
        contents.add_manifest(attestation, &*index.source);
    }
    contents.add_evidence(index.digest(), &*index.source)?;

    let output = archive_output(path)?;
    output.require_space(contents.blobs.keys().map(|blob| blob.size).sum())?;
    output.write_with(|archive| contents.write(archive))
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
    let Opened { image, source } = opened;
    let mut contents = Contents::default();
    contents.list(image.manifest().descriptor(), name);
    contents.add_for_docker(opened, name, load.unwrap_or_default());
    contents.add_document(&blob_name(image.digest()), image.manifest().bytes());
    if load.is_none() {
        contents.add_evidence(image.digest(), &**source)?;
    }
    contents.write(to)
}

/// An archive's members, in the order in which they are written.
#[derive(Default)]
struct Contents<'a> {
    documents: Vec<(String, Vec<u8>)>,
    referrers: Vec<Descriptor>,
    blobs: BTreeMap<Content, &'a dyn Source>,
    /// Layers that go in uncompressed, each with the size of its tar.
    expanded: Vec<(&'a Layer, u64, &'a dyn Source)>,
}

impl<'a> Contents<'a> {
    fn add_document(&mut self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.documents.push((name.into(), bytes.into()));
    }

    /// Says what the archive holds, for OCI tools.
    fn list(&mut self, entry: Descriptor, name: Option<&str>) {
        self.add_document(MARKER, MARKER_JSON);
        self.add_document(INDEX, canonical_json(&index_of(entry, name)));
    }

    /// Adds an image's blobs, and lists them for Docker.
    fn add_for_docker(&mut self, opened: &'a Opened, name: Option<&str>, load: &[Loading]) {
        let Opened { image, source } = opened;
        let config = image.manifest().config.content();
        self.blobs.insert(config, &**source);

        let mut layer_names = Vec::new();
        for (position, layer) in image.layers().iter().enumerate() {
            let loading = load.get(position).copied().unwrap_or(Loading::AsItIs);
            layer_names.push(self.add_layer(layer, loading, &**source));
        }

        let repo_tag = name.filter(|name| full_name(name).is_some());
        let docker_listing = json!([{
            "Config": blob_name(config.digest),
            "RepoTags": repo_tag.as_slice(),
            "Layers": layer_names,
        }]);
        self.add_document(DOCKER_LISTING, canonical_json(&docker_listing));
    }

    /// Returns the name under which Docker looks for the layer.
    fn add_layer(&mut self, layer: &'a Layer, loading: Loading, from: &'a dyn Source) -> String {
        match loading {
            Loading::AsItIs => {
                self.blobs.insert(layer.blob.content(), from);
                blob_name(layer.blob.digest)
            }
            Loading::LeftOut => blob_name(layer.blob.digest),
            Loading::Expanded(size) => {
                self.expanded.push((layer, size, from));
                blob_name(layer.diff_id.0)
            }
        }
    }

    fn add_manifest(&mut self, manifest: &Manifest, from: &'a dyn Source) {
        self.add_document(&blob_name(manifest.digest()), manifest.bytes());
        self.blobs.extend(manifest.blobs().map(|blob| (blob, from)));
    }

    fn add_evidence(&mut self, subject: Digest, from: &'a dyn Source) -> Result<()> {
        for Evidence { manifest } in Evidence::all_about(from, subject)? {
            self.referrers.push(manifest.descriptor());
            self.add_manifest(&manifest, from);
        }
        Ok(())
    }

    fn write(mut self, to: impl Write) -> Result<()> {
        if !self.referrers.is_empty() {
            let referrers = Index::new(std::mem::take(&mut self.referrers));
            self.add_document(ARCHIVED_REFERRERS, canonical_json(&referrers));
        }

        let blob_bytes: u64 = self.blobs.keys().map(|blob| blob.size).sum();
        let expanded_bytes: u64 = self.expanded.iter().map(|(_, size, _)| size).sum();
        let bar = progress::bytes("writing the archive", blob_bytes + expanded_bytes);
        let mut tar = tar::Builder::new(BufWriter::with_capacity(disk::BUFFER, bar.wrap_write(to)));

        for (name, bytes) in &self.documents {
            append(&mut tar, name, bytes.len() as u64, bytes.as_slice())?;
        }
        for (&blob, source) in &self.blobs {
            append(
                &mut tar,
                &blob_name(blob.digest),
                blob.size,
                source.blob(blob)?,
            )?;
        }
        for &(layer, size, source) in &self.expanded {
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

/// An index of one entry. OCI tools look for its tag, and containerd for its full name.
fn index_of(mut entry: Descriptor, name: Option<&str>) -> Index {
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
