//! What an image could do without.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use dunnage_store::{Kind, Tree, path};
use serde::{Deserialize, Serialize};

use super::ledger::Line;
use crate::gpu::PICKS_BY_DEVICE;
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

/// CuPy and Numba link with it at run time.
const DEVICE_RUNTIME: &str = "libcudadevrt.a";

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
        places.spare_what_is_linked_to(tree);

        if !options.targets.is_empty() {
            for item in for_other_gpus(&tree.map(|file| facts(file).clone()), options) {
                let waste = Waste::new(WasteKind::OtherGpus, item.reason);
                places.0.insert(item.path, waste);
            }
        }
        places
    }

    /// uv and conda can install a package as symbolic links into their caches.
    fn spare_what_is_linked_to<F>(&mut self, tree: &Tree<F>) {
        for (link, entry) in tree.iter() {
            if matches!(entry.kind, Kind::Link(_))
                && self.around(link).is_none()
                && let Some(target) = tree.locate(link)
            {
                for folder in path::ancestors(&target) {
                    self.0.remove(folder);
                }
            }
        }
    }

    fn around(&self, file: &str) -> Option<&Waste> {
        let mut places = [file].into_iter().chain(path::ancestors(file));
        places.find_map(|place| self.0.get(place))
    }

    pub fn waste_at(&self, file: &str) -> Option<Waste> {
        let is_static_library = file.ends_with(".a") && path::file_name(file) != DEVICE_RUNTIME;
        let static_library = is_static_library.then_some(Waste {
            kind: WasteKind::StaticLibrary,
            detail: None,
        });
        self.around(file).cloned().or(static_library)
    }
}

fn owner_of_cache<F>(tree: &Tree<F>, folder: &str) -> Option<&'static str> {
    if let Some(prefix) = folder.strip_suffix("/pkgs") {
        let is_conda =
            prefix.ends_with("/.conda") || tree.get(&format!("{prefix}/conda-meta")).is_some();
        return is_conda.then_some("conda");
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
            }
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
