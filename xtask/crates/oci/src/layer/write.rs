//! A tree becomes a layer. Every header is made from the tree, so nothing of the host gets in.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;

use dunnage_store::disk::{self, HostFile, Stat};
use dunnage_store::{
    Context, DiffId, Entry, FileScanner, Kind, Result, Scanned, Store, Tree, bad_input, path,
    progress,
};
use tar::{Builder, EntryType, Header};

use super::blocks::{self, Blocks, Hashed};
use super::{Change, Changes, Compression, entries};
use crate::{Descriptor, Layer};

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
    let bar = progress::bytes(label, tree.files().map(|(_, file)| file.stat.size).sum());
    let mut blob = store.layer_writer()?;
    let (facts, Hashed { tar, files }) = blocks::compress(compression, &mut blob, |blocks| {
        let (mut tar, mut facts) = (Builder::new(blocks), Vec::new());
        for (name, entry) in tree.iter() {
            write_header(&mut tar, name, entry).or_bad_input(name)?;
            facts.extend(
                entry
                    .as_file()
                    .map(|file| write_file::<S>(tar.get_mut(), name, file, &bar))
                    .transpose()?,
            );
        }
        tar.finish().or_failed(label)?;
        Ok(facts)
    })?;
    let mut scanned = files
        .into_iter()
        .zip(facts)
        .map(|(content, facts)| Scanned { content, facts });
    let changes = tree.iter().map(|(name, entry)| {
        (
            name.to_owned(),
            Change::Put(entry.map(|_| scanned.next().expect("each file was hashed"))),
        )
    });
    let changes = changes.collect();
    let diff_id = DiffId(tar.digest);
    store.remember(TAR_SIZES, diff_id.0, &tar.size, &[])?;
    Ok((
        Layer {
            blob: Descriptor::new(compression.media_type(), blob.finish()?),
            diff_id,
        },
        changes,
    ))
}

fn write_header(
    tar: &mut Builder<&mut Blocks>,
    name: &str,
    entry: &Entry<HostFile>,
) -> io::Result<()> {
    if path::file_name(name).starts_with(entries::WHITEOUT) {
        return Err(bad_input!(
            "a name that begins with `.wh.` would delete a file instead of adding one"
        )
        .into());
    }
    if !entry.xattrs.is_empty() {
        let records = entry.xattrs.iter().map(|(key, value)| {
            Ok((
                format!("{}{key}", entries::XATTR),
                hex::decode(value).map_err(io::Error::other)?,
            ))
        });
        let records = records.collect::<io::Result<Vec<_>>>()?;
        tar.append_pax_extensions(
            records
                .iter()
                .map(|(key, value)| (key.as_str(), value.as_slice())),
        )?;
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
            // The literal form keeps a target such as `./a` as it is spelt, but holds only 100 bytes.
            let target = path::to_bytes(target);
            if header.set_link_name_literal(&target).is_err() {
                return tar.append_link(&mut header, name, OsString::from_vec(target));
            }
        }
        Kind::Special(what) => return Err(bad_input!("a {what} cannot go into a payload").into()),
    }
    tar.append_data(&mut header, name, io::empty())
}

fn write_file<S: FileScanner>(
    blocks: &mut Blocks,
    name: &str,
    file: &HostFile,
    bar: &progress::ProgressBar,
) -> Result<S::Facts> {
    let (size, mut probe) = (file.stat.size, S::begin(name, file.stat.size));
    let copy = |blocks: &mut Blocks| -> io::Result<(Stat, u64)> {
        let mut reader = File::open(&file.path)?.take(size);
        while reader.limit() > 0 {
            let room = blocks.room()?;
            let wanted = room.len().min(disk::BUFFER);
            let count = reader.read(&mut room[..wanted])?;
            if count == 0 {
                break;
            }
            probe.feed(&room[..count]);
            blocks.advance(count);
            bar.inc(count as u64);
        }
        Ok((
            Stat::from(&reader.get_ref().metadata()?),
            size - reader.limit(),
        ))
    };
    let (after, bytes_read) = blocks.file(copy).or_bad_input(file.path.display())?;
    file.must_be_unchanged(after, bytes_read)?;
    blocks.write_all(entries::padding(size)).or_failed(name)?;
    Ok(probe.finish())
}
