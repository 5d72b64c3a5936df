//! Writes OCI image layouts in a folder.

use std::fs::{self, File};
use std::io::Cursor;
use std::path::{Path, PathBuf};

use dunnage_store::{Content, Context, Result, Store, bad_input, disk, progress};
use tempfile::NamedTempFile;

use super::layout::{INDEX, MARKER, MARKER_JSON, blob_name, tag_of};
use super::note_moved_tag;
use crate::media::ANNOTATION_REF_NAME;
use crate::{BlobReader, Descriptor, Index, IndexDocument, Manifest, Sink, Source, canonical_json};

/// A layout in a folder, for writing. Any number of processes may write to one.
pub struct LayoutSink {
    folder: PathBuf,
    spares_from: Option<Store>,
}

impl LayoutSink {
    /// `folder` must be a layout, empty, or absent. A link to it is followed.
    pub fn create(folder: &Path) -> Result<Self> {
        let sink = Self {
            folder: disk::follow_links(folder)?,
            spares_from: None,
        };
        if sink.folder.exists() && !sink.folder.is_dir() {
            return Err(bad_input!("{} is not a folder", folder.display()));
        }
        disk::make_folder(&sink.folder)?;

        let _lock = sink.lock()?;
        let marker = sink.folder.join(MARKER);
        if !marker.exists() {
            require_empty(folder)?;
            disk::replace(&marker, MARKER_JSON)?;
        }
        Ok(sink)
    }

    /// Refuses what [`LayoutSink::create`] would, and changes nothing.
    pub fn check(folder: &Path) -> Result<()> {
        let real = disk::follow_links(folder)?;
        disk::require_writable(&real)?;
        // Another process writes the marker before anything else, so it is looked for last.
        match real.exists().then(|| require_empty(folder)) {
            Some(Err(error)) if !real.join(MARKER).exists() => Err(error),
            _ => Ok(()),
        }
    }

    /// Takes the spare copies of new layers that `store` made, in place of copying those layers.
    pub fn taking_spares_from(self, store: &Store) -> Self {
        Self {
            spares_from: Some(store.clone()),
            ..self
        }
    }

    fn lock(&self) -> Result<File> {
        let folder = File::open(&self.folder).or_failed(self.folder.display())?;
        folder.lock().or_failed(self.folder.display())?;
        Ok(folder)
    }

    fn write_blob(&self, blob: Content, open: impl FnOnce() -> Result<BlobReader>) -> Result<()> {
        // Taken first, so that a spare which is not needed is removed at once.
        let spare = self
            .spares_from
            .as_ref()
            .and_then(|store| store.take_spare(blob));
        let path = self.folder.join(blob_name(blob.digest));
        if disk::has_sealed(&path, blob) {
            return Ok(());
        }
        disk::require_replaceable(&path)?;
        disk::make_folder(path.parent().unwrap_or(&self.folder))?;

        // A spare cannot be renamed into another file system. The blob is then copied after all.
        if let Some(spare) = spare
            && seal_and_rename(spare, &path).is_ok()
        {
            return Ok(());
        }

        disk::require_space(&self.folder, blob.size)?;
        let short = blob.digest.short();
        let bar = progress::bytes(&format!("writing {short}"), blob.size);
        // Made beside `blobs`, where a file that a kill leaves behind is not taken for a blob.
        let mut file = disk::temporary_in(&self.folder)?;
        disk::copy(bar.wrap_read(open()?), &mut file).or_bad_input(format_args!("blob {short}"))?;
        seal_and_rename(file, &path)
    }

    fn write_document(&self, bytes: &[u8]) -> Result<()> {
        let open = || Ok(Box::new(Cursor::new(bytes.to_vec())) as BlobReader);
        self.write_blob(Content::of(bytes), open)
    }

    fn update_index(&self, change: impl FnOnce(&mut Index)) -> Result<()> {
        let _lock = self.lock()?;
        let path = self.folder.join(INDEX);
        let before = disk::read_if_present(&path)?;
        let mut index = match &before {
            Some(bytes) => Index::parse(bytes)?,
            None => Index::new(Vec::new()),
        };

        change(&mut index);
        let after = canonical_json(&index);
        if before.as_ref() == Some(&after) {
            return Ok(());
        }
        disk::replace(&path, &after)
    }
}

impl Sink for LayoutSink {
    fn put_blob(&self, blob: Content, from: &dyn Source) -> Result<()> {
        self.write_blob(blob, || from.blob(blob))
    }

    fn put_manifest(&self, manifest: &Manifest, tag: Option<&str>) -> Result<()> {
        let entry = manifest.descriptor();
        self.write_document(manifest.bytes())?;

        let is_referrer = manifest.subject.is_some();
        self.update_index(|index| {
            if let Some(tag) = tag {
                set_tag(index, tag, entry);
            } else if is_referrer && !index.manifests.contains(&entry) {
                index.manifests.push(entry);
            }
        })
    }

    fn put_index(&self, document: &IndexDocument, tag: Option<&str>) -> Result<()> {
        self.write_document(document.bytes())?;
        match tag {
            Some(tag) => self.update_index(|index| set_tag(index, tag, document.descriptor())),
            None => Ok(()),
        }
    }
}

/// Hidden files such as `.gitkeep` do not count, nor does what a new file system comes with.
fn require_empty(folder: &Path) -> Result<()> {
    for child in fs::read_dir(folder).or_failed(folder.display())? {
        let name = child.or_failed(folder.display())?.file_name();
        let name = name.to_string_lossy();
        if !name.starts_with('.') && name != "lost+found" {
            let error = bad_input!("{} holds {name} but is not an OCI layout", folder.display());
            return Err(error.hint("name a new or empty folder"));
        }
    }
    Ok(())
}

fn seal_and_rename(file: NamedTempFile, path: &Path) -> Result<()> {
    disk::seal(file.as_file()).or_failed(path.display())?;
    file.persist(path).or_failed(path.display())?;
    Ok(())
}

fn set_tag(index: &mut Index, tag: &str, entry: Descriptor) {
    let has_tag = |other: &Descriptor| tag_of(other) == Some(tag);
    let old = index.manifests.iter().find(|other| has_tag(other));
    note_moved_tag(tag, old.map(|old| old.digest), entry.digest);

    index.manifests.retain(|other| !has_tag(other));
    index
        .manifests
        .push(entry.annotated(ANNOTATION_REF_NAME, tag));
}
