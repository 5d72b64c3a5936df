//! The host's file system: folders read as trees, and files that appear whole or not at all.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::{
    Content, Context, Digest, Entry, Hashing, Kind, Result, Tree, bad_input, failed, path, text,
};

/// The size of a read or write: large enough to make system calls cheap, small enough to stay in a core's cache.
pub const BUFFER: usize = 256 << 10;

/// A regular file on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostFile {
    pub path: PathBuf,
    pub stat: Stat,
}

/// What changes when a file does. A program can put back the modification time, but not the change time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub size: u64,
    pub inode: u64,
    /// Nanoseconds since 1970.
    pub modified: i64,
    pub changed: i64,
}

impl From<&Metadata> for Stat {
    fn from(meta: &Metadata) -> Self {
        let nanos = |seconds: i64, fraction: i64| {
            seconds.wrapping_mul(1_000_000_000).wrapping_add(fraction)
        };
        Self {
            size: meta.len(),
            inode: meta.ino(),
            modified: nanos(meta.mtime(), meta.mtime_nsec()),
            changed: nanos(meta.ctime(), meta.ctime_nsec()),
        }
    }
}

impl HostFile {
    /// The regular file that `path` leads to.
    pub fn at(path: PathBuf) -> Result<Self> {
        match fs::metadata(&path).or_bad_input(path.display())? {
            meta if meta.is_file() => Ok(Self {
                stat: (&meta).into(),
                path,
            }),
            _ => Err(bad_input!("{} is not a file", path.display())),
        }
    }

    /// Hashes the file while copying it to `writer`.
    pub fn copy_to(&self, writer: impl Write) -> Result<Content> {
        let mut reader = Hashing::new(File::open(&self.path).or_bad_input(self.path.display())?);
        let mut buffer = vec![0; BUFFER.min(self.stat.size as usize + 1)];
        copy_through(&mut reader, &mut buffer, writer).or_bad_input(self.path.display())?;
        let after = reader.inner.metadata().or_bad_input(self.path.display())?;
        self.must_be_unchanged((&after).into(), reader.content().size)?;
        Ok(reader.content())
    }

    pub fn hash(&self) -> Result<Content> {
        self.copy_to(io::sink())
    }

    /// Fails if the bytes that were read may be a mixture of two versions of the file.
    pub fn must_be_unchanged(&self, after: Stat, bytes_read: u64) -> Result<()> {
        if after == self.stat && bytes_read == after.size {
            return Ok(());
        }
        Err(
            failed!("{} changed while it was being read", self.path.display())
                .hint("run the command again"),
        )
    }
}

/// Where the entry `name` of a tree lies, when the tree is in `folder`.
pub fn host_path(folder: &Path, name: &str) -> PathBuf {
    folder.join(OsStr::from_bytes(&path::to_bytes(
        name.trim_start_matches('/'),
    )))
}

/// Makes the folders and links of `tree` in `folder`, and has `create` make each file. Only the executable bit is kept
/// of a mode, and the umask has no say.
pub fn lay_out<F>(
    tree: &Tree<F>,
    folder: &Path,
    mut create: impl FnMut(&F, &Path) -> io::Result<()>,
) -> Result<()> {
    for (name, entry) in tree.iter() {
        let at = host_path(folder, name);
        let set_mode = |mode| fs::set_permissions(&at, Permissions::from_mode(mode));
        let made = match &entry.kind {
            Kind::File(file) if entry.mode & 0o100 != 0 => {
                create(file, &at).and_then(|()| set_mode(0o755))
            }
            Kind::File(file) => create(file, &at).and_then(|()| set_mode(0o644)),
            Kind::Folder => fs::create_dir_all(&at).and_then(|()| set_mode(0o755)),
            Kind::Link(target) => {
                std::os::unix::fs::symlink(OsStr::from_bytes(&path::to_bytes(target)), &at)
            }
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
    describe(
        at.into(),
        &fs::symlink_metadata(at).or_bad_input(at.display())?,
    )
}

fn describe(at: PathBuf, meta: &Metadata) -> Result<Entry<HostFile>> {
    let device = |kind: &str| {
        let number = meta.rdev() as rustix::fs::Dev;
        Kind::Special(format!(
            "{kind} {}:{}",
            rustix::fs::major(number),
            rustix::fs::minor(number)
        ))
    };
    let kind = match meta.file_type() {
        is if is.is_file() => Kind::File(HostFile {
            stat: meta.into(),
            path: at,
        }),
        is if is.is_dir() => Kind::Folder,
        is if is.is_symlink() => Kind::Link(path::from_bytes(
            fs::read_link(&at)
                .or_bad_input(at.display())?
                .as_os_str()
                .as_bytes(),
        )),
        is if is.is_char_device() => device("char"),
        is if is.is_block_device() => device("block"),
        is if is.is_fifo() => Kind::Special("fifo".into()),
        _ => Kind::Special("socket".into()),
    };
    Ok(Entry {
        owner: (meta.uid().into(), meta.gid().into()),
        ..Entry::new(kind, meta.mode() & 0o7777)
    })
}

/// Everything inside `root` whose path in the tree `wanted` accepts. A folder that it refuses is not entered.
pub fn walk(root: &Path, wanted: &(dyn Fn(&str) -> bool + Sync)) -> Result<Tree<HostFile>> {
    type Entries = Vec<(String, Entry<HostFile>)>;
    /// Nearly in the tree's order, which leaves little to sort.
    fn below(
        folder: &Path,
        prefix: &str,
        wanted: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Vec<Entries>> {
        let children = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let named = children
            .or_bad_input(folder.display())?
            .into_iter()
            .map(|child| {
                (
                    [prefix, "/", &path::from_bytes(child.file_name().as_bytes())].concat(),
                    child,
                )
            });
        let mut named: Vec<_> = named.filter(|(name, _)| wanted(name)).collect();
        named.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        let described = named
            .into_par_iter()
            .with_min_len(256)
            .map(|(name, child)| {
                let at = child.path();
                let meta = child.metadata().or_bad_input(at.display())?;
                Ok((name, describe(at, &meta)?))
            });
        let here: Entries = described.collect::<Result<_>>()?;
        let folders: Vec<_> = here
            .iter()
            .filter(|(_, entry)| entry.is_folder())
            .map(|(name, _)| name)
            .collect();
        let deeper = folders
            .par_iter()
            .map(|name| below(&host_path(folder, path::file_name(name)), name, wanted));
        let deeper: Vec<_> = deeper.collect::<Result<_>>()?;
        Ok([here]
            .into_iter()
            .chain(deeper.into_iter().flatten())
            .collect())
    }
    Ok(below(root, "", wanted)?.into_iter().flatten().collect())
}

/// Changes whenever anything inside `folder` does, without reading a file.
pub fn fingerprint(folder: &Path) -> Result<Digest> {
    Ok(Digest::of_value(
        &walk(folder, &|_| true)?.map(|file| file.stat),
    ))
}

/// Hands the bytes of `reader` to `consume`, a buffer at a time.
pub fn pump(
    mut reader: impl Read,
    buffer: &mut [u8],
    mut consume: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    loop {
        match reader.read(buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => consume(&buffer[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// [`io::copy`] with a larger buffer. A failed write is the environment's fault, whatever the caller says of reads.
pub fn copy(reader: impl Read, writer: impl Write) -> io::Result<()> {
    copy_through(reader, &mut vec![0; BUFFER], writer)
}

fn copy_through(reader: impl Read, buffer: &mut [u8], mut writer: impl Write) -> io::Result<()> {
    pump(reader, buffer, |bytes| {
        Ok(writer.write_all(bytes).or_failed("cannot write")?)
    })
}

/// A file in `folder` that is removed unless it is renamed into place.
pub fn temporary_in(folder: &Path) -> Result<NamedTempFile> {
    make_folder(folder)?;
    let mut builder = tempfile::Builder::new();
    builder
        .prefix(".partial-")
        .permissions(Permissions::from_mode(0o666));
    builder
        .tempfile_in(folder)
        .or_failed(format_args!("cannot write in {}", folder.display()))
}

/// Replaces `destination` with what `write` writes, or leaves it as it was.
pub fn replace_with<T>(
    destination: &Path,
    write: impl FnOnce(&mut File) -> Result<T>,
) -> Result<T> {
    let folder = destination
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let mut file = temporary_in(folder)?;
    let result = write(file.as_file_mut())?;
    file.persist(destination).or_failed(destination.display())?;
    Ok(result)
}

pub fn replace(destination: &Path, bytes: &[u8]) -> Result<()> {
    replace_with(destination, |file| {
        file.write_all(bytes).or_failed(destination.display())
    })
}

/// 2000-01-01, which every file system can hold.
const SEAL: Duration = Duration::from_secs(946_684_800);

/// Sets a blob's modification time to a constant, so that a `stat` shows whether anything has written to it since.
pub fn seal(file: &File) -> io::Result<()> {
    file.set_modified(SystemTime::UNIX_EPOCH + SEAL)
}

/// Whether `file` is there and whole. One whose seal is broken, as copying may do, is hashed to find out.
pub fn has_sealed(file: &Path, content: Content) -> bool {
    let Ok(found) = HostFile::at(file.into()) else {
        return false;
    };
    if found.stat.size != content.size || found.stat.modified == SEAL.as_nanos() as i64 {
        return found.stat.size == content.size;
    }
    // Another user's file cannot be sealed again, and is merely hashed each time.
    found.hash().is_ok_and(|actual| actual == content)
        && File::open(file).map(|whole| seal(&whole)).is_ok()
}

/// A file's bytes, or `None` if there is no such file.
pub fn read_if_present(file: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).or_failed(file.display()),
    }
}

pub fn make_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).or_failed(format_args!("cannot create {}", folder.display()))
}

/// Removes a folder and all in it, if it is there.
pub fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        // Go and some archives leave folders that their owner cannot write to.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            for (inner, _) in walk(folder, &|_| true)?
                .iter()
                .filter(|(_, entry)| entry.is_folder())
            {
                fs::set_permissions(folder.join(&inner[1..]), Permissions::from_mode(0o700))
                    .or_failed(inner)?;
            }
            fs::remove_dir_all(folder).or_failed(format_args!("cannot remove {}", folder.display()))
        }
        result => result.or_failed(format_args!("cannot remove {}", folder.display())),
    }
}

/// Refuses early what would fill the disk that holds `folder`.
pub fn require_space(folder: &Path, needed: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(folder).or_failed(folder.display())?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    if free >= needed {
        return Ok(());
    }
    let (needed, free) = (text::bytes(needed), text::bytes(free));
    Err(failed!(
        "not enough space in {}: {needed} needed, {free} free",
        folder.display()
    )
    .hint("free some space; `dunnage cache trim` shrinks the cache"))
}

/// Takes the lock on an open file or folder, and says so if that means waiting. It is released when the file closes,
/// however the process ends.
pub fn lock(file: File, what: &str) -> Result<File> {
    if file.try_lock().is_err() {
        crate::progress::note(format!("waiting for another process to finish with {what}"));
        file.lock().or_failed(format_args!("cannot lock {what}"))?;
    }
    Ok(file)
}
