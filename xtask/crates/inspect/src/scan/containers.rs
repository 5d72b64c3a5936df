//! Finds NVIDIA fatbins and AMD offload bundles in a stream, and reads their headers.
//!
//! The section headers, which say where they belong, come last. So all that look right are noted, and those outside the
//! sections are forgotten at the end.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use dunnage_store::Digest;
use flate2::Crc;
use memchr::memmem::Finder;

use super::bundle::{self, Parsed};
use super::bytes::{Bytes, number};
use super::fatbin::{self, ENTRY_HEADER};
use crate::facts::Trouble;
use crate::gpu::{Code, GpuCode};

static FINDERS: LazyLock<[Finder; 3]> =
    LazyLock::new(|| [fatbin::MAGIC, &bundle::PLAIN[..8], bundle::COMPRESSED].map(Finder::new));

/// How much is searched at a time: little enough to stay in a core's first cache for all three finders.
const WINDOW: u64 = 16 << 10;

/// More than a linker leaves between two containers. Bundles are often put on pages.
const PADDING: u64 = 4096 + 8;

/// The largest real library seen has under 3,000.
const MAX_CONTAINERS: usize = 200_000;
/// The limit on the code objects of one container, and on those of all the containers that differ.
const MAX_CODES: usize = 65_536;
/// A library without kernels has a few empty containers. One with more has kernels too, so they are not looked into.
const MAX_EMPTY: usize = 16;

pub fn recognises(head: &[u8]) -> bool {
    head.starts_with(&fatbin::MAGIC[..4]) || bundle::recognises(head)
}

pub struct Walker {
    position: u64,
    /// Where the file or section ends.
    limit: u64,
    state: State,
    /// The state wants `wanted` bytes from offset `from`, and has these.
    gathered: Vec<u8>,
    from: u64,
    wanted: usize,
    /// The container that is being read.
    start: u64,
    codes: Vec<Code>,
    /// A stream has one, as all its bytes pass anyway.
    checksum: Option<Crc>,
    found: Vec<Container>,
    /// Where the containers begin that hold no kernels.
    empty: Vec<u64>,
    /// Each different list of codes, and its number.
    kinds: BTreeMap<Vec<Code>, usize>,
    codes_in_kinds: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Searching,
    Magic,
    FatbinHeader,
    FatbinEntry {
        end: u64,
    },
    /// Reading the whole of a small cubin that has a container to itself.
    LoneCubin,
    BundleHeader,
    /// Passing over the last of a container.
    Rest,
    PastLimits,
}

struct Container {
    start: u64,
    /// The first version of compressed bundles does not say.
    end: Option<u64>,
    checksum: u32,
    kind: Result<usize, Trouble>,
}

impl Walker {
    pub fn for_stream(size: u64) -> Self {
        Self {
            limit: size,
            checksum: Some(Crc::new()),
            ..Self::for_map()
        }
    }

    pub fn for_map() -> Self {
        Self {
            position: 0,
            limit: 0,
            state: State::Magic,
            gathered: Vec::new(),
            from: 0,
            wanted: 8,
            start: 0,
            codes: Vec::new(),
            checksum: None,
            found: Vec::new(),
            empty: Vec::new(),
            kinds: BTreeMap::new(),
            codes_in_kinds: 0,
        }
    }

    pub fn is_in_container(&self) -> bool {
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
            let skip = self
                .from
                .saturating_sub(self.position)
                .min(bytes.len() as u64) as usize;
            let take = (self.wanted - self.gathered.len()).min(bytes.len() - skip);
            let is_in_container = self.is_in_container();
            if let Some(checksum) = self.checksum.as_mut().filter(|_| is_in_container) {
                checksum.update(&bytes[..skip + take]);
            }
            self.gathered.extend_from_slice(&bytes[skip..skip + take]);
            self.position += (skip + take) as u64;
            bytes = &bytes[skip + take..];
            if self.position < self.from || self.gathered.len() < self.wanted {
                return;
            }
            if let Err(trouble) = self.step() {
                self.close(None, Err(trouble));
            }
        }
    }

    /// Containers begin on 8-byte boundaries. This asks for the next eight bytes that could begin one, which may be
    /// those that `bytes` holds only part of.
    fn search(&mut self, bytes: &[u8]) {
        let first = self.position.next_multiple_of(8);
        let last = (first + WINDOW)
            .min((self.position + bytes.len() as u64) / 8 * 8)
            .max(first);
        let mut before = bytes
            .get((first - self.position) as usize..(last - self.position) as usize)
            .unwrap_or_default();
        for finder in FINDERS.iter() {
            before = finder
                .find(before)
                .map_or(before, |at| &before[..at.next_multiple_of(8)]);
        }
        self.ask(State::Magic, first + before.len() as u64, 8);
    }

    fn ask(&mut self, state: State, from: u64, wanted: usize) {
        self.gathered.clear();
        (self.state, self.from, self.wanted) = (state, from, wanted);
    }

    /// Acts on the bytes that the state asked for.
    fn step(&mut self) -> Result<(), Trouble> {
        match self.state {
            State::Magic if self.gathered == fatbin::MAGIC => self.open(State::FatbinHeader, 16),
            State::Magic if bundle::recognises(&self.gathered) => {
                self.open(State::BundleHeader, 24)
            }
            State::FatbinHeader => {
                let end = self
                    .end_of(number::<8>(&self.gathered, 8).and_then(|size| size.checked_add(16)))?;
                self.next_entry(self.position, end)?;
            }
            State::FatbinEntry { end } => {
                let (code, size) = fatbin::entry(&self.gathered)
                    .ok_or_else(|| Trouble::damaged("has a bad entry"))?;
                self.codes.extend(code);
                let is_alone = self.from == self.start + 16 && size == end - self.from;
                if is_alone
                    && self.empty.len() < MAX_EMPTY
                    && fatbin::may_be_empty(&self.gathered, size)
                {
                    (self.state, self.wanted) = (State::LoneCubin, size as usize);
                } else {
                    self.next_entry(self.from.saturating_add(size), end)?;
                }
            }
            State::LoneCubin => {
                if fatbin::has_no_kernels(&self.gathered) {
                    self.empty.push(self.start);
                }
                self.close(Some(self.position), Ok(()));
            }
            State::BundleHeader => match bundle::parse(&self.gathered)? {
                Parsed::Needs(length) => {
                    self.end_of(Some(length as u64))?;
                    self.wanted = length;
                }
                Parsed::Bundle { codes, size } => {
                    self.codes = codes;
                    match size {
                        Some(_) => self.ask(State::Rest, self.end_of(size)?.max(self.position), 0),
                        None => self.close(None, Ok(())),
                    }
                }
            },
            State::Rest => self.close(Some(self.position), Ok(())),
            _ => self.state = State::Searching,
        }
        Ok(())
    }

    fn open(&mut self, state: State, header_size: usize) {
        (self.state, self.start, self.wanted) = (state, self.from, header_size);
        self.checksum.iter_mut().for_each(Crc::reset);
    }

    fn end_of(&self, size: Option<u64>) -> Result<u64, Trouble> {
        let end = size
            .and_then(|size| self.start.checked_add(size))
            .filter(|end| *end <= self.limit);
        end.ok_or_else(|| Trouble::damaged("is cut short"))
    }

    fn next_entry(&mut self, at: u64, end: u64) -> Result<(), Trouble> {
        match end.checked_sub(at) {
            _ if self.codes.len() > MAX_CODES => {
                return Err(Trouble::unsupported("has too many entries"));
            }
            Some(0) => self.ask(State::Rest, end, 0),
            Some(left) if left >= ENTRY_HEADER as u64 => {
                self.ask(State::FatbinEntry { end }, at, ENTRY_HEADER)
            }
            _ => return Err(Trouble::damaged("has a bad entry")),
        }
        Ok(())
    }

    fn close(&mut self, end: Option<u64>, outcome: Result<(), Trouble>) {
        let mut codes = std::mem::take(&mut self.codes);
        codes.sort();
        let kind = outcome.map(|()| {
            let (next, length) = (self.kinds.len(), codes.len());
            *self.kinds.entry(codes).or_insert_with(|| {
                self.codes_in_kinds += length;
                next
            })
        });
        self.found.push(Container {
            start: self.start,
            end,
            checksum: self.checksum.as_ref().map_or(0, Crc::sum),
            kind,
        });
        let is_past_limits = self.found.len() > MAX_CONTAINERS || self.codes_in_kinds > MAX_CODES;
        self.state = if is_past_limits {
            State::PastLimits
        } else {
            State::Searching
        };
    }

    /// The GPU code in `sections`, which must be sorted. Without them, whatever in the file reads as GPU code.
    pub fn finish(mut self, file: &Bytes, sections: Option<&[Range<u64>]>) -> Option<GpuCode> {
        if let Bytes::Mapped(all) = file {
            for range in sections.unwrap_or(std::slice::from_ref(&(0..file.len()))) {
                if self.state != State::PastLimits && range.start < file.len() {
                    (self.position, self.limit, self.state) =
                        (range.start, file.len(), State::Searching);
                    self.feed(&all[range.start as usize..range.end.min(file.len()) as usize]);
                }
            }
        }
        if self.state == State::PastLimits {
            return Some(GpuCode::troubled(Trouble::unsupported(
                "it holds more GPU code objects than the limit",
            )));
        }
        let mut trouble = None;
        match sections {
            None => self.found.retain(|container| container.kind.is_ok()),
            Some(sections) => {
                self.found.retain(|container| {
                    sections
                        .iter()
                        .any(|range| range.contains(&container.start))
                });
                trouble = sections
                    .iter()
                    .find_map(|section| self.first_trouble(section));
            }
        }
        if self
            .found
            .iter()
            .all(|container| self.empty.contains(&container.start))
        {
            self.found.clear();
        }
        let mut counts = vec![0; self.kinds.len()];
        self.found
            .iter()
            .filter_map(|container| container.kind.as_ref().ok())
            .for_each(|kind| counts[*kind] += 1);
        let is_whole = self.checksum.is_some()
            && trouble.is_none()
            && self.found.iter().all(|found| found.end.is_some());
        let sums: Vec<_> = self
            .found
            .iter()
            .map(|found| (found.end.map(|end| end - found.start), found.checksum))
            .collect();
        let containers = self
            .kinds
            .into_iter()
            .map(|(codes, kind)| (codes, counts[kind]));
        let containers: Vec<_> = containers
            .filter(|(codes, count)| !codes.is_empty() && *count > 0)
            .collect();
        let checksum = is_whole.then(|| Digest::of_value(&sums).short());
        (!containers.is_empty() || trouble.is_some()).then_some(GpuCode {
            containers,
            checksum,
            trouble,
            kpacks: Vec::new(),
        })
    }

    /// A section holds containers from end to end, with only padding between them.
    fn first_trouble(&self, section: &Range<u64>) -> Option<Trouble> {
        let unknown = |at| {
            Trouble::unsupported(format!(
                "the GPU code at offset {at:#x} is in no known format"
            ))
        };
        let mut reached = Some(section.start).filter(|_| !section.is_empty());

        for container in self
            .found
            .iter()
            .filter(|container| section.contains(&container.start))
        {
            let place = |why: &str| format!("the GPU code at offset {:#x} {why}", container.start);
            match (&container.kind, reached) {
                (_, Some(end)) if container.start >= end + PADDING => return Some(unknown(end)),
                (Err(Trouble::Damaged(why)), _) => return Some(Trouble::Damaged(place(why))),
                (Err(Trouble::Unsupported(why)), _) => {
                    return Some(Trouble::Unsupported(place(why)));
                }
                (Ok(_), _) => reached = container.end,
            }
        }
        reached
            .filter(|end| *end == section.start || section.end >= end.saturating_add(PADDING))
            .map(unknown)
    }
}
