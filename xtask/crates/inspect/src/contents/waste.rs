//! What an image could do without.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dunnage_store::{Kind, Tree, path};
use serde::{Deserialize, Serialize};

use super::ledger::Line;
use crate::gpu::PICKS_BY_DEVICE;
use crate::packages::is_conda_cache;
use crate::{CheckOptions, Coverage, Facts, Target, for_other_gpus, loader, lookup};

/// How the paths of folders end in which package managers keep downloads, and whose they are.
const CACHES: [(&str, &str); 13] = [
    ("/.cache/go-build", "Go"),
    ("/.cache/pip", "pip"),
    ("/.cache/pypoetry/artifacts", "Poetry"),
    ("/.cache/pypoetry/cache", "Poetry"),
    ("/.cache/uv", "uv"),
    ("/.cache/yarn", "Yarn"),
    ("/.cargo/registry", "Cargo"),
    ("/.npm/_cacache", "npm"),
    ("/var/cache/apk", "apk"),
    ("/var/cache/apt", "apt"),
    ("/var/cache/dnf", "dnf"),
    ("/var/cache/yum", "yum"),
    ("/var/lib/apt/lists", "apt"),
];

/// How the names of CUDA's libraries begin, besides those of [`PICKS_BY_DEVICE`].
const MORE_OF_CUDA: [&str; 4] = ["libcudart", "libcupti", "libnvJitLink", "libnvrtc"];

/// Parts of the names of static libraries that CuPy, Numba and Triton link with at run time.
const LINKED_AT_RUN_TIME: [&str; 3] = ["libcudadevrt", "libgcc", "_nonshared"];

/// A file that is of several kinds counts under the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WasteKind {
    Hidden,
    OtherGpus,
    PackageCache,
    StaticLibrary,
    SecondCuda,
    Identical,
}

/// Why one file could go.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Waste {
    pub kind: WasteKind,
    /// What there is to say besides the kind. Many files may share it.
    pub detail: Option<Arc<str>>,
}

impl WasteKind {
    pub(crate) const ALL: [Self; 6] = [
        Self::Hidden,
        Self::OtherGpus,
        Self::PackageCache,
        Self::StaticLibrary,
        Self::SecondCuda,
        Self::Identical,
    ];

    pub fn reason(self) -> &'static str {
        match self {
            Self::Hidden => "removed or replaced by a later layer",
            Self::OtherGpus => "only for other GPUs",
            Self::PackageCache => "a package manager's cache",
            Self::StaticLibrary => "static libraries, for linking only",
            Self::SecondCuda => "a second copy of CUDA",
            Self::Identical => "identical to another file",
        }
    }
}

impl Waste {
    pub const HIDDEN: Self = Self {
        kind: WasteKind::Hidden,
        detail: None,
    };

    fn new(kind: WasteKind, detail: String) -> Self {
        Self {
            kind,
            detail: Some(detail.into()),
        }
    }
}

/// The folders and files that could go, whatever is in them.
pub(super) struct Places(HashMap<String, Waste>);

impl Places {
    pub fn of<'a, F>(
        tree: &'a Tree<F>,
        facts: impl Fn(&F) -> &'a Facts,
        options: &CheckOptions,
    ) -> Self {
        let mut places = Self(HashMap::new());
        for (folder, _) in tree.iter().filter(|(_, entry)| entry.is_folder()) {
            if let Some(manager) = owner_of_cache(tree, folder) {
                let waste = Waste::new(WasteKind::PackageCache, format!("{manager}'s"));
                places.0.insert(folder.into(), waste);
            }
        }
        places.spare_what_is_in_use(tree, options);

        if !options.targets.is_empty() {
            for item in for_other_gpus(&tree.map(|file| facts(file).clone()), options) {
                let waste = Waste::new(WasteKind::OtherGpus, item.reason);
                places.0.insert(item.path, waste);
            }
        }
        places
    }

    /// uv and conda can install a package as symbolic links into their caches, and uv keeps whole
    /// environments there.
    fn spare_what_is_in_use<F>(&mut self, tree: &Tree<F>, options: &CheckOptions) {
        let mut used = Vec::from_iter(lookup::program_folders(&options.env));
        used.extend(options.entrypoint.as_deref());
        for (file, entry) in tree.iter() {
            let leads_in = matches!(entry.kind, Kind::Link(_)) && self.around(file).is_none();
            if leads_in || file.ends_with("/pyvenv.cfg") {
                used.push(file);
            }
        }
        for real in used.into_iter().filter_map(|it| tree.locate(it)) {
            for folder in path::ancestors(&real) {
                self.0.remove(folder);
            }
        }
    }

    fn around(&self, file: &str) -> Option<&Waste> {
        let mut places = [file].into_iter().chain(path::ancestors(file));
        places.find_map(|place| self.0.get(place))
    }

    pub fn waste_at(&self, file: &str) -> Option<Waste> {
        let name = path::file_name(file);
        let is_static_library = name.starts_with("lib")
            && name.ends_with(".a")
            && !LINKED_AT_RUN_TIME.iter().any(|part| name.contains(part));
        let static_library = is_static_library.then_some(Waste {
            kind: WasteKind::StaticLibrary,
            detail: None,
        });
        self.around(file).cloned().or(static_library)
    }
}

fn owner_of_cache<F>(tree: &Tree<F>, folder: &str) -> Option<&'static str> {
    if is_conda_cache(tree, folder) {
        return Some("conda");
    }
    let (_, manager) = CACHES.iter().find(|(end, _)| folder.ends_with(end))?;
    Some(manager)
}

/// Such as `libcublas`, for any version of that library, and for a wheel's renamed copy.
fn name_of_cuda_library<'a>(line: &'a Line) -> Option<&'a str> {
    let stem = lookup::stem(line.facts().soname()?);
    let is_hash = |word: &str| word.chars().all(|c| c.is_ascii_hexdigit());
    let name = match stem.rsplit_once('-') {
        Some((name, word)) if is_hash(word) => name,
        _ => stem,
    };
    let mut starts = PICKS_BY_DEVICE.iter().chain(&MORE_OF_CUDA);
    let is_stub = line.file.path.contains("/stubs/");
    (!is_stub && starts.any(|start| name.starts_with(start))).then_some(name)
}

/// Of the copies of each of CUDA's libraries, the one that stays is a wheel's, as Python loads those
/// first, or else the newest. Another stays too if one of `targets` would be worse off without it.
pub(super) fn mark_second_cuda(lines: &mut [Line], targets: &[Target]) {
    let mut copies: HashMap<_, Vec<usize>> = HashMap::new();
    for (position, line) in lines.iter().enumerate() {
        if line.waste.is_none()
            && let Some(name) = name_of_cuda_library(line)
        {
            let library = (
                name.to_owned(),
                line.facts().elf_machine().map(str::to_owned),
            );
            copies.entry(library).or_default().push(position);
        }
    }

    let mut other_versions = Vec::new();
    for mut positions in copies.into_values() {
        positions.sort_by_key(|position| {
            let file = lines[*position].file;
            let is_in_wheel = loader::python_packages(file.path).is_some();
            (is_in_wheel, major_version(&file.scanned.facts), file.path)
        });
        let kept = lines[positions.pop().expect("a library has a copy")].file;
        for position in positions {
            let copy = lines[position].file;
            let serves_better = |target: &Target| {
                coverage(&copy.scanned.facts, *target) > coverage(&kept.scanned.facts, *target)
            };
            // Copies in one folder stand for links, and are counted as identical files.
            let is_beside = path::parent(copy.path) == path::parent(kept.path);
            if !is_beside && !targets.iter().any(serves_better) {
                let detail = format!("also in {}", path::parent(kept.path));
                lines[position].waste = Some(Waste::new(WasteKind::SecondCuda, detail));
                if copy.scanned.facts.soname() != kept.scanned.facts.soname() {
                    other_versions.push(position);
                }
            }
        }
    }
    spare_needed_versions(lines, other_versions);
}

/// No other version can stand in for the one that a remaining file links to.
fn spare_needed_versions(lines: &mut [Line], mut positions: Vec<usize>) {
    while !positions.is_empty() {
        let remaining = lines.iter().filter(|line| line.waste.is_none());
        let needs = remaining.flat_map(|line| line.file.scanned.facts.needed());
        let needs: HashSet<&str> = needs.map(String::as_str).collect();
        let is_needed = |position: &mut usize| {
            let soname = lines[*position].facts().soname();
            soname.is_some_and(|soname| needs.contains(soname))
        };

        let spared: Vec<_> = positions.extract_if(.., is_needed).collect();
        if spared.is_empty() {
            return;
        }
        for position in spared {
            lines[position].waste = None;
        }
    }
}

fn major_version(facts: &Facts) -> Option<u32> {
    let (_, version) = facts.soname()?.split_once(".so.")?;
    version.split('.').next()?.parse().ok()
}

fn coverage(facts: &Facts, target: Target) -> Option<Coverage> {
    facts.gpu()?.share(target).coverage()
}

/// The first copy that a layer stores is the one that stays.
pub(super) fn mark_identical(lines: &mut [Line]) {
    let mut originals = HashMap::with_capacity(lines.len());
    for line in lines {
        if line.waste.is_some() || line.size() == 0 {
            continue;
        }
        match originals.entry(&line.file.scanned.content.digest) {
            Entry::Vacant(place) => {
                place.insert(line.file.path);
            }
            Entry::Occupied(original) => {
                let detail = format!("the same as {}", original.get());
                line.waste = Some(Waste::new(WasteKind::Identical, detail));
            }
        }
    }
}
