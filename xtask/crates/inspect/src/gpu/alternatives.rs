//! Folders of which a program uses one or the other, such as `cuda_v12` and `cuda_v13`.

use dunnage_store::path;

use super::{Folder, Unit};
use crate::lookup;

impl Folder<'_> {
    /// Whether a program loads its libraries from one of the two, and not from both.
    pub fn is_alternative_to(self, other: Self) -> bool {
        let mut libraries = self.units.iter().filter(|unit| !unit.is_optional());
        self.path != other.path && libraries.any(|unit| other.stands_in_for(self, unit))
    }

    /// Whether a program can use this folder in place of `unit`, which is in `folder`.
    pub fn stands_in_for(self, folder: Folder, unit: &Unit) -> bool {
        if self.path == folder.path {
            return unit.is_optional();
        }
        if self.has_counterpart(unit) {
            return true;
        }

        let are_siblings = path::parent(self.path) == path::parent(folder.path);
        let are_named_alike = first_word(self.path) == first_word(folder.path);
        are_siblings && (are_named_alike || folder.units.iter().any(|it| self.has_counterpart(it)))
    }

    /// Whether it has a library with the name of `unit`, or both are files to pick from.
    fn has_counterpart(self, unit: &Unit) -> bool {
        self.units.iter().any(|other| {
            let are_both_optional = other.is_optional() && unit.is_optional();
            are_both_optional || lookup::stem(other.path) == lookup::stem(unit.path)
        })
    }
}

/// `cuda` for `/lib/cuda_v12`.
fn first_word(folder: &str) -> &str {
    let mut words = path::file_name(folder).split(|c: char| !c.is_alphabetic());
    words.next().unwrap_or_default()
}
