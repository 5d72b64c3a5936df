//! Python takes most bytecode only if it records the time that its source has. No file is edited,
//! so those sources keep their times. Every other time becomes 0.

use std::collections::HashSet;

use dunnage_store::{Result, Tree, path};

use super::spool::{File, Spools};

#[derive(Default)]
pub(super) struct DatedSources {
    sources: HashSet<File>,
    bytecode: HashSet<File>,
}

impl DatedSources {
    pub fn find(files: &Tree<File>, spools: &Spools) -> Result<Self> {
        let mut dated = Self::default();
        for (name, bytecode) in files.files() {
            let source = path::python_source_of(name).and_then(|it| files.resolve(&it));
            let Some(source) = source.and_then(|(_, entry)| entry.as_file()) else {
                continue;
            };
            // Stale bytecode counts too, since another time could make Python take it.
            if source.modified() != 0 && spools.first_bytes(bytecode)?.is_some_and(goes_by_time) {
                dated.sources.insert(source.clone());
                dated.bytecode.insert(bytecode.clone());
            }
        }
        Ok(dated)
    }

    /// The time that `file` has after the repack.
    pub fn time_of(&self, file: &File) -> u64 {
        match self.sources.contains(file) {
            true => file.modified(),
            false => 0,
        }
    }

    /// Whether `file` is such a source, or bytecode that records the time of one.
    pub fn includes(&self, file: &File) -> bool {
        self.sources.contains(file) || self.bytecode.contains(file)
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
