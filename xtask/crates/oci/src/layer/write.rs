//! A tree becomes a layer. Every header is made from the tree, so nothing of the host gets in.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use dunnage_store::disk::{HostFile, Stat};
use dunnage_store::{
    Content, Context, DiffId, Entry, FileScanner, Kind, Result, Scanned, Store, Tree, bad_input,
    path, progress,
};
use tar::{Builder, EntryType, Header};

use super::blocks::{self, Blocks, Route};
use super::header::{self, WHITEOUT, XATTR};
use super::{Change, Changes, Compression, Deflated, entries};
use crate::{Descriptor, Layer};

/// A regular file on its way into a layer.
#[derive(Clone)]
pub struct FileData {
    /// It holds the bytes, from `start` on.
    pub host: Arc<HostFile>,
    pub start: u64,
    pub size: u64,
    /// Seconds since 1970. Only the sources of Python's bytecode need another time than 0.
    pub modified: u64,
    /// An earlier path of the layer that is this very file.
    pub hard_link_to: Option<String>,
    /// A gzip layer takes this in place of compressing the bytes.
    pub deflated: Option<Box<Deflated>>,
}

impl From<HostFile> for FileData {
    fn from(host: HostFile) -> Self {
        Self {
            start: 0,
            size: host.stat.size,
            modified: 0,
            hard_link_to: None,
            deflated: None,
            host: Arc::new(host),
        }
    }
}

/// The kind of memo that holds the size of a layer's tar.
const TAR_SIZES: &str = "tar-size";
/// The name of the GNU header that holds a long target.
const LONG_LINK: &[u8] = b"././@LongLink";

/// How large a layer is when it is not compressed, if it was written here.
pub fn tar_size(store: &Store, layer: &Layer) -> Option<u64> {
    store.recall(TAR_SIZES, layer.diff_id.0)
}

/// Writes exactly the entries of `tree` to the store, reading each file once.
pub fn write<S: FileScanner>(
    store: &Store,
    tree: &Tree<HostFile>,
    compression: Compression,
    label: &str,
) -> Result<(Layer, Changes<S::Facts>)> {
    let tree = tree.map(|file| file.clone().into());
    write_changes::<S>(store, &[], &tree, compression, label)
}

/// [`write()`] for a layer that also hides the `removed` paths of those below it.
pub fn write_changes<S: FileScanner>(
    store: &Store,
    removed: &[String],
    tree: &Tree<FileData>,
    compression: Compression,
    label: &str,
) -> Result<(Layer, Changes<S::Facts>)> {
    let total = tree.files().map(|(_, file)| file.size).sum();
    let data_writer = DataWriter {
        store,
        compression,
        bar: progress::bytes(label, total),
    };
    let mut blob = store.layer_writer()?;
    let (facts, hashed) = blocks::compress(compression, &mut blob, |blocks| {
        let mut tar = Builder::new(blocks);
        let mut facts = Vec::new();
        for (name, entry) in tree.iter() {
            require_no_whiteout(name)?;
            write_header(&mut tar, name, entry).or_bad_input(name)?;
            if let Some(file) = entry.as_file().filter(|it| it.hard_link_to.is_none()) {
                facts.push(data_writer.write::<S>(tar.get_mut(), name, file)?);
            }
        }
        for name in removed {
            write_whiteout(&mut tar, name).or_bad_input(name)?;
        }
        tar.finish().or_failed(label)?;
        Ok(facts)
    })?;

    store.remember(TAR_SIZES, hashed.tar.digest, &hashed.tar.size, &[])?;
    let layer = Layer {
        blob: Descriptor::new(compression.media_type(), blob.finish()?),
        diff_id: DiffId(hashed.tar.digest),
    };
    let mut changes = changes_of(tree, hashed.files, facts);
    changes.extend(removed.iter().map(|name| (name.clone(), Change::Remove)));
    Ok((layer, changes))
}

/// `contents` and `facts` have an item for each file of the tree that is no hard link, in order.
fn changes_of<Facts>(
    tree: &Tree<FileData>,
    contents: Vec<Content>,
    facts: Vec<Facts>,
) -> Changes<Facts> {
    let mut files = contents.into_iter().zip(facts);
    let mut changes = Vec::with_capacity(tree.len());
    for (name, entry) in tree.iter() {
        let change = match entry.as_file().and_then(|it| it.hard_link_to.clone()) {
            Some(target) => Change::Alias(target),
            None => Change::Put(entry.map(|_| {
                let (content, facts) = files.next().expect("each file was hashed");
                Scanned { content, facts }
            })),
        };
        changes.push((name.to_owned(), change));
    }
    changes
}

fn require_no_whiteout(name: &str) -> Result<()> {
    if path::file_name(name).starts_with(WHITEOUT) {
        return Err(bad_input!(
            "{name}: a name that begins with `.wh.` would delete a file instead of adding one"
        ));
    }
    Ok(())
}

/// A path of a tree as a tar has it.
fn tar_path(name: &str) -> OsString {
    OsString::from_vec(path::to_bytes(&name[1..]))
}

fn new_header<F>(entry: &Entry<F>) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_mode(entry.mode);
    header.set_uid(entry.owner.0);
    header.set_gid(entry.owner.1);
    header.set_mtime(0);
    header.set_size(0);
    header
}

fn write_whiteout(tar: &mut Builder<&mut Blocks>, name: &str) -> io::Result<()> {
    let whiteout = format!("{WHITEOUT}{}", path::file_name(name));
    let whiteout = path::join(path::parent(name), &whiteout);
    let mut header = new_header(&Entry::file((), false));
    tar.append_data(&mut header, tar_path(&whiteout), io::empty())
}

/// A hard link repeats its file's mode, owner, time and attributes, since Docker applies them again.
fn write_header(
    tar: &mut Builder<&mut Blocks>,
    name: &str,
    entry: &Entry<FileData>,
) -> io::Result<()> {
    if !entry.xattrs.is_empty() {
        write_xattrs(tar, &entry.xattrs)?;
    }

    let mut header = new_header(entry);
    let mut name = tar_path(name);
    match &entry.kind {
        Kind::File(file) => {
            header.set_mtime(file.modified);
            if let Some(target) = &file.hard_link_to {
                header.set_entry_type(EntryType::Link);
                return tar.append_link(&mut header, name, tar_path(target));
            }
            header.set_size(file.size);
        }
        Kind::Folder => {
            header.set_entry_type(EntryType::Directory);
            name.push("/");
        }
        Kind::Link(target) => {
            header.set_entry_type(EntryType::Symlink);
            write_link_target(tar, &mut header, &path::to_bytes(target))?;
        }
        Kind::Special(what) => header::set_special(&mut header, what)?,
    }
    tar.append_data(&mut header, name, io::empty())
}

/// Keeps a target such as `a//b` as it is spelt, which the tar crate does only if it is short.
fn write_link_target(
    tar: &mut Builder<&mut Blocks>,
    header: &mut Header,
    target: &[u8],
) -> io::Result<()> {
    if header.set_link_name_literal(target).is_ok() {
        return Ok(());
    }
    let terminated = [target, &[0]].concat();
    let mut extension = new_header(&Entry::file((), false));
    extension.set_entry_type(EntryType::GNULongLink);
    extension.set_size(terminated.len() as u64);
    extension.as_old_mut().name[..LONG_LINK.len()].copy_from_slice(LONG_LINK);
    extension.set_cksum();
    tar.append(&extension, &terminated[..])
}

fn write_xattrs(
    tar: &mut Builder<&mut Blocks>,
    xattrs: &BTreeMap<String, String>,
) -> io::Result<()> {
    let mut records = Vec::new();
    for (key, value) in xattrs {
        let value = hex::decode(value).map_err(io::Error::other)?;
        records.push((format!("{XATTR}{key}"), value));
    }
    tar.append_pax_extensions(records.iter().map(|(key, value)| (&key[..], &value[..])))
}

/// Writes what follows the headers of files.
struct DataWriter<'a> {
    store: &'a Store,
    compression: Compression,
    bar: progress::ProgressBar,
}

impl DataWriter<'_> {
    fn write<S: FileScanner>(
        &self,
        blocks: &mut Blocks,
        name: &str,
        file: &FileData,
    ) -> Result<S::Facts> {
        let facts = match &file.deflated {
            Some(deflated) if self.compression == Compression::Gzip => {
                blocks.switch_to(Route::TarOnly).or_failed(name)?;
                let facts = self.copy::<S>(blocks, name, file)?;
                blocks.switch_to(Route::BlobOnly).or_failed(name)?;
                deflated.write_gzip_member(self.store, blocks)?;
                blocks.switch_to(Route::TarAndBlob).or_failed(name)?;
                facts
            }
            _ => self.copy::<S>(blocks, name, file)?,
        };
        let padding = entries::padding(file.size);
        blocks.write_all(padding).or_failed(name)?;
        Ok(facts)
    }

    fn copy<S: FileScanner>(
        &self,
        blocks: &mut Blocks,
        name: &str,
        file: &FileData,
    ) -> Result<S::Facts> {
        let mut scanner = S::begin(name, file.size);
        let copy = |blocks: &mut Blocks| -> io::Result<(Stat, u64)> {
            let mut opened = File::open(&file.host.path)?;
            if file.start > 0 {
                opened.seek(SeekFrom::Start(file.start))?;
            }
            let mut reader = opened.take(file.size);
            while reader.limit() > 0 {
                let bytes = blocks.fill_from(&mut reader)?;
                if bytes.is_empty() {
                    break;
                }
                scanner.feed(bytes);
                self.bar.inc(bytes.len() as u64);
            }
            Ok((Stat::from(&reader.get_ref().metadata()?), reader.limit()))
        };

        let host = &file.host;
        let (after, unread) = blocks.file(copy).or_bad_input(host.path.display())?;
        host.must_be_unchanged(after, host.stat.size - unread)?;
        Ok(scanner.finish())
    }
}
