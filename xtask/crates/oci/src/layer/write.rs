//! A tree becomes a layer. Every header is made from the tree, so nothing of the host gets in.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;

use dunnage_store::disk::{self, HostFile, Stat};
use dunnage_store::{
    Content, Context, DiffId, Entry, FileScanner, Kind, Result, Scanned, Store, Tree, bad_input,
    path, progress,
};
use tar::{Builder, EntryType, Header};

use super::blocks::{self, Blocks};
use super::header::{WHITEOUT, XATTR};
use super::{Change, Changes, Compression, entries};
use crate::{Descriptor, Layer};

/// The kind of memo that holds the size of a layer's tar.
const TAR_SIZES: &str = "tar-size";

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
    let total = tree.files().map(|(_, file)| file.stat.size).sum();
    let bar = progress::bytes(label, total);
    let mut blob = store.layer_writer()?;
    let (facts, hashed) = blocks::compress(compression, &mut blob, |blocks| {
        let mut tar = Builder::new(blocks);
        let mut facts = Vec::new();
        for (name, entry) in tree.iter() {
            write_header(&mut tar, name, entry).or_bad_input(name)?;
            if let Some(file) = entry.as_file() {
                facts.push(write_file::<S>(tar.get_mut(), name, file, &bar)?);
            }
        }
        tar.finish().or_failed(label)?;
        Ok(facts)
    })?;

    store.remember(TAR_SIZES, hashed.tar.digest, &hashed.tar.size, &[])?;
    let layer = Layer {
        blob: Descriptor::new(compression.media_type(), blob.finish()?),
        diff_id: DiffId(hashed.tar.digest),
    };
    Ok((layer, changes_of(tree, hashed.files, facts)))
}

/// `contents` and `facts` have an item for each file of the tree, in its order.
fn changes_of<Facts>(
    tree: &Tree<HostFile>,
    contents: Vec<Content>,
    facts: Vec<Facts>,
) -> Changes<Facts> {
    let mut files = contents.into_iter().zip(facts);
    let mut changes = Vec::with_capacity(tree.len());
    for (name, entry) in tree.iter() {
        let scanned = entry.map(|_| {
            let (content, facts) = files.next().expect("each file was hashed");
            Scanned { content, facts }
        });
        changes.push((name.to_owned(), Change::Put(scanned)));
    }
    changes
}

fn write_header(
    tar: &mut Builder<&mut Blocks>,
    name: &str,
    entry: &Entry<HostFile>,
) -> io::Result<()> {
    if path::file_name(name).starts_with(WHITEOUT) {
        let error =
            bad_input!("a name that begins with `.wh.` would delete a file instead of adding one");
        return Err(error.into());
    }
    if !entry.xattrs.is_empty() {
        write_xattrs(tar, &entry.xattrs)?;
    }

    let mut header = Header::new_gnu();
    header.set_mode(entry.mode);
    header.set_uid(entry.owner.0);
    header.set_gid(entry.owner.1);
    header.set_mtime(0);
    header.set_size(entry.as_file().map_or(0, |file| file.stat.size));

    let mut name = OsString::from_vec(path::to_bytes(&name[1..]));
    match &entry.kind {
        Kind::File(_) => header.set_entry_type(EntryType::Regular),
        Kind::Folder => {
            header.set_entry_type(EntryType::Directory);
            name.push("/");
        }
        Kind::Link(target) => {
            header.set_entry_type(EntryType::Symlink);
            // The literal form keeps a target such as `./a` as it is spelt, but holds only 100
            // bytes.
            let target = path::to_bytes(target);
            if header.set_link_name_literal(&target).is_err() {
                return tar.append_link(&mut header, name, OsString::from_vec(target));
            }
        }
        Kind::Special(what) => return Err(bad_input!("a {what} cannot go into a payload").into()),
    }
    tar.append_data(&mut header, name, io::empty())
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

fn write_file<S: FileScanner>(
    blocks: &mut Blocks,
    name: &str,
    file: &HostFile,
    bar: &progress::ProgressBar,
) -> Result<S::Facts> {
    let size = file.stat.size;
    let mut scanner = S::begin(name, size);
    let copy = |blocks: &mut Blocks| -> io::Result<(Stat, u64)> {
        let mut reader = File::open(&file.path)?.take(size);
        while reader.limit() > 0 {
            let room = blocks.room()?;
            let wanted = room.len().min(disk::BUFFER);
            let count = reader.read(&mut room[..wanted])?;
            if count == 0 {
                break;
            }
            scanner.feed(&room[..count]);
            blocks.advance(count);
            bar.inc(count as u64);
        }
        let after = Stat::from(&reader.get_ref().metadata()?);
        let bytes_read = size - reader.limit();
        Ok((after, bytes_read))
    };

    let (after, bytes_read) = blocks.file(copy).or_bad_input(file.path.display())?;
    file.must_be_unchanged(after, bytes_read)?;
    blocks.write_all(entries::padding(size)).or_failed(name)?;
    Ok(scanner.finish())
}
