//! Finds NVIDIA fatbins and AMD offload bundles in a stream, and reads their headers. Both are
//! called fatbins here, as AMD's own `.hip_fatbin` does.
//!
//! The section headers, which say where GPU code belongs, come last in a file. So everything that
//! looks like a fatbin is noted, and those outside the sections are forgotten at the end.
//!
//! The walker is a state machine. Each state asks for some bytes at some offset, and
//! [`Walker::step`] acts once they have been gathered, however the stream is cut into pieces.

use std::ops::Range;
use std::sync::LazyLock;

use flate2::Crc;
use memchr::memmem::Finder;

use super::bundle::{self, Parsed};
use super::bytes::Bytes;
use super::fatbin;
use super::found::{CodeObject, Fatbins, MAX_CODES, Sections};
use crate::facts::Trouble;
use crate::gpu::GpuCode;

/// A fatbin begins at a multiple of this offset.
const ALIGNMENT: usize = 8;

/// This many bytes tell whether a fatbin begins.
const MAGIC_SIZE: usize = 8;

/// How much is searched at a time: little enough to stay in a core's first cache for all three
/// finders.
const WINDOW: u64 = 16 << 10;

static MAGIC_FINDERS: LazyLock<[Finder; 3]> =
    LazyLock::new(|| [fatbin::MAGIC, bundle::PLAIN_START, bundle::COMPRESSED].map(Finder::new));

/// Whether a file begins with a fatbin.
pub fn recognises(head: &[u8]) -> bool {
    fatbin::recognises(head) || bundle::recognises(head)
}

pub struct Walker {
    /// The offset of the next byte that will be fed.
    position: u64,
    file_size: u64,
    state: State,

    /// The state wants `wanted` bytes from the offset `wanted_at`, and has `gathered` so far.
    wanted: usize,
    wanted_at: u64,
    gathered: Vec<u8>,

    /// Where the fatbin that is being read begins, and what it holds so far, with the sizes.
    start: u64,
    codes: Vec<(CodeObject, u64)>,
    /// Only a stream has one, as all its bytes pass anyway.
    checksum: Option<Crc>,

    fatbins: Fatbins,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Searching,
    /// Reading bytes that may begin a fatbin.
    Magic,
    FatbinHeader,
    FatbinEntry {
        fatbin_end: u64,
    },
    /// Reading the whole of a small cubin that has a fatbin to itself.
    LoneCubin,
    BundleHeader,
    /// Passing over the rest of a fatbin.
    Skipping,
    PastLimits,
}

impl Walker {
    pub fn for_stream(file_size: u64) -> Self {
        Self {
            file_size,
            checksum: Some(Crc::new()),
            ..Self::for_map()
        }
    }

    /// It is fed only in [`Self::finish`], and only the sections that hold GPU code.
    pub fn for_map() -> Self {
        Self {
            position: 0,
            file_size: 0,
            state: State::Magic,
            wanted: MAGIC_SIZE,
            wanted_at: 0,
            gathered: Vec::new(),
            start: 0,
            codes: Vec::new(),
            checksum: None,
            fatbins: Fatbins::default(),
        }
    }

    pub fn is_in_fatbin(&self) -> bool {
        !matches!(
            self.state,
            State::Searching | State::Magic | State::PastLimits
        )
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        while self.state != State::PastLimits {
            if self.state == State::Searching {
                self.search(bytes);
            }
            bytes = self.gather(bytes);
            if self.position < self.wanted_at || self.gathered.len() < self.wanted {
                return;
            }
            if let Err(trouble) = self.step() {
                self.close(None, Err(trouble));
            }
        }
    }

    /// The GPU code in `sections`. Without them, whatever in the file reads as GPU code.
    pub fn finish(mut self, file: &Bytes, sections: Option<&Sections>) -> Option<GpuCode> {
        if let Bytes::Mapped(map) = file {
            let whole_file = Sections::only(0..file.len());
            for range in sections.unwrap_or(&whole_file).in_order() {
                self.walk_mapped(map, range);
            }
        }
        let has_checksums = self.checksum.is_some();
        self.fatbins.into_gpu_code(sections, has_checksums)
    }

    fn walk_mapped(&mut self, map: &[u8], range: &Range<u64>) {
        self.file_size = map.len() as u64;
        if self.state == State::PastLimits || range.start >= self.file_size {
            return;
        }
        self.position = range.start;
        self.state = State::Searching;
        let end = range.end.min(self.file_size);
        self.feed(&map[range.start as usize..end as usize]);
    }

    /// Asks for the next bytes that could begin a fatbin. If the window has no magic number,
    /// they are the bytes after it, which `bytes` may hold only in part.
    fn search(&mut self, bytes: &[u8]) {
        let alignment = ALIGNMENT as u64;
        let start = self.position.next_multiple_of(alignment);
        let bytes_end = self.position + bytes.len() as u64;
        let end = (start + WINDOW).min(bytes_end - bytes_end % alignment);

        let mut without_magic: &[u8] = &[];
        if start < end {
            without_magic =
                &bytes[(start - self.position) as usize..(end - self.position) as usize];
        }
        for finder in MAGIC_FINDERS.iter() {
            if let Some(found) = finder.find(without_magic) {
                without_magic = &without_magic[..found.next_multiple_of(ALIGNMENT)];
            }
        }
        self.ask(State::Magic, start + without_magic.len() as u64, MAGIC_SIZE);
    }

    /// Passes over what comes before the wanted bytes, gathers those, and returns what is left.
    fn gather<'b>(&mut self, bytes: &'b [u8]) -> &'b [u8] {
        let distance = self.wanted_at.saturating_sub(self.position);
        let skipped = distance.min(bytes.len() as u64) as usize;
        let missing = self.wanted - self.gathered.len();
        let (used, rest) = bytes.split_at(bytes.len().min(skipped + missing));

        if self.is_in_fatbin()
            && let Some(checksum) = &mut self.checksum
        {
            checksum.update(used);
        }
        self.gathered.extend_from_slice(&used[skipped..]);
        self.position += used.len() as u64;
        rest
    }

    /// Enters a state that wants `length` bytes at `offset`.
    fn ask(&mut self, state: State, offset: u64, length: usize) {
        self.gathered.clear();
        self.wanted_at = offset;
        self.ask_for_more(state, length);
    }

    /// Enters a state that wants what has been gathered and what follows, `length` bytes in all.
    fn ask_for_more(&mut self, state: State, length: usize) {
        self.state = state;
        self.wanted = length;
    }

    /// Acts on the bytes that the state asked for.
    fn step(&mut self) -> Result<(), Trouble> {
        match self.state {
            State::Magic if self.gathered == fatbin::MAGIC => {
                self.open(State::FatbinHeader, fatbin::HEADER_SIZE);
            }
            State::Magic if bundle::recognises(&self.gathered) => {
                self.open(State::BundleHeader, bundle::SMALLEST_HEADER);
            }
            State::FatbinHeader => {
                let end = self.end_of_fatbin(fatbin::size(&self.gathered))?;
                self.ask_for_entry(self.position, end)?;
            }
            State::FatbinEntry { fatbin_end } => self.read_entry(fatbin_end)?,
            State::LoneCubin => {
                if fatbin::has_no_kernels(&self.gathered) {
                    self.fatbins.mark_empty(self.start);
                }
                self.close(Some(self.position), Ok(()));
            }
            State::BundleHeader => self.read_bundle_header()?,
            State::Skipping => self.close(Some(self.position), Ok(())),
            State::Magic | State::Searching | State::PastLimits => self.state = State::Searching,
        }
        Ok(())
    }

    fn ask_for_entry(&mut self, offset: u64, fatbin_end: u64) -> Result<(), Trouble> {
        if self.codes.len() > MAX_CODES {
            return Err(Trouble::unsupported("has too many entries"));
        }
        let header_size = fatbin::ENTRY_HEADER_SIZE;
        match fatbin_end.checked_sub(offset) {
            Some(0) => self.ask(State::Skipping, fatbin_end, 0),
            Some(left) if left >= header_size as u64 => {
                self.ask(State::FatbinEntry { fatbin_end }, offset, header_size);
            }
            _ => return Err(bad_entry()),
        }
        Ok(())
    }

    fn read_entry(&mut self, fatbin_end: u64) -> Result<(), Trouble> {
        let entry = fatbin::Entry::parse(&self.gathered).ok_or_else(bad_entry)?;
        let start = self.wanted_at;
        let is_first = start == self.start + fatbin::HEADER_SIZE as u64;
        let is_last = entry.size == fatbin_end - start;
        if let Some(object) = entry.object {
            self.codes.push((object, entry.size));
        }

        if is_first && is_last && entry.may_be_empty && self.fatbins.may_all_be_empty() {
            self.ask_for_more(State::LoneCubin, entry.size as usize);
            return Ok(());
        }
        self.ask_for_entry(start.saturating_add(entry.size), fatbin_end)
    }

    fn read_bundle_header(&mut self) -> Result<(), Trouble> {
        match bundle::parse(&self.gathered)? {
            Parsed::Needs(length) => {
                self.end_of_fatbin(length as u64)?;
                self.ask_for_more(State::BundleHeader, length);
            }
            Parsed::Bundle { codes, size } => {
                let plain = |(code, size)| {
                    let encoding = None;
                    (CodeObject { code, encoding }, size)
                };
                self.codes = codes.into_iter().map(plain).collect();
                if let Some(size) = size {
                    let end = self.end_of_fatbin(size)?;
                    self.ask(State::Skipping, end.max(self.position), 0);
                } else {
                    self.close(None, Ok(()));
                }
            }
        }
        Ok(())
    }

    /// Begins a fatbin at the magic number that has been gathered.
    fn open(&mut self, state: State, header_size: usize) {
        self.start = self.wanted_at;
        if let Some(checksum) = &mut self.checksum {
            checksum.reset();
        }
        self.ask_for_more(state, header_size);
    }

    /// Where the fatbin ends if it has `size` bytes, which must be inside the file.
    fn end_of_fatbin(&self, size: u64) -> Result<u64, Trouble> {
        match self.start.checked_add(size) {
            Some(end) if end <= self.file_size => Ok(end),
            _ => Err(Trouble::damaged("is cut short")),
        }
    }

    fn close(&mut self, end: Option<u64>, outcome: Result<(), Trouble>) {
        let codes = std::mem::take(&mut self.codes);
        let codes = outcome.map(|()| codes);
        let checksum = self.checksum.as_ref().map_or(0, Crc::sum);
        self.fatbins.add(self.start, end, checksum, codes);

        self.state = if self.fatbins.is_past_limits() {
            State::PastLimits
        } else {
            State::Searching
        };
    }
}

fn bad_entry() -> Trouble {
    Trouble::damaged("has a bad entry")
}
