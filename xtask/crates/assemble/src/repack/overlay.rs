//! Some builders leak the marks of their overlay file system into layers, as extended attributes. A
//! container never sees those, but an engine's own overlay may obey them. A folder comes in many of
//! the new layers, and one that was marked opaque would hide its files in the lower ones.

use dunnage_oci::layer::{self, Change};
use dunnage_store::{Result, Tree, bad_input};

use super::spool::{File, LayerChanges};

const MARKS: [&str; 3] = ["trusted.overlay.", "user.overlay.", "user.fuseoverlayfs."];

/// Applies a layer without its marks. One whose meaning depends on the engine is refused.
pub(super) fn apply_unmarked(files: &mut Tree<File>, mut changes: LayerChanges) -> Result<()> {
    let is_mark = |key: &str| MARKS.iter().any(|mark| key.starts_with(mark));
    let is_emptied = |folder: &str| {
        let mut all = changes.iter();
        all.any(|(name, change)| name == folder && matches!(change, Change::Empty))
    };
    for (name, change) in &changes {
        let Change::Put(entry) = change else {
            continue;
        };
        let is_opaque = entry
            .xattrs
            .keys()
            .any(|it| is_mark(it) && it.ends_with(".opaque"));
        if is_opaque && files.inside(name).next().is_some() && !is_emptied(name) {
            return Err(bad_input!(
                "{name} has an overlay's `opaque` attribute, so engines disagree on whether the \
                 files below it are there"
            ));
        }
    }

    for (_, change) in &mut changes {
        if let Change::Put(entry) = change {
            entry.xattrs.retain(|key, _| !is_mark(key));
        }
    }
    layer::apply(files, &changes)
}
