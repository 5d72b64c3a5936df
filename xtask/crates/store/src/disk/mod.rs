//! The host's file system: folders read as trees, and files that appear whole or not at all.

mod host_file;
mod output;
mod replace;
mod trees;

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

pub use host_file::{HostFile, Stat};
pub use output::{Output, follow_links, is_same_file, require_writable, stdout_is_an_output};
pub(crate) use replace::PARTIAL_PREFIX;
pub use replace::{replace, replace_with, require_replaceable, temporary_in};
pub use trees::{entry, fingerprint, host_path, lay_out, walk};

use crate::{Content, Context, Result, failed, progress, text};

/// The size of a read or write: large enough to make system calls cheap, small enough to stay in a
/// core's cache.
pub const BUFFER: usize = 256 << 10;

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

/// [`io::copy`] with a larger buffer. A failed write is always the environment's fault, even if the
/// caller blames its input for a failed read.
pub fn copy(reader: impl Read, writer: impl Write) -> io::Result<()> {
    copy_about(u64::MAX, reader, writer)
}

/// [`copy`] for a stream of about `size` bytes. Most files are small, and need no large buffer.
pub fn copy_about(size: u64, reader: impl Read, mut writer: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; size.clamp(1, BUFFER as u64) as usize];
    pump(reader, &mut buffer, |bytes| {
        Ok(writer.write_all(bytes).or_failed("cannot write")?)
    })
}

/// 2000-01-01, which every file system can hold.
const SEAL: Duration = Duration::from_secs(946_684_800);

/// Sets a blob's modification time to a constant, so that a `stat` shows whether anything has
/// written to it since.
pub fn seal(file: &File) -> io::Result<()> {
    file.set_modified(SystemTime::UNIX_EPOCH + SEAL)
}

/// Whether `file` is there and whole. One whose seal is broken, as copying may do, is hashed to
/// find out.
pub fn has_sealed(file: &Path, content: Content) -> bool {
    let Ok(found) = HostFile::at(file.into()) else {
        return false;
    };
    if found.stat.size != content.size {
        return false;
    }
    let is_sealed = found.stat.modified == SEAL.as_nanos() as i64;
    if is_sealed {
        return true;
    }

    let is_whole = found.hash().is_ok_and(|actual| actual == content);
    // What a link leads to is not ours to touch.
    if is_whole && !file.is_symlink() {
        // Another user's file cannot be sealed again, and is merely hashed each time.
        let _ = File::open(file).and_then(|opened| seal(&opened));
    }
    is_whole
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

/// Gives a file a second name. Where the file system cannot, that is a copy with the same time.
pub fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => copy_with_time(from, to),
        outcome => outcome,
    }
}

/// Copies a file's bytes, mode and modification time.
pub fn copy_with_time(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    File::open(to)?.set_modified(fs::metadata(from)?.modified()?)
}

/// Removes a folder and all in it, if it is there. No link is followed.
pub fn remove_folder(folder: &Path) -> Result<()> {
    let removed = match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        // Go and some archives leave folders that their owner cannot write to.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !folder.is_symlink() => {
            make_writable(folder).and_then(|()| fs::remove_dir_all(folder))
        }
        result => result,
    };
    removed.or_failed(format_args!("cannot remove {}", folder.display()))
}

/// Lets the owner empty `folder` and every folder inside it.
fn make_writable(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    for child in fs::read_dir(folder)? {
        let child = child?;
        if child.file_type()?.is_dir() {
            make_writable(&child.path())?;
        }
    }
    Ok(())
}

/// Refuses early what would fill the disk that holds `folder`.
pub fn require_space(folder: &Path, needed: u64) -> Result<()> {
    let disk = rustix::fs::statvfs(folder).or_failed(folder.display())?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    if free >= needed {
        return Ok(());
    }

    let error = failed!(
        "not enough space in {}: {} needed, {} free",
        folder.display(),
        text::bytes(needed),
        text::bytes(free)
    );
    Err(error.hint("free some space; `dunnage cache trim` shrinks the cache"))
}

/// Takes the lock on an open file or folder, and says so if that means waiting. It is released when
/// the file closes, however the process ends.
pub fn lock(file: File, what: &str) -> Result<File> {
    if file.try_lock().is_err() {
        progress::note(format!("waiting for another process to finish with {what}"));
        file.lock().or_failed(format_args!("cannot lock {what}"))?;
    }
    Ok(file)
}
