//! Keeps the files of an image at hand, so that they can be written again in another order.
//!
//! The data of each layer's files lies end to end in one temporary file. No path of the image is
//! made on the host, so owners, devices and odd names need no root.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use dunnage_inspect::{Facts, Scanner};
use dunnage_oci::layer::{self, Change, FileData, TarFile};
use dunnage_oci::{Layer, Opened};
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Content, Context, DiffId, Result, Store};
use tempfile::NamedTempFile;

use crate::parallel::for_each_layer;

pub(super) type LayerChanges = Vec<(String, Change<File>)>;

/// A regular file. Two are equal only if they are one file, as the names of a hard link are.
#[derive(Clone)]
pub(super) struct File(Arc<Inode>);

struct Inode {
    layer: DiffId,
    read: TarFile<Facts>,
}

pub(super) struct Spools(HashMap<DiffId, Spool>);

struct Spool {
    file: NamedTempFile,
    whole: FileData,
}

impl Spools {
    /// With what each layer does, lowest first.
    pub fn read(opened: &Opened, store: &Store) -> Result<(Self, Vec<LayerChanges>)> {
        let layers = opened.image.layers();
        let read = for_each_layer(layers, |layer| Spool::read(opened, layer, store))?;
        let (spools, changes): (Vec<_>, _) = read.into_iter().unzip();
        let diff_ids = layers.iter().map(|layer| layer.diff_id);
        Ok((Self(diff_ids.zip(spools).collect()), changes))
    }

    pub fn data_of(&self, file: &File) -> FileData {
        FileData {
            start: file.0.read.start,
            size: file.content().size,
            ..self.0[&file.0.layer].whole.clone()
        }
    }

    /// `None` if the file is shorter.
    pub fn first_bytes<const COUNT: usize>(&self, file: &File) -> Result<Option<[u8; COUNT]>> {
        if file.content().size < COUNT as u64 {
            return Ok(None);
        }
        let spool = &self.0[&file.0.layer].file;
        let mut bytes = [0; COUNT];
        let read = spool.as_file().read_exact_at(&mut bytes, file.0.read.start);
        read.or_failed(spool.path().display())?;
        Ok(Some(bytes))
    }
}

impl Spool {
    fn read(opened: &Opened, layer: &Layer, store: &Store) -> Result<(Self, LayerChanges)> {
        let file = store.temporary_file()?;
        let mut writer = BufWriter::with_capacity(disk::BUFFER, file.as_file());
        let keep = |read| File::new(layer.diff_id, read);
        let source = &*opened.source;
        let changes = layer::read_and_copy::<Scanner, _>(source, layer, &mut writer, keep)?;
        writer.flush().or_failed(file.path().display())?;
        drop(writer);

        let whole = HostFile::at(file.path().into())?.into();
        Ok((Self { file, whole }, changes))
    }
}

impl File {
    pub fn new(layer: DiffId, read: TarFile<Facts>) -> Self {
        Self(Arc::new(Inode { layer, read }))
    }

    pub fn content(&self) -> Content {
        self.0.read.scanned.content
    }

    pub fn facts(&self) -> &Facts {
        &self.0.read.scanned.facts
    }

    pub fn modified(&self) -> u64 {
        self.0.read.modified
    }
}

impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for File {}

impl Hash for File {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
}
