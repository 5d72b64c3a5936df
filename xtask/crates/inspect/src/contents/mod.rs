//! Where the bytes of an image are, and which of them could go.

mod folders;
mod ledger;
mod waste;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use self::folders::by_folder;
pub(crate) use self::ledger::Line;
pub use self::ledger::{Ledger, StoredFile};
pub use self::waste::WasteKind;
use crate::gpu::Code;
use crate::{Package, Target};

/// How long the lists of folders and files get. Totals always count everything.
const LONGEST_LIST: usize = 100;

/// The sums of a [`Ledger`]. Its lists begin with the largest.
#[derive(Debug, Serialize, Deserialize)]
pub struct Contents {
    /// What a container sees.
    #[serde(flatten)]
    pub total: Tally,
    /// What each layer stores, hidden or not. Layers at the top that store no file are left out.
    pub by_layer: Vec<Tally>,
    pub packages: Vec<PackageUsage>,
    /// What no package owns.
    pub folders: Vec<PathUsage>,
    pub largest_files: Vec<PathUsage>,
    pub gpu: Vec<GpuUsage>,
    pub could_go: Vec<WasteUsage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub files: usize,
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PackageUsage {
    #[serde(flatten)]
    pub package: Package,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PathUsage {
    pub path: String,
    #[serde(flatten)]
    pub tally: Tally,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct GpuUsage {
    /// As compilers spell it, such as `sm_90a`, `compute_80` or `gfx1151`.
    pub arch: String,
    pub code_bytes: u64,
    /// Other files that are named after the GPU, such as rocBLAS's indexes.
    pub data_bytes: u64,
    /// There are targets, and it runs on none of them.
    pub is_for_other_gpus: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WasteUsage {
    pub kind: WasteKind,
    pub reason: String,
    #[serde(flatten)]
    pub tally: Tally,
    pub paths: Vec<PathUsage>,
}

impl Contents {
    /// Names this version in the cache: change it when the same layers would give other contents.
    pub const VERSION: &str = "contents-2";

    pub fn of(ledger: &Ledger) -> Self {
        let visible = || ledger.lines.iter().filter(|line| !line.is_hidden());
        let unowned = visible().filter(|line| line.package.is_none());
        let mut could_go = Vec::from_iter(WasteKind::ALL.map(|kind| waste(ledger, kind)));
        could_go.retain(|waste| waste.tally.bytes > 0);
        could_go.sort_by_key(|waste| Reverse(waste.tally.bytes));
        Self {
            total: Tally::of(visible()),
            by_layer: by_layer(&ledger.lines),
            packages: by_package(ledger),
            folders: largest(folders_of(unowned, None)),
            largest_files: largest_files(visible().collect()),
            gpu: by_gpu(visible(), &ledger.targets),
            could_go,
        }
    }
}

fn by_layer(lines: &[Line]) -> Vec<Tally> {
    let layers = lines.iter().map(|line| line.file.layer + 1).max();
    let mut tallies = vec![Tally::default(); layers.unwrap_or(0)];
    for line in lines {
        tallies[line.file.layer] += Tally::one(line.size());
    }
    tallies
}

fn by_package(ledger: &Ledger) -> Vec<PackageUsage> {
    let empty = |package: &Package| PackageUsage {
        package: package.clone(),
        tally: Tally::default(),
    };
    let mut packages: Vec<_> = ledger.packages.all().iter().map(empty).collect();
    for line in &ledger.lines {
        if let Some(position) = line.package {
            packages[position].tally += Tally::one(line.size());
        }
    }
    packages.sort_by_key(|usage| Reverse(usage.tally.bytes));
    packages
}

fn folders_of<'a>(
    lines: impl Iterator<Item = &'a Line<'a>>,
    detail: Option<&str>,
) -> Vec<PathUsage> {
    let folders = by_folder(lines.map(|line| (line.file.path, line.size())));
    let usage = |(path, tally): (&str, Tally)| PathUsage {
        path: path.into(),
        tally,
        detail: detail.map(Into::into),
    };
    folders.into_iter().map(usage).collect()
}

/// One last item stands for all that are past the limit.
fn largest(mut paths: Vec<PathUsage>) -> Vec<PathUsage> {
    paths.sort_by_key(|usage| Reverse(usage.tally.bytes));
    if paths.len() > LONGEST_LIST {
        let rest = paths.split_off(LONGEST_LIST);
        let mut tally = Tally::default();
        for usage in &rest {
            tally += usage.tally;
        }
        paths.push(PathUsage {
            path: format!("({} more)", rest.len()),
            tally,
            detail: None,
        });
    }
    paths
}

fn largest_files<'a>(mut lines: Vec<&'a Line<'a>>) -> Vec<PathUsage> {
    let rank = |line: &&'a Line<'a>| (Reverse(line.size()), line.file.path);
    if lines.len() > LONGEST_LIST {
        lines.select_nth_unstable_by_key(LONGEST_LIST, rank);
        lines.truncate(LONGEST_LIST);
    }
    lines.sort_by_key(rank);
    let usage = |line: &Line| PathUsage {
        path: line.file.path.into(),
        tally: Tally::one(line.size()),
        detail: None,
    };
    lines.into_iter().map(usage).collect()
}

fn by_gpu<'a>(lines: impl Iterator<Item = &'a Line<'a>>, targets: &[Target]) -> Vec<GpuUsage> {
    let mut usages: BTreeMap<Code, GpuUsage> = BTreeMap::new();
    for line in lines {
        let facts = line.facts();
        if let Some(gpu) = facts.gpu() {
            for (code, bytes) in &gpu.bytes {
                usages.entry(code.clone()).or_default().code_bytes += bytes;
            }
        } else if let Some(code) = Code::named_in(line.file.path).last() {
            usages.entry(code).or_default().data_bytes += line.size();
        }
    }

    let named = |(code, usage): (Code, GpuUsage)| GpuUsage {
        arch: code.name().into(),
        is_for_other_gpus: !targets.is_empty() && !targets.iter().any(|it| code.may_run_on(*it)),
        ..usage
    };
    let mut usages: Vec<_> = usages.into_iter().map(named).collect();
    usages.sort_by_key(|usage| Reverse(usage.bytes()));
    usages
}

fn waste(ledger: &Ledger, kind: WasteKind) -> WasteUsage {
    // Hidden files have no detail, and are told apart by their layers.
    let mut groups: BTreeMap<_, Vec<&Line>> = BTreeMap::new();
    for line in &ledger.lines {
        if let Some(waste) = line.waste.as_ref().filter(|waste| waste.kind == kind) {
            let layer = line.is_hidden().then_some(line.file.layer);
            let group = groups.entry((layer, waste.detail.as_deref()));
            group.or_default().push(line);
        }
    }

    let mut paths = Vec::new();
    for ((layer, detail), lines) in &groups {
        let in_layer = layer.map(|layer| format!("in layer {}", layer + 1));
        let detail = in_layer.as_deref().or(*detail);
        paths.extend(folders_of(lines.iter().copied(), detail));
    }
    WasteUsage {
        kind,
        reason: kind.reason().into(),
        tally: Tally::of(groups.into_values().flatten()),
        paths: largest(paths),
    }
}

impl GpuUsage {
    pub fn bytes(&self) -> u64 {
        self.code_bytes + self.data_bytes
    }
}

impl Tally {
    fn one(bytes: u64) -> Self {
        Self { files: 1, bytes }
    }

    fn of<'a>(lines: impl Iterator<Item = &'a Line<'a>>) -> Self {
        let mut tally = Self::default();
        for line in lines {
            tally += Self::one(line.size());
        }
        tally
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.files += other.files;
        self.bytes += other.bytes;
    }
}
