//! The store's folders, and the names that dunnage gives to what it puts there.
//!
//! ```text
//! v1/blobs/sha256/<hex>       bytes under their digest
//! v1/records/<kind>/<hex>     what cannot be recomputed: tags, referrers, origins
//! v1/memo/<kind>/<hex>        what can: step results, layer indexes
//! v1/work/<name>-<short>/     toolchains, their packages, and compiler caches
//! v1/work/objects.<name>-<short>/<hex>
//!                             compiled objects, which are trimmed one by one
//! v1/logs/<name>-<short>.log  what steps printed
//! v1/tmp/                     locks, scratch folders, and files not yet renamed into place
//! ```
//!
//! Anything of another name or type is someone else's, and is never removed.

use std::fs::FileType;

use crate::Digest;
use crate::disk::PARTIAL_PREFIX;

pub(crate) const BLOBS: &str = "blobs/sha256";
pub(crate) const RECORDS: &str = "records";
pub(crate) const MEMOS: &str = "memo";
pub(crate) const WORK: &str = "work";
pub(crate) const LOGS: &str = "logs";
pub(crate) const TMP: &str = "tmp";

pub(crate) const OBJECTS_PREFIX: &str = "objects.";
pub(crate) const LOCK_PREFIX: &str = "lock-";
pub(crate) const SCRATCH_PREFIX: &str = "scratch-";

/// The work folders that the format has always had with no digest in their names.
const PLAIN_WORK_FOLDERS: [&str; 2] = ["solver", "go-modules"];
/// How many random characters `tempfile` puts after a prefix.
const RANDOM_LENGTH: usize = 6;

/// Chooses among the entries of a folder, by name and type.
pub(crate) type Filter = fn(&str, FileType) -> bool;

/// Something at the top of a store that dunnage did not put there. File managers leave hidden
/// files everywhere, so those do not count.
pub(crate) fn is_foreign(name: &str, _: FileType) -> bool {
    let is_ours = ["blobs", RECORDS, MEMOS, WORK, LOGS, TMP].contains(&name);
    !is_ours && !name.starts_with('.')
}

/// A blob, a record or a memo.
pub(crate) fn is_keyed_file(name: &str, file_type: FileType) -> bool {
    file_type.is_file() && Digest::from_hex(name).is_ok()
}

pub(crate) fn is_work_folder(name: &str, file_type: FileType) -> bool {
    file_type.is_dir() && is_work_folder_name(name)
}

pub(crate) fn is_objects_folder(name: &str, file_type: FileType) -> bool {
    name.starts_with(OBJECTS_PREFIX) && is_work_folder(name, file_type)
}

pub(crate) fn is_log(name: &str, file_type: FileType) -> bool {
    file_type.is_file() && name.strip_suffix(".log").is_some_and(ends_in_short_digest)
}

pub(crate) fn is_temporary(name: &str, file_type: FileType) -> bool {
    let is_random_after = |prefix| {
        name.strip_prefix(prefix)
            .is_some_and(|rest| rest.len() == RANDOM_LENGTH)
    };
    if file_type.is_dir() {
        return is_random_after(SCRATCH_PREFIX);
    }
    let is_lock = name.strip_prefix(LOCK_PREFIX).is_some_and(is_short_digest);
    file_type.is_file() && (is_lock || is_random_after(PARTIAL_PREFIX))
}

/// `name`, in a form that a trim knows for a work folder's.
pub(crate) fn work_folder_name(name: &str) -> String {
    if is_work_folder_name(name) {
        name.into()
    } else {
        format!("{name}-{}", Digest::of(name).short())
    }
}

fn is_work_folder_name(name: &str) -> bool {
    ends_in_short_digest(name) || PLAIN_WORK_FOLDERS.contains(&name)
}

fn ends_in_short_digest(name: &str) -> bool {
    name.rsplit_once('-')
        .is_some_and(|(_, last)| is_short_digest(last))
}

fn is_short_digest(text: &str) -> bool {
    text.len() == Digest::SHORT_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
