//! What the notes of an ELF file ask of the host.

use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;
use object::{Endian, Endianness};

use super::bytes::{Bytes, length_of};
use super::layout::Layout;
use crate::facts::{Elf, Version};

/// Real segments of notes have a few hundred bytes.
pub const MAX_SIZE: u64 = 64 << 10;

/// The first word of an ABI tag names a system.
const LINUX: u32 = 0;

/// Fills in the kernel and the processor level. The loader passes over notes that it cannot read.
pub fn describe(layout: &Layout, file: &Bytes, facts: &mut Elf) {
    let endian = layout.header.endian;
    for (range, alignment) in &layout.notes {
        let Ok(bytes) = file.get(range.start, length_of(range), "notes") else {
            continue;
        };
        // A note has the same header in both classes.
        let Ok(notes) = NoteIterator::<FileHeader64<Endianness>>::new(endian, *alignment, &bytes)
        else {
            continue;
        };
        for note in notes.map_while(Result::ok) {
            if note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_ABI_TAG {
                facts.kernel = kernel(note.desc(), endian);
            }
            let properties = note.gnu_properties(endian).into_iter().flatten();
            for property in properties.map_while(Result::ok) {
                if facts.machine == "amd64"
                    && property.pr_type() == elf::GNU_PROPERTY_X86_ISA_1_NEEDED
                    && let Ok(levels) = property.data_u32(endian)
                {
                    facts.cpu_level = highest_level(levels);
                }
            }
        }
    }
}

fn kernel(tag: &[u8], endian: Endianness) -> Option<Version> {
    let (words, _) = tag.as_chunks::<4>();
    let word = |index: usize| words.get(index).map(|bytes| endian.read_u32(*bytes));
    if word(0)? != LINUX {
        return None;
    }
    Some(Version(word(1)?, word(2)?))
}

/// Each level has a bit, and the lowest is the baseline, which asks nothing.
fn highest_level(levels: u32) -> Option<u8> {
    let level = levels.checked_ilog2()? as u8 + 1;
    (level > 1).then_some(level)
}
