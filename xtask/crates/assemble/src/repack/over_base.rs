//! What the layers above a kept base must do to it.

use std::collections::HashSet;

use dunnage_store::{Entry, Tree, path};

use super::spool::File;
use crate::layering::with_their_folders;

/// The paths that need a whiteout. What lies inside one, or inside a folder that is replaced, goes
/// with it.
pub(super) fn removed(base: &Tree<File>, files: &Tree<File>) -> Vec<String> {
    let is_folder = |name| name == "/" || files.get(name).is_some_and(Entry::is_folder);
    let names = base.iter().map(|(name, _)| name);
    let gone = names.filter(|name| files.get(name).is_none() && is_folder(path::parent(name)));
    gone.map(str::to_owned).collect()
}

/// The entries that the base does not have, with the folders above them.
pub(super) fn changed(base: &Tree<File>, files: &Tree<File>) -> Tree<File> {
    let is_new = |name, entry| base.get(name) != Some(entry);
    // A hard link cannot reach into a lower layer, so a new name brings the old ones along.
    let new_entries = files.iter().filter(|(name, entry)| is_new(name, entry));
    let new_files: HashSet<_> = new_entries.filter_map(|(_, it)| it.as_file()).collect();

    let changed = files.iter().filter(|(name, entry)| {
        is_new(name, entry) || entry.as_file().is_some_and(|it| new_files.contains(it))
    });
    with_their_folders(files, changed.map(|(name, _)| name))
}
