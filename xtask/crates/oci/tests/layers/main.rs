//! Layers as written and read, against tar, umoci and bad input.

mod against_umoci;
mod destinations;
mod reading;
mod refusals;
mod writing;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use dunnage_oci::place::Local;
use dunnage_oci::{Cache, Descriptor, Draft, Layer, Opened, Platform, Reference, media};
use dunnage_store::{DiffId, Digest, Result, Store, Tree, failed};
use tar::EntryType;

struct Bench {
    folder: tempfile::TempDir,
    store: Store,
}

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            store: Store::open(&folder.path().join("store")).unwrap(),
            folder,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn image(&self, layers: impl IntoIterator<Item = Layer>) -> Opened {
        let mut draft = Draft::scratch(&Platform::host());
        for layer in layers {
            draft.push_layer(layer, "test").unwrap();
        }
        let no_origins = Arc::new(|_: &Reference| Err(failed!("no origin")));
        let source = Arc::new(Local::new(self.store.clone(), no_origins));
        Opened {
            image: draft.finish(&self.store).unwrap(),
            source,
        }
    }

    fn gzipped(&self, tar: &[u8]) -> Layer {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(tar).unwrap();
        let blob = self.store.put(&gzip.finish().unwrap()).unwrap();
        Layer {
            blob: Descriptor::new(media::OCI_GZIP, blob),
            diff_id: DiffId(Digest::of(tar)),
        }
    }

    fn flatten(&self, tars: &[Vec<u8>]) -> Result<Tree> {
        contents(&self.image(tars.iter().map(|tar| self.gzipped(tar))))
    }
}

fn contents(opened: &Opened) -> Result<Tree> {
    Ok(opened.tree::<()>(Cache::Distrust)?.map(|file| file.content))
}

fn header(kind: EntryType, name: &str, mode: u32, size: u64) -> tar::Header {
    let mut header = tar::Header::new_ustar();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_cksum();
    header
}

/// Entries of type, name, mode, and data or link target. Names go in exactly as they are spelt.
fn tar_of(entries: &[(EntryType, &str, u32, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(kind, name, mode, text) in entries {
        let data = if kind.is_file() { text } else { "" };
        let mut header = header(kind, name, mode, data.len() as u64);
        if !kind.is_file() {
            header.set_link_name_literal(text).unwrap();
            header.set_cksum();
        }
        tar.append(&header, data.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn names(tree: &Tree) -> Vec<&str> {
    tree.iter().map(|(name, _)| name).collect()
}
