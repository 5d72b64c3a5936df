//! Folders read as trees, and trees written as folders.

use std::ffi::OsStr;
use std::fs::{self, DirEntry, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{HostFile, Stat};
use crate::{Context, Digest, Entry, Kind, Result, Tree, bad_input, path};

/// Fewer entries than this are not worth another thread.
const MIN_ENTRIES_PER_THREAD: usize = 256;

type Entries = Vec<(String, Entry<HostFile>)>;
type Filter<'a> = &'a (dyn Fn(&str) -> bool + Sync);

/// Where the entry `name` of a tree lies, when the tree is in `folder`.
pub fn host_path(folder: &Path, name: &str) -> PathBuf {
    let relative = path::to_bytes(name.trim_start_matches('/'));
    folder.join(OsStr::from_bytes(&relative))
}

/// Makes the folders and links of `tree` in `folder`, and has `create` make each file. Of a mode,
/// only the executable bit is kept. The umask has no effect.
pub fn lay_out<F>(
    tree: &Tree<F>,
    folder: &Path,
    mut create: impl FnMut(&F, &Path) -> io::Result<()>,
) -> Result<()> {
    for (name, entry) in tree.iter() {
        let at = host_path(folder, name);
        let set_mode = |mode| fs::set_permissions(&at, Permissions::from_mode(mode));
        let made = match &entry.kind {
            Kind::File(file) => {
                let mode = if entry.is_executable() { 0o755 } else { 0o644 };
                create(file, &at).and_then(|()| set_mode(mode))
            }
            Kind::Folder => fs::create_dir_all(&at).and_then(|()| set_mode(0o755)),
            Kind::Link(target) => symlink(OsStr::from_bytes(&path::to_bytes(target)), &at),
            Kind::Special(what) => {
                return Err(bad_input!("{name} is a {what}, not a file, folder or link"));
            }
        };
        made.or_failed(at.display())?;
    }
    Ok(())
}

/// The entry for one path, with its true mode and owner. A link is not followed.
pub fn entry(at: &Path) -> Result<Entry<HostFile>> {
    let meta = fs::symlink_metadata(at).or_bad_input(at.display())?;
    describe(at.into(), &meta)
}

fn describe(at: PathBuf, meta: &Metadata) -> Result<Entry<HostFile>> {
    let file_type = meta.file_type();
    let kind = if file_type.is_file() {
        Kind::File(HostFile {
            path: at,
            stat: Stat::from(meta),
        })
    } else if file_type.is_dir() {
        Kind::Folder
    } else if file_type.is_symlink() {
        let target = fs::read_link(&at).or_bad_input(at.display())?;
        Kind::Link(path::from_bytes(target.as_os_str().as_bytes()))
    } else {
        Kind::Special(describe_special(meta))
    };

    let mut entry = Entry::new(kind, meta.mode() & 0o7777);
    entry.owner = (meta.uid().into(), meta.gid().into());
    Ok(entry)
}

fn describe_special(meta: &Metadata) -> String {
    let device = meta.rdev() as rustix::fs::Dev;
    let major = rustix::fs::major(device);
    let minor = rustix::fs::minor(device);

    let file_type = meta.file_type();
    if file_type.is_char_device() {
        format!("char {major}:{minor}")
    } else if file_type.is_block_device() {
        format!("block {major}:{minor}")
    } else if file_type.is_fifo() {
        "fifo".into()
    } else {
        "socket".into()
    }
}

/// Everything inside `root` whose path in the tree `wanted` accepts. A folder that it refuses is
/// not entered.
pub fn walk(root: &Path, wanted: &(dyn Fn(&str) -> bool + Sync)) -> Result<Tree<HostFile>> {
    let by_folder = walk_below(root, "", wanted)?;
    Ok(by_folder.into_iter().flatten().collect())
}

/// The entries of `folder`, whose path in the tree is `prefix`, and of each folder below it. They
/// come nearly in the tree's order, which leaves little to sort.
fn walk_below(folder: &Path, prefix: &str, wanted: Filter) -> Result<Vec<Entries>> {
    let here: Entries = children(folder, prefix, wanted)?
        .into_par_iter()
        .with_min_len(MIN_ENTRIES_PER_THREAD)
        .map(|(name, child)| {
            let at = child.path();
            let meta = child.metadata().or_bad_input(at.display())?;
            Ok((name, describe(at, &meta)?))
        })
        .collect::<Result<_>>()?;

    let subfolders: Vec<_> = here
        .iter()
        .filter(|(_, entry)| entry.is_folder())
        .map(|(name, _)| name)
        .collect();
    let deeper: Vec<_> = subfolders
        .par_iter()
        .map(|name| walk_below(&host_path(folder, path::file_name(name)), name, wanted))
        .collect::<Result<_>>()?;

    let mut by_folder = vec![here];
    by_folder.extend(deeper.into_iter().flatten());
    Ok(by_folder)
}

/// What is wanted directly inside `folder`, sorted by its path in the tree.
fn children(folder: &Path, prefix: &str, wanted: Filter) -> Result<Vec<(String, DirEntry)>> {
    let mut children = Vec::new();
    for child in fs::read_dir(folder).or_bad_input(folder.display())? {
        let child = child.or_bad_input(folder.display())?;
        let file_name = path::from_bytes(child.file_name().as_bytes());
        let name = [prefix, "/", &file_name].concat();
        if wanted(&name) {
            children.push((name, child));
        }
    }
    children.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    Ok(children)
}

/// Changes whenever anything inside `folder` does, without reading a file.
pub fn fingerprint(folder: &Path) -> Result<Digest> {
    let stats = walk(folder, &|_| true)?.map(|file| file.stat);
    Ok(Digest::of_value(&stats))
}
