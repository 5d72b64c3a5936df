//! The fatbins and offload bundles that were found in a file, and the GPU code that they add up to.

use std::collections::BTreeMap;
use std::ops::Range;

use dunnage_store::Digest;

use crate::facts::Trouble;
use crate::gpu::{Code, Encoding, GpuCode};

/// The largest real library seen has under 3,000.
const MAX_FATBINS: usize = 200_000;

/// The limit on the code objects of one fatbin, and on those of all the fatbins that differ.
pub const MAX_CODES: usize = 65_536;

/// The limit on the code objects of one file, whose sizes are kept.
const MAX_OBJECTS: usize = 2_000_000;

/// A library without kernels has a few empty fatbins. One with more has kernels too, so the rest
/// are not looked into.
const MAX_EMPTY: usize = 16;

/// More than a linker leaves between two fatbins, which it may align to pages.
const MAX_PADDING: u64 = 4096 + 8;

/// Real files have a handful.
const MAX_OTHER_SECTIONS: usize = 64;

/// The parts of a file in which GPU code counts.
#[derive(Default)]
pub struct Sections {
    /// Those that hold fatbins from end to end.
    pub of_fatbins: Vec<Range<u64>>,
    /// Those that may hold some among other data, as cuBLASLt's `.cask_resource` does.
    others: Vec<Range<u64>>,
}

impl Sections {
    pub fn only(range: Range<u64>) -> Self {
        Self {
            of_fatbins: vec![range],
            others: Vec::new(),
        }
    }

    pub fn add_other(&mut self, range: Range<u64>) {
        let overlaps = |known: &Range<u64>| known.start < range.end && range.start < known.end;
        let is_new = !self.of_fatbins.iter().chain(&self.others).any(overlaps);
        if is_new && self.others.len() < MAX_OTHER_SECTIONS {
            self.others.push(range);
        }
    }

    pub fn in_order(&self) -> Vec<&Range<u64>> {
        let mut all: Vec<_> = self.of_fatbins.iter().chain(&self.others).collect();
        all.sort_by_key(|range| range.start);
        all
    }
}

fn is_in(sections: &[Range<u64>], fatbin: &Fatbin) -> bool {
    sections.iter().any(|it| it.contains(&fatbin.start))
}

/// One entry of a fatbin.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct CodeObject {
    pub code: Code,
    /// Only NVIDIA's have one.
    pub encoding: Option<Encoding>,
}

#[derive(Default)]
pub struct Fatbins {
    /// In the order of the file.
    found: Vec<Fatbin>,
    /// Where the fatbins begin that hold no kernels.
    empty: Vec<u64>,
    /// Each different list of code objects, and its number. Most fatbins hold the same list.
    lists: BTreeMap<Vec<CodeObject>, usize>,
    codes_in_lists: usize,
    objects: usize,
}

struct Fatbin {
    start: u64,
    /// The first version of compressed bundles does not say.
    end: Option<u64>,
    checksum: u32,
    /// The number of its list of code objects.
    list: Result<usize, Trouble>,
    /// The size of each code object, in the order of that list.
    sizes: Vec<u64>,
}

impl Fatbins {
    pub fn add(
        &mut self,
        start: u64,
        end: Option<u64>,
        checksum: u32,
        objects_and_sizes: Result<Vec<(CodeObject, u64)>, Trouble>,
    ) {
        let mut sizes = Vec::new();
        let list = objects_and_sizes.map(|mut pairs| {
            pairs.sort();
            let objects;
            (objects, sizes) = pairs.into_iter().unzip();
            self.number_of_list(objects)
        });
        self.objects += sizes.len();
        self.found.push(Fatbin {
            start,
            end,
            checksum,
            list,
            sizes,
        });
    }

    fn number_of_list(&mut self, codes: Vec<CodeObject>) -> usize {
        if let Some(number) = self.lists.get(&codes) {
            return *number;
        }
        let number = self.lists.len();
        self.codes_in_lists += codes.len();
        self.lists.insert(codes, number);
        number
    }

    /// Whether it is still worth looking into a fatbin to see if it is empty.
    pub fn may_all_be_empty(&self) -> bool {
        self.empty.len() < MAX_EMPTY
    }

    pub fn mark_empty(&mut self, start: u64) {
        self.empty.push(start);
    }

    pub fn is_past_limits(&self) -> bool {
        self.found.len() > MAX_FATBINS
            || self.codes_in_lists > MAX_CODES
            || self.objects > MAX_OBJECTS
    }

    /// The GPU code in `sections`. Without them, whatever in the file reads as GPU code.
    pub fn into_gpu_code(
        mut self,
        sections: Option<&Sections>,
        has_checksums: bool,
    ) -> Option<GpuCode> {
        if self.is_past_limits() {
            let why = "it holds more GPU code objects than the limit";
            return Some(GpuCode::troubled(Trouble::unsupported(why)));
        }

        // Other bytes can look like a fatbin by chance.
        self.found.retain(|fatbin| match sections {
            Some(sections) if is_in(&sections.of_fatbins, fatbin) => true,
            Some(sections) => is_in(&sections.others, fatbin) && fatbin.list.is_ok(),
            None => fatbin.list.is_ok(),
        });
        let no_sections = Sections::default();
        let Sections { of_fatbins, others } = sections.unwrap_or(&no_sections);
        let trouble = of_fatbins.iter().find_map(|it| self.first_trouble(it));

        if self.found.iter().all(|it| self.empty.contains(&it.start)) {
            self.found.clear();
        }
        let mut checksum = None;
        if has_checksums && trouble.is_none() {
            checksum = self.checksum();
        }
        let mut encodings = BTreeMap::new();
        let fatbins = self.counted_lists(|it| !is_in(others, it), &mut encodings);
        let elsewhere = self.counted_lists(|it| is_in(others, it), &mut encodings);
        if fatbins.is_empty() && elsewhere.is_empty() && trouble.is_none() {
            return None;
        }
        Some(GpuCode {
            fatbins,
            elsewhere,
            encodings,
            bytes: self.bytes_by_code(),
            checksum,
            trouble,
            kpacks: Vec::new(),
        })
    }

    /// A section should hold sound fatbins from end to end, with only padding between them.
    fn first_trouble(&self, section: &Range<u64>) -> Option<Trouble> {
        if section.is_empty() {
            return None;
        }
        let located = |offset: u64, why: &str| format!("the GPU code at offset {offset:#x} {why}");
        let unknown_at = |offset| Trouble::unsupported(located(offset, "is in no known format"));

        // Where the last fatbin ended, if it says.
        let mut reached = Some(section.start);
        for fatbin in self.found.iter().filter(|it| section.contains(&it.start)) {
            let start = fatbin.start;
            if let Some(end) = reached
                && start >= end + MAX_PADDING
            {
                return Some(unknown_at(end));
            }
            match &fatbin.list {
                Ok(_) => reached = fatbin.end,
                Err(Trouble::Damaged(why)) => return Some(Trouble::Damaged(located(start, why))),
                Err(Trouble::Unsupported(why)) => {
                    return Some(Trouble::Unsupported(located(start, why)));
                }
            }
        }

        let end = reached?;
        let holds_nothing = end == section.start;
        let has_more = section.end >= end.saturating_add(MAX_PADDING);
        (holds_nothing || has_more).then(|| unknown_at(end))
    }

    fn bytes_by_code(&self) -> BTreeMap<Code, u64> {
        let lists: BTreeMap<_, _> = self.lists.iter().map(|(list, at)| (at, list)).collect();
        let mut bytes: BTreeMap<&Code, u64> = BTreeMap::new();
        for fatbin in &self.found {
            let Ok(list) = &fatbin.list else {
                continue;
            };
            for (object, size) in lists[list].iter().zip(&fatbin.sizes) {
                *bytes.entry(&object.code).or_default() += size;
            }
        }
        let owned = bytes.into_iter().map(|(code, size)| (code.clone(), size));
        owned.collect()
    }

    /// `None` if the size of a fatbin is not known.
    fn checksum(&self) -> Option<String> {
        let mut sums = Vec::new();
        for fatbin in &self.found {
            let size = fatbin.end? - fatbin.start;
            sums.push((size, fatbin.checksum));
        }
        Some(Digest::of_value(&sums).short())
    }

    /// Each list of code objects, with how many of the `chosen` fatbins hold it. Their encodings
    /// are added to `encodings`.
    fn counted_lists(
        &self,
        chosen: impl Fn(&Fatbin) -> bool,
        encodings: &mut BTreeMap<Code, Encoding>,
    ) -> Vec<(Vec<Code>, u32)> {
        let mut counts = vec![0; self.lists.len()];
        for fatbin in self.found.iter().filter(|it| chosen(it)) {
            if let Ok(list) = fatbin.list {
                counts[list] += 1;
            }
        }

        let mut counted: BTreeMap<Vec<Code>, u32> = BTreeMap::new();
        for (objects, &list) in &self.lists {
            if objects.is_empty() || counts[list] == 0 {
                continue;
            }
            for object in objects {
                if let Some(encoding) = object.encoding {
                    encodings
                        .entry(object.code.clone())
                        .or_default()
                        .include(encoding);
                }
            }
            let codes = objects.iter().map(|it| it.code.clone()).collect();
            *counted.entry(codes).or_default() += counts[list];
        }
        counted.into_iter().collect()
    }
}
