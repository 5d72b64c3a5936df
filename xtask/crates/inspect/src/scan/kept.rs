//! Which blocks of a stream to keep.
//!
//! An ELF file says where its symbol tables are in its dynamic section. That comes after them, and
//! a stream cannot go back. But linkers and `patchelf` put the tables at the start of a segment. So
//! each segment is kept from its start for as long as it looks like tables, until the dynamic
//! section says what is still to come.

use std::ops::Range;

use memchr::memmem;

use super::bytes::{BLOCK, Blocks, Bytes, MAX_TABLE, MAX_WHOLE, MIB, length_of};
use super::dynamic::Dynamic;
use super::layout::{Header, Layout};

/// How far to keep going after the last sign of a table, as hash tables look like noise.
const KEPT_PAST_TABLES: u64 = 4 * MIB;

/// How much is kept on a guess from the start of a read-only segment. It is less than for a
/// writable one, as read-only data looks like tables too, and only Go puts tables after it.
const MAX_READ_ONLY_GUESS: u64 = MAX_TABLE / 4;

/// How much to keep on each side of a place whose neighbourhood matters.
const MARGIN: u64 = MIB;

/// Where the program headers come last, what was moved with them is expected in this much of the
/// end of the file.
const TAIL: u64 = 16 * MIB;

/// How many tables are kept because a section header names them, and how large each may be.
const MAX_SECTIONS: usize = 16;
const MAX_SECTION_SIZE: u64 = MAX_TABLE / 4;

/// No file makes a scanner hold more.
const MAX_KEPT: u64 = 160 * MIB;

/// How much of a block is looked at to tell whether it holds tables.
const SAMPLE: usize = 2048;

/// The entry `DT_SYMENT = 24`, which every 64-bit dynamic section has.
const DYNAMIC_MARK: &[u8] = b"\x0b\0\0\0\0\0\0\0\x18\0\0\0\0\0\0\0";

pub struct KeptBlocks {
    size: u64,
    position: u64,
    blocks: Blocks,
    selection: Selection,
}

/// How the blocks to keep are chosen.
pub enum Selection {
    /// They are known from the start.
    Ranges(Vec<Range<u64>>),
    /// They become known as the file passes.
    Elf(ElfSelection),
}

pub struct ElfSelection {
    /// Set once the program headers have passed.
    layout: Option<Layout>,
    /// Kept whatever they look like.
    ranges: Vec<Range<u64>>,
    /// The start of a segment, which is kept on the guess that it holds tables.
    guess: Range<u64>,
    /// The offset up to which the guess may grow.
    guess_limit: u64,
    has_seen_section_headers: bool,
    has_seen_dynamic_section: bool,
}

impl Selection {
    pub fn whole_file() -> Self {
        let all = 0..MAX_WHOLE;
        Self::Ranges(vec![all])
    }

    pub fn elf() -> Self {
        Self::Elf(ElfSelection {
            layout: None,
            ranges: Vec::new(),
            guess: 0..KEPT_PAST_TABLES,
            guess_limit: MAX_TABLE,
            has_seen_section_headers: false,
            has_seen_dynamic_section: false,
        })
    }
}

impl KeptBlocks {
    pub fn new(size: u64, selection: Selection) -> Self {
        Self {
            size,
            position: 0,
            blocks: Blocks::new(),
            selection,
        }
    }

    pub fn bytes(&self) -> Bytes<'_> {
        Bytes::Kept {
            size: self.size,
            blocks: &self.blocks,
        }
    }

    pub fn left_in_block(&self) -> usize {
        (BLOCK - self.position % BLOCK) as usize
    }

    /// `piece` must end within the current block.
    pub fn feed(&mut self, piece: &[u8], in_gpu_code: bool) {
        let number = self.position / BLOCK;
        if self.position.is_multiple_of(BLOCK) {
            self.start_block(number, in_gpu_code);
        }
        if let Some(block) = self.blocks.get_mut(&number) {
            block.extend_from_slice(piece);
        }
        self.position += piece.len() as u64;
    }

    fn start_block(&mut self, number: u64, in_gpu_code: bool) {
        let is_wanted = match &mut self.selection {
            Selection::Ranges(ranges) => touches(ranges, number),
            Selection::Elf(elf) => elf.wants(number, self.size, &mut self.blocks, in_gpu_code),
        };
        let has_room = self.blocks.len() as u64 * BLOCK < MAX_KEPT;
        if is_wanted && has_room {
            let length = self.size.saturating_sub(self.position).min(BLOCK);
            let block = Vec::with_capacity(length as usize);
            self.blocks.insert(number, block);
        }
    }
}

impl ElfSelection {
    /// Whether to keep the block that is about to pass. It may also drop an earlier one.
    fn wants(&mut self, number: u64, size: u64, blocks: &mut Blocks, in_gpu_code: bool) -> bool {
        if number == 0 {
            return true;
        }
        let start = number * BLOCK;

        let file = Bytes::Kept { size, blocks };
        self.learn_layout(&file);
        self.learn_tables(&file, start);

        if self.guess.contains(&(start - BLOCK))
            && !in_gpu_code
            && let Some(previous) = blocks.get(&(number - 1))
            && looks_like_tables(previous)
        {
            self.guess.end = (start + KEPT_PAST_TABLES).min(self.guess_limit);
        }

        let Some(layout) = &self.layout else {
            self.sift(number, size, blocks);
            return true;
        };
        let mut segments = layout.segments.iter();
        if let Some(segment) = segments.rfind(|it| it.range.start / BLOCK == number) {
            self.guess = start..start + KEPT_PAST_TABLES;
            self.guess_limit = if segment.is_writable {
                start + MAX_TABLE
            } else {
                start + MAX_READ_ONLY_GUESS
            };
        }

        let is_guessed = !self.has_seen_dynamic_section && self.guess.contains(&start);
        is_guessed || touches(&self.ranges, number)
    }

    /// Adds the ranges that the program headers point to, once they have passed.
    fn learn_layout(&mut self, file: &Bytes) {
        if self.layout.is_some() {
            return;
        }
        let Ok(layout) = Header::read(file).and_then(|header| Layout::read(header, file)) else {
            return;
        };
        let section_headers = &layout.header.section_headers;

        // The names of the sections come just before their headers, or before segments that were
        // added later.
        let segment_starts = layout.segments.iter().map(|segment| segment.range.start);
        for offset in segment_starts.chain([section_headers.start, file.len()]) {
            self.ranges.push(with_margin(&(offset..offset)));
        }
        for range in [&layout.dynamic, &layout.interpreter].into_iter().flatten() {
            self.ranges.push(with_margin(range));
        }
        for (notes, _) in &layout.notes {
            self.ranges.push(notes.clone());
        }
        self.ranges.push(section_headers.clone());
        self.layout = Some(layout);
    }

    /// Adds the tables that the section headers and the dynamic section point to, once each has
    /// passed.
    fn learn_tables(&mut self, file: &Bytes, position: u64) {
        let Some(layout) = &self.layout else { return };

        if !self.has_seen_section_headers && layout.header.section_headers.end <= position {
            self.has_seen_section_headers = true;
            let sections = layout.sections(file).unwrap_or_default();
            let tables = sections
                .into_iter()
                .filter(|section| section.is_table())
                .map(|section| section.range)
                .filter(|range| length_of(range) < MAX_SECTION_SIZE);
            self.ranges.extend(tables.take(MAX_SECTIONS));
        }

        let dynamic_end = layout.dynamic.as_ref().map_or(0, |range| range.end);
        if !self.has_seen_dynamic_section && dynamic_end <= position {
            self.has_seen_dynamic_section = true;
            if let Ok(dynamic) = Dynamic::read(layout, file) {
                self.ranges.extend(dynamic.table_ranges());
            }
        }
    }

    /// Until the program headers have passed, the dynamic section is known only by its looks. So
    /// every block is kept at first, and dropped if neither it nor a neighbour has the mark.
    fn sift(&mut self, number: u64, size: u64, blocks: &mut Blocks) {
        let start = number * BLOCK;
        if let Some(previous) = blocks.get(&(number - 1))
            && memmem::find(previous, DYNAMIC_MARK).is_some()
        {
            let with_neighbours = start.saturating_sub(2 * BLOCK)..start + 1;
            self.ranges.push(with_neighbours);
        }

        let Some(old) = number.checked_sub(2) else {
            return;
        };
        let is_guessed = self.guess.contains(&(old * BLOCK));
        let is_in_tail = start + TAIL >= size;
        if !is_guessed && !is_in_tail && !touches(&self.ranges, old) {
            blocks.remove(&old);
        }
    }
}

fn with_margin(range: &Range<u64>) -> Range<u64> {
    range.start.saturating_sub(MARGIN)..range.end.saturating_add(MARGIN)
}

/// Whether any of `ranges` overlaps a block.
fn touches(ranges: &[Range<u64>], block_number: u64) -> bool {
    let start = block_number * BLOCK;
    let end = start + BLOCK;
    ranges.iter().any(|it| it.start < end && start < it.end)
}

/// Names are ASCII, and over a third of the bytes of the other tables are zero. Machine code is
/// like neither.
fn looks_like_tables(block: &[u8]) -> bool {
    let Some(sample) = block.get(..SAMPLE) else {
        return false;
    };
    let zeros = sample.iter().filter(|byte| **byte == 0).count();
    sample.is_ascii() || zeros * 3 > SAMPLE
}
