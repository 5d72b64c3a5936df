//! Images in a tar. Members are read where they lie, so nothing is unpacked.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use dunnage_store::{Content, Context, Entry, Result, Store, Tree, disk, path, progress};
use serde_json::json;

use super::layout::{ARCHIVED_REFERRERS, INDEX, MARKER, blob_name};
use crate::layer::{Compression, decompress, decompress_ahead, padding};
use crate::media::{ANNOTATION_REF_NAME, CONTAINERD_NAME_ANNOTATION};
use crate::reference::full_name;
use crate::{BlobReader, Evidence, Index, Layer, Opened, canonical_json};

#[derive(Clone)]
pub(super) enum Member {
    InTar { offset: u64, size: u64 },
    Made(Vec<u8>),
}

pub struct Archive {
    file: Arc<File>,
    pub(super) members: Tree<Member>,
}

impl Archive {
    /// Opens a tar. One that was compressed whole, as in `docker save | gzip`, is first expanded in the store.
    pub fn at(file: &Path, store: &Store) -> Result<Self> {
        let (file, mut start) = (File::open(file).or_bad_input("cannot open it")?, [0; 4]);
        file.read_exact_at(&mut start, 0)
            .or_bad_input("not an archive")?;
        if Compression::sniff(&start).is_none() {
            return Self::new(file);
        }
        let _spinner = progress::waiting("expanding the archive");
        let mut plain = store.anonymous_file()?;
        decompress(file)
            .and_then(|reader| disk::copy(reader, &mut plain))
            .or_bad_input("cannot expand it")?;
        Self::new(plain)
    }

    pub fn new(mut file: File) -> Result<Self> {
        let mut members = Tree::new();
        let mut list = || -> io::Result<()> {
            file.rewind()?;
            for entry in tar::Archive::new(&file).entries_with_seek()? {
                let entry = entry?;
                let name = path::normalize(&path::from_bytes(&entry.path_bytes()))?;
                let target = path::from_bytes(&entry.link_name_bytes().unwrap_or_default());
                let member = Member::InTar {
                    offset: entry.raw_file_position(),
                    size: entry.size(),
                };
                match entry.header().entry_type() {
                    tar::EntryType::Regular => members.insert(name, Entry::file(member, false)),
                    tar::EntryType::Symlink => members.insert(name, Entry::link(target)),
                    tar::EntryType::Link => members.insert(name, Entry::link(format!("/{target}"))),
                    _ => {}
                }
            }
            Ok(())
        };
        list().or_bad_input("not a tar archive")?;
        Ok(Self {
            file: Arc::new(file),
            members,
        })
    }

    pub(super) fn member(&self, name: &str) -> Option<&Member> {
        self.members.resolve(name)?.1.as_file()
    }

    pub(super) fn open(&self, name: &str) -> Option<BlobReader> {
        Some(match self.member(name)?.clone() {
            Member::InTar { offset, size } => Box::new(
                ReadAt {
                    file: self.file.clone(),
                    offset,
                }
                .take(size),
            ),
            Member::Made(bytes) => Box::new(io::Cursor::new(bytes)),
        })
    }
}

/// Reads without moving the position that the threads share.
struct ReadAt {
    file: Arc<File>,
    offset: u64,
}

impl Read for ReadAt {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// How one layer goes into an archive that Docker is about to load.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loading {
    AsItIs,
    /// Docker has it.
    LeftOut,
    /// As a tar of this size. Docker takes several times as long to inflate it as we do.
    Expanded(u64),
}

/// Writes one archive that serves as both kinds: Docker's classic store reads `manifest.json`, all else `index.json`.
///
/// `name` is a tag or `NAME:TAG`. An archive for a `load` has no evidence.
pub fn write_archive(
    opened: &Opened,
    name: Option<&str>,
    load: Option<&[Loading]>,
    to: impl Write,
) -> Result<()> {
    let image = &opened.image;
    let evidence = match load {
        Some(_) => Vec::new(),
        None => Evidence::all_about(&*opened.source, image.digest())?,
    };
    let mut entry = image.manifest().descriptor();
    let full_name = name.and_then(full_name);
    if let Some(tag) = full_name.as_ref().and_then(|full| full.tag()).or(name) {
        entry = entry.annotated(ANNOTATION_REF_NAME, tag);
    }
    let full_name = name.filter(|_| full_name.is_some());
    if let Some(name) = full_name {
        entry = entry.annotated(CONTAINERD_NAME_ANNOTATION, name);
    }
    let loading = load
        .into_iter()
        .flatten()
        .copied()
        .chain(std::iter::repeat(Loading::AsItIs));
    let layers: Vec<_> = image.layers().iter().zip(loading).collect();
    let member = |layer: &Layer, how: Loading| {
        blob_name(if let Loading::Expanded(_) = how {
            layer.diff_id.0
        } else {
            layer.blob.digest
        })
    };
    let classic = json!([{
        "Config": blob_name(image.manifest().config.digest),
        "RepoTags": Vec::from_iter(full_name),
        "Layers": Vec::from_iter(layers.iter().map(|(layer, how)| member(layer, *how))),
    }]);
    let mut documents = vec![
        (MARKER.0.to_owned(), MARKER.1.to_vec()),
        (INDEX.into(), canonical_json(&Index::new(vec![entry]))),
        ("manifest.json".into(), canonical_json(&classic)),
    ];
    if !evidence.is_empty() {
        let referrers = Index::new(
            evidence
                .iter()
                .map(|evidence| evidence.manifest.descriptor())
                .collect(),
        );
        documents.push((ARCHIVED_REFERRERS.into(), canonical_json(&referrers)));
    }
    let manifests = || {
        [image.manifest()]
            .into_iter()
            .chain(evidence.iter().map(|evidence| &evidence.manifest))
    };
    documents.extend(
        manifests().map(|manifest| (blob_name(manifest.digest()), manifest.bytes().to_vec())),
    );

    let whole = layers
        .iter()
        .filter(|(_, how)| *how == Loading::AsItIs)
        .map(|(layer, _)| layer.blob.content());
    let expanded = layers.iter().filter_map(|(layer, how)| {
        if let Loading::Expanded(size) = *how {
            Some((*layer, size))
        } else {
            None
        }
    });
    let of_evidence = evidence
        .iter()
        .flat_map(|evidence| evidence.manifest.blobs());
    let blobs: BTreeSet<Content> = whole
        .chain(of_evidence)
        .chain([image.manifest().config.content()])
        .collect();
    let bar = progress::bytes(
        "writing the archive",
        blobs
            .iter()
            .map(|blob| blob.size)
            .chain(expanded.clone().map(|(_, size)| size))
            .sum(),
    );
    let mut tar = tar::Builder::new(io::BufWriter::with_capacity(
        disk::BUFFER,
        bar.wrap_write(to),
    ));
    let mut append = |name: &str, size: u64, data: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        // The tar crate would copy 8 KiB at a time.
        tar.append_data(&mut header, name, io::empty())
            .and_then(|()| disk::copy(data.chain(padding(size)), tar.get_mut()))
            .or_failed("cannot write the archive")
    };
    documents
        .iter()
        .try_for_each(|(name, bytes)| append(name, bytes.len() as u64, &mut &bytes[..]))?;
    blobs.iter().try_for_each(|blob| {
        append(
            &blob_name(blob.digest),
            blob.size,
            &mut opened.source.blob(*blob)?,
        )
    })?;
    for (layer, size) in expanded {
        std::thread::scope(|scope| {
            let mut plain = decompress_ahead(scope, opened.source.layer(layer)?)
                .or_bad_input(layer.blob.digest)?;
            append(&blob_name(layer.diff_id.0), size, &mut plain)
        })?;
    }
    tar.into_inner()
        .and_then(|mut buffered| buffered.flush())
        .or_failed("cannot write the archive")
}
