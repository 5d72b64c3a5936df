//! The fatbins and offload bundles that were found in a file, and the GPU code that they add up to.

use std::collections::BTreeMap;
use std::ops::Range;

use dunnage_store::Digest;

use crate::facts::Trouble;
use crate::gpu::{Code, GpuCode};

/// The largest real library seen has under 3,000.
const MAX_CONTAINERS: usize = 200_000;

/// The limit on the code objects of one container, and on those of all the containers that differ.
pub const MAX_CODES: usize = 65_536;

/// A library without kernels has a few empty containers. One with more has kernels too, so the rest
/// are not looked into.
const MAX_EMPTY: usize = 16;

/// More than a linker leaves between two containers, which it may align to pages.
const MAX_PADDING: u64 = 4096 + 8;

#[derive(Default)]
pub struct Containers {
    /// In the order of the file.
    found: Vec<Container>,
    /// Where the containers begin that hold no kernels.
    empty: Vec<u64>,
    /// Each different list of code objects, and its number. Most containers hold the same list.
    lists: BTreeMap<Vec<Code>, usize>,
    codes_in_lists: usize,
}

struct Container {
    start: u64,
    /// The first version of compressed bundles does not say.
    end: Option<u64>,
    checksum: u32,
    /// The number of its list of code objects.
    list: Result<usize, Trouble>,
}

impl Containers {
    pub fn add(
        &mut self,
        start: u64,
        end: Option<u64>,
        checksum: u32,
        codes: Result<Vec<Code>, Trouble>,
    ) {
        let list = codes.map(|codes| self.number_of_list(codes));
        self.found.push(Container {
            start,
            end,
            checksum,
            list,
        });
    }

    fn number_of_list(&mut self, mut codes: Vec<Code>) -> usize {
        codes.sort();
        if let Some(number) = self.lists.get(&codes) {
            return *number;
        }
        let number = self.lists.len();
        self.codes_in_lists += codes.len();
        self.lists.insert(codes, number);
        number
    }

    /// Whether it is still worth looking into a container to see if it is empty.
    pub fn may_all_be_empty(&self) -> bool {
        self.empty.len() < MAX_EMPTY
    }

    pub fn mark_empty(&mut self, start: u64) {
        self.empty.push(start);
    }

    pub fn is_past_limits(&self) -> bool {
        self.found.len() > MAX_CONTAINERS || self.codes_in_lists > MAX_CODES
    }

    /// The GPU code in `sections`. Without them, whatever in the file reads as GPU code.
    pub fn into_gpu_code(
        mut self,
        sections: Option<&[Range<u64>]>,
        has_checksums: bool,
    ) -> Option<GpuCode> {
        if self.is_past_limits() {
            let why = "it holds more GPU code objects than the limit";
            return Some(GpuCode::troubled(Trouble::unsupported(why)));
        }

        // Other bytes can look like a container by chance.
        self.found.retain(|container| match sections {
            Some(sections) => sections.iter().any(|it| it.contains(&container.start)),
            None => container.list.is_ok(),
        });
        let sections = sections.unwrap_or_default();
        let trouble = sections.iter().find_map(|it| self.first_trouble(it));

        if self.found.iter().all(|it| self.empty.contains(&it.start)) {
            self.found.clear();
        }
        let mut checksum = None;
        if has_checksums && trouble.is_none() {
            checksum = self.checksum();
        }
        let containers = self.into_counted_lists();
        if containers.is_empty() && trouble.is_none() {
            return None;
        }
        Some(GpuCode {
            containers,
            checksum,
            trouble,
            kpacks: Vec::new(),
        })
    }

    /// A section should hold sound containers from end to end, with only padding between them.
    fn first_trouble(&self, section: &Range<u64>) -> Option<Trouble> {
        if section.is_empty() {
            return None;
        }
        let located = |offset: u64, why: &str| format!("the GPU code at offset {offset:#x} {why}");
        let unknown_at = |offset| Trouble::unsupported(located(offset, "is in no known format"));

        // Where the last container ended, if it says.
        let mut reached = Some(section.start);
        for container in self.found.iter().filter(|it| section.contains(&it.start)) {
            let start = container.start;
            if let Some(end) = reached
                && start >= end + MAX_PADDING
            {
                return Some(unknown_at(end));
            }
            match &container.list {
                Ok(_) => reached = container.end,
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

    /// `None` if the size of a container is not known.
    fn checksum(&self) -> Option<String> {
        let mut sums = Vec::new();
        for container in &self.found {
            let size = container.end? - container.start;
            sums.push((size, container.checksum));
        }
        Some(Digest::of_value(&sums).short())
    }

    /// Each list of code objects, with how many containers hold it.
    fn into_counted_lists(self) -> Vec<(Vec<Code>, u32)> {
        let mut counts = vec![0; self.lists.len()];
        for container in &self.found {
            if let Ok(list) = container.list {
                counts[list] += 1;
            }
        }
        self.lists
            .into_iter()
            .map(|(codes, list)| (codes, counts[list]))
            .filter(|(codes, count)| !codes.is_empty() && *count > 0)
            .collect()
    }
}
