//! The files that have several names.

use std::collections::HashMap;

use dunnage_store::Tree;

use super::spool::File;

/// For each name of a file but its first, that first name.
pub(super) fn first_names(tree: &Tree<File>) -> HashMap<&str, &str> {
    let mut first_of_file = HashMap::new();
    let mut first_names = HashMap::new();
    for (name, file) in tree.files() {
        let first = *first_of_file.entry(file).or_insert(name);
        if first != name {
            first_names.insert(name, first);
        }
    }
    first_names
}
