//! Files that appear whole or not at all.

use std::fs::{self, File, FileType, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use tempfile::NamedTempFile;

use super::make_folder;
use crate::{Context, Error, Result, bad_input};

/// Begins the name of a file that has not been renamed into place yet.
pub(crate) const PARTIAL_PREFIX: &str = ".partial-";

/// A file in `folder` that is removed unless it is renamed into place.
pub fn temporary_in(folder: &Path) -> Result<NamedTempFile> {
    make_folder(folder)?;
    tempfile::Builder::new()
        .prefix(PARTIAL_PREFIX)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
        .or_failed(format_args!("cannot write in {}", folder.display()))
}

/// Replaces `destination` with what `write` writes, or leaves it as it was. It must be a regular
/// file or absent. For a path that the user names, use [`Output`](super::Output).
pub fn replace_with<T>(
    destination: &Path,
    write: impl FnOnce(&mut File) -> Result<T>,
) -> Result<T> {
    require_replaceable(destination)?;
    let mut file = temporary_in(folder_of(destination))?;
    let result = write(file.as_file_mut())?;
    file.persist(destination).or_failed(destination.display())?;
    Ok(result)
}

/// [`replace_with`] for bytes that are at hand.
pub fn replace(destination: &Path, bytes: &[u8]) -> Result<()> {
    replace_with(destination, |file| {
        file.write_all(bytes).or_failed(destination.display())
    })
}

/// Fails if renaming a file to `path` would destroy a link, a device, a pipe or the like.
pub fn require_replaceable(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path) {
        Ok(meta) if !meta.is_file() => Err(not_a_file(path, meta.file_type())),
        _ => Ok(()),
    }
}

pub(super) fn not_a_file(path: &Path, found: FileType) -> Error {
    let what = if found.is_dir() {
        "folder"
    } else if found.is_symlink() {
        "link"
    } else if found.is_fifo() {
        "pipe"
    } else if found.is_socket() {
        "socket"
    } else {
        "device"
    };
    bad_input!("{} is a {what}, not a file to write", path.display())
}

pub(super) fn folder_of(file: &Path) -> &Path {
    match file.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}
