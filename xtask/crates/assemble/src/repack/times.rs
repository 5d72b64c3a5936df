//! Every time becomes 0, but for those that something depends on.
//!
//! Python takes most bytecode only if it records the time that its source has. No file is edited,
//! so those sources keep their times.

use std::collections::HashSet;

use dunnage_store::{Result, Tree, bad_input, path};

use super::spool::{File, Spools};

#[derive(Default)]
pub(super) struct KeptTimes {
    files: HashSet<File>,
    bytecode: HashSet<File>,
}

impl KeptTimes {
    /// `asked_for` are files and folders that the user names.
    pub fn find(files: &Tree<File>, spools: &Spools, asked_for: &[String]) -> Result<Self> {
        let mut kept = Self::default();
        for (name, bytecode) in files.files() {
            let source = path::python_source_of(name).and_then(|it| files.resolve(&it));
            let Some(source) = source.and_then(|(_, entry)| entry.as_file()) else {
                continue;
            };
            // Stale bytecode counts too, since another time could make Python take it.
            if source.modified() != 0 && spools.first_bytes(bytecode)?.is_some_and(goes_by_time) {
                kept.files.insert(source.clone());
                kept.bytecode.insert(bytecode.clone());
            }
        }

        for name in asked_for {
            let real = files.locate(name).unwrap_or_default();
            let inside = files
                .files()
                .filter(|(it, _)| path::strip(it, &real).is_some());
            let inside: Vec<_> = inside.map(|(_, file)| file.clone()).collect();
            if inside.is_empty() || real.is_empty() {
                return Err(bad_input!(
                    "--keep-times: the image has no file at or in {name}"
                ));
            }
            kept.files.extend(inside);
        }
        Ok(kept)
    }

    /// The time that `file` has after the repack.
    pub fn time_of(&self, file: &File) -> u64 {
        match self.files.contains(file) {
            true => file.modified(),
            false => 0,
        }
    }

    /// Whether `file` keeps its time, or is bytecode that records one.
    pub fn dates(&self, file: &File) -> bool {
        self.files.contains(file) || self.bytecode.contains(file)
    }
}

/// From Python 3.7 on, a flag after the magic number says that bytecode goes by a hash (PEP 552).
fn goes_by_time(header: [u8; 8]) -> bool {
    /// Python 2's numbers are higher than all of Python 3's.
    const WITH_FLAGS: std::ops::Range<u16> = 3392..20121;
    const GOES_BY_HASH: u8 = 1;

    let magic = u16::from_le_bytes([header[0], header[1]]);
    !WITH_FLAGS.contains(&magic) || header[4] & GOES_BY_HASH == 0
}
