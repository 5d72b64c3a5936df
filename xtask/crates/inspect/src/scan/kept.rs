//! Which blocks of a stream to keep.
//!
//! An ELF file says where its symbol tables are in its dynamic section, which comes after them, and a stream cannot go
//! back. But linkers and `patchelf` put the tables at the start of a segment. So each segment is kept from its start
//! for as long as it looks like tables, until the dynamic section says what is still to come.

use std::collections::BTreeMap;
use std::ops::Range;

use memchr::memmem;

use super::bytes::{BLOCK, Bytes, MAX_TABLE};
use super::dynamic::Dynamic;
use super::elf::{Header, Layout};

/// How far to keep going after the last sign of a table. Hash tables look like noise.
const PATIENCE: u64 = 4 << 20;

/// How much to keep around a place whose neighbourhood matters.
const MARGIN: u64 = 1 << 20;

/// Where the program headers come last, what was moved with them is taken to be in this much of the end.
const TAIL: u64 = 16 << 20;

/// No file makes a scanner hold more.
const MAX_KEPT: u64 = 160 << 20;

/// The entry `DT_SYMENT = 24`, which every 64-bit dynamic section has.
const DYNAMIC_MARK: &[u8] = b"\x0b\0\0\0\0\0\0\0\x18\0\0\0\0\0\0\0";

pub struct Kept {
    size: u64,
    position: u64,
    blocks: BTreeMap<u64, Vec<u8>>,
    plan: Plan,
}

pub enum Plan {
    Ranges(Vec<Range<u64>>),
    Elf(ElfPlan),
}

#[derive(Default)]
pub struct ElfPlan {
    layout: Option<Layout>,
    /// Kept whatever they look like.
    ranges: Vec<Range<u64>>,
    /// The blocks from the start of a segment that are kept on a guess, and how far that may grow.
    guess: Range<u64>,
    guess_limit: u64,
    knows_sections: bool,
    knows_tables: bool,
}

impl Plan {
    pub fn elf() -> Self {
        Self::Elf(ElfPlan {
            guess: 0..PATIENCE,
            guess_limit: MAX_TABLE,
            ..ElfPlan::default()
        })
    }
}

impl Kept {
    pub fn new(size: u64, plan: Plan) -> Self {
        Self {
            size,
            position: 0,
            blocks: BTreeMap::new(),
            plan,
        }
    }

    pub fn bytes(&self) -> Bytes<'_> {
        Bytes::Blocks(self.size, &self.blocks)
    }

    pub fn left_in_block(&self) -> usize {
        (BLOCK - self.position % BLOCK) as usize
    }

    /// `piece` must end within the current block.
    pub fn feed(&mut self, piece: &[u8], in_gpu_code: bool) {
        let number = self.position / BLOCK;
        if self.position.is_multiple_of(BLOCK) {
            let wanted = match &mut self.plan {
                Plan::Ranges(ranges) => touches(ranges, number),
                Plan::Elf(plan) => plan.wants(number, self.size, &mut self.blocks, in_gpu_code),
            };
            if wanted && self.blocks.len() as u64 * BLOCK < MAX_KEPT {
                let capacity = self.size.saturating_sub(self.position).min(BLOCK);
                self.blocks
                    .insert(number, Vec::with_capacity(capacity as usize));
            }
        }
        if let Some(block) = self.blocks.get_mut(&number) {
            block.extend_from_slice(piece);
        }
        self.position += piece.len() as u64;
    }
}

impl ElfPlan {
    fn wants(
        &mut self,
        number: u64,
        size: u64,
        blocks: &mut BTreeMap<u64, Vec<u8>>,
        in_gpu_code: bool,
    ) -> bool {
        let Some(previous) = number.checked_sub(1) else {
            return true;
        };
        let start = number * BLOCK;
        self.learn(&Bytes::Blocks(size, blocks), start);
        if self.guess.contains(&(previous * BLOCK))
            && !in_gpu_code
            && looks_like_tables(blocks.get(&previous))
        {
            self.guess.end = (start + PATIENCE).min(self.guess_limit);
        }
        let Some(layout) = &self.layout else {
            self.sift(number, size, blocks);
            return true;
        };
        if let Some(segment) = layout
            .segments
            .iter()
            .rfind(|segment| segment.range.start / BLOCK == number)
        {
            // Read-only data looks like tables too, and only Go puts tables after it.
            self.guess_limit = start
                + if segment.is_writable {
                    MAX_TABLE
                } else {
                    MAX_TABLE / 4
                };
            self.guess = start..start + PATIENCE;
        }
        (!self.knows_tables && self.guess.contains(&start)) || touches(&self.ranges, number)
    }

    /// Plans by whatever has arrived before `position`.
    fn learn(&mut self, file: &Bytes, position: u64) {
        if self.layout.is_none() {
            let Ok(layout) = Header::read(file).and_then(|header| Layout::read(header, file))
            else {
                return;
            };
            // The names of the sections come just before their headers, or before segments that were added later.
            let starts = layout.segments.iter().map(|segment| segment.range.start);
            let places = starts.chain([layout.header.sections.start, file.len()]);
            self.ranges.extend(places.map(|at| around(&(at..at))));
            self.ranges.extend(
                [&layout.dynamic, &layout.interpreter]
                    .into_iter()
                    .flatten()
                    .map(around),
            );
            self.ranges.push(layout.header.sections.clone());
            self.layout = Some(layout);
        }
        let Some(layout) = &self.layout else { return };
        if !self.knows_sections && layout.header.sections.end <= position {
            self.knows_sections = true;
            let sections = layout.sections(file).unwrap_or_default();
            let tables = sections
                .into_iter()
                .filter(|section| section.is_table())
                .take(16);
            self.ranges.extend(tables.map(|section| section.range));
        }
        if !self.knows_tables
            && layout
                .dynamic
                .as_ref()
                .is_none_or(|dynamic| dynamic.end <= position)
        {
            self.knows_tables = true;
            self.ranges.extend(
                Dynamic::read(layout, file)
                    .map(|dynamic| dynamic.table_ranges())
                    .unwrap_or_default(),
            );
        }
    }

    /// Without program headers, the dynamic section is known only by its looks. So every block is taken, and dropped
    /// once it is clear that neither it nor a neighbour has them.
    fn sift(&mut self, number: u64, size: u64, blocks: &mut BTreeMap<u64, Vec<u8>>) {
        let start = number * BLOCK;
        if blocks
            .get(&(number - 1))
            .is_some_and(|block| memmem::find(block, DYNAMIC_MARK).is_some())
        {
            self.ranges.push(start.saturating_sub(2 * BLOCK)..start + 1);
        }
        let Some(old) = number.checked_sub(2) else {
            return;
        };
        if !self.guess.contains(&(old * BLOCK))
            && start + TAIL < size
            && !touches(&self.ranges, old)
        {
            blocks.remove(&old);
        }
    }
}

fn around(range: &Range<u64>) -> Range<u64> {
    range.start.saturating_sub(MARGIN)..range.end.saturating_add(MARGIN)
}

fn touches(ranges: &[Range<u64>], block: u64) -> bool {
    ranges
        .iter()
        .any(|range| range.start < (block + 1) * BLOCK && block * BLOCK < range.end)
}

/// Names are ASCII, and over a third of the bytes of the other tables are zero. Machine code is neither.
fn looks_like_tables(block: Option<&Vec<u8>>) -> bool {
    let Some(sample) = block.and_then(|block| block.get(..2048)) else {
        return false;
    };
    sample.is_ascii() || sample.iter().filter(|byte| **byte == 0).count() * 3 > sample.len()
}
