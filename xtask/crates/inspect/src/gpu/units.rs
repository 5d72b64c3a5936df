//! The GPU code of a tree, gathered into the units that must each serve a target.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use dunnage_store::{Tree, path};

use super::tensile::{self, TensileData};
use super::{Code, Coverage, GpuCode, Share};
use crate::facts::Format;
use crate::{CheckOptions, Facts, Target, lookup};

/// How the names of NVIDIA's libraries begin that keep some kernels for some GPUs alone, and ask
/// which GPU they are on before they load them.
pub(crate) const PICKS_BY_DEVICE: [&str; 11] = [
    "libcublas",
    "libcudnn",
    "libcufft",
    "libcufile",
    "libcurand",
    "libcusolver",
    "libcusparse",
    "libcutensor",
    "libnccl",
    "libnpp",
    "libnvinfer",
];

/// The units of each folder that has GPU code.
pub(crate) struct Folders<'a>(BTreeMap<&'a str, Vec<Unit<'a>>>);

/// One folder and its units.
#[derive(Clone, Copy)]
pub(crate) struct Folder<'a> {
    pub path: &'a str,
    pub units: &'a [Unit<'a>],
}

/// GPU code that is used as a whole, such as that of one library.
pub(crate) struct Unit<'a> {
    /// The file that findings name. Of loose files it is the first.
    pub path: &'a str,
    packaging: Packaging<'a>,
    pub unloadable: Option<Unloadable>,
}

/// Why a library cannot be loaded, so that its code serves no GPU.
#[derive(Clone)]
pub(crate) struct Unloadable {
    pub why: String,
    /// The other libraries of its folder are of use without it.
    pub is_optional: bool,
    /// It would load on a host with a newer driver.
    pub is_for_this_host: bool,
}

/// The form in which a unit's code is shipped.
enum Packaging<'a> {
    /// Fatbins in a library or a file of their own.
    Embedded(&'a GpuCode),
    /// Files that are each for one GPU, among which a program picks.
    Loose(Vec<&'a GpuCode>),
    Tensile(TensileData<'a>),
    /// The names of the kpack archives that a library refers to and that are there.
    Kpacks(Vec<&'a str>),
    Metal(Coverage),
}

impl<'a> Folders<'a> {
    pub fn of(tree: &'a Tree<Facts>, options: &CheckOptions) -> Self {
        let mut folders = Self(BTreeMap::new());
        // For each folder: its first loose file, and the code of them all.
        let mut loose: BTreeMap<&str, (&str, Vec<&GpuCode>)> = BTreeMap::new();

        for (path, facts) in tree.files() {
            match facts.format() {
                // These belong to the unit of the library that reads them.
                Some(Format::Kernels(_)) if tensile::path_in_data(path).is_some() => {}
                Some(Format::Kernels(code)) if is_for_one_gpu(path, code) => {
                    let folder = path::parent(path);
                    let (_, files) = loose.entry(folder).or_insert((path, Vec::new()));
                    files.push(code);
                }
                _ => {
                    if let Some(packaging) = Packaging::of_file(tree, path, facts) {
                        folders.add(path, packaging);
                    }
                }
            }
            if let Some(data) = tensile::data_of(tree, path, facts, options) {
                folders.add(path, Packaging::Tensile(data));
            }
        }

        for (first, files) in loose.into_values() {
            folders.add(first, Packaging::Loose(files));
        }
        folders
    }

    fn add(&mut self, path: &'a str, packaging: Packaging<'a>) {
        let units = self.0.entry(path::parent(path)).or_default();
        units.push(Unit {
            path,
            packaging,
            unloadable: None,
        });
    }

    pub fn mark_unloadable(&mut self, by_path: &HashMap<&str, Unloadable>) {
        for unit in self.0.values_mut().flatten() {
            unit.unloadable = by_path.get(unit.path).cloned();
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Folder<'_>> {
        self.0.iter().map(|(path, units)| Folder { path, units })
    }

    pub fn units(&self) -> impl Iterator<Item = &Unit<'a>> {
        self.0.values().flatten()
    }

    /// Every GPU that something was compiled for.
    pub fn targets(&self) -> BTreeSet<Target> {
        self.units().flat_map(Unit::targets).collect()
    }

    /// Coverage by folder and target. A folder with nothing for a target's vendor has no cell for
    /// that target.
    pub fn table(
        &self,
        targets: &BTreeSet<Target>,
    ) -> BTreeMap<String, BTreeMap<Target, Coverage>> {
        let mut table: BTreeMap<String, BTreeMap<_, _>> = BTreeMap::new();
        for folder in self.iter() {
            for &target in targets {
                if let Some(coverage) = folder.coverage(target) {
                    let row = table.entry(folder.path.into()).or_default();
                    row.insert(target, coverage);
                }
            }
        }
        table
    }
}

impl Folder<'_> {
    /// A folder is as good as its weakest library. A program may do without its optional files, so
    /// the best of those counts only where there is no library.
    pub fn coverage(self, target: Target) -> Option<Coverage> {
        // The little PTX that is usual in one library should not stand for its whole folder.
        let counts = |unit: &&Unit| !unit.is_optional() && !unit.has_usual_ptx(target);
        let required = self.units.iter().filter(counts);
        let optional = self.units.iter().filter(|unit| !counts(unit));
        let weakest_required = required.filter_map(|unit| unit.coverage(target)).min();
        weakest_required.or_else(|| optional.filter_map(|unit| unit.coverage(target)).max())
    }

    /// Whether at least some of its kernels run on `target`.
    pub fn serves(self, target: Target) -> bool {
        !matches!(self.coverage(target), None | Some(Coverage::None))
    }
}

impl<'a> Packaging<'a> {
    /// For a file that is a unit by itself.
    fn of_file(tree: &'a Tree<Facts>, path: &str, facts: &'a Facts) -> Option<Self> {
        match facts.format() {
            Some(Format::Metallib(Some(_))) => Some(Self::Metal(Coverage::Native)),
            Some(Format::Metallib(None)) => Some(Self::Metal(Coverage::None)),
            None if path.ends_with(".metal") => Some(Self::Metal(Coverage::JitOnly)),
            _ => {
                let code = facts.gpu()?;
                if code.kpacks.is_empty() {
                    Some(Self::Embedded(code))
                } else {
                    Some(Self::Kpacks(find_kpacks(tree, path, code)))
                }
            }
        }
    }
}

fn is_for_one_gpu(path: &str, code: &GpuCode) -> bool {
    let path_names_a_gpu = path.contains("sm_") || Code::named_in(path).next().is_some();
    let targets: BTreeSet<_> = code.codes().flat_map(Code::targets).collect();
    path_names_a_gpu || targets.len() == 1 || code.codes().count() == 1
}

/// The names of the archives in the tree that match a library's kpack reference.
fn find_kpacks<'a>(tree: &'a Tree<Facts>, library: &str, code: &GpuCode) -> Vec<&'a str> {
    let mut found = Vec::new();
    for pattern in &code.kpacks {
        let pattern = lookup::absolute(pattern, path::parent(library));
        for file in lookup::paths_inside(tree, path::parent(&pattern)) {
            let name = path::file_name(file);
            if matches_kpack_pattern(name, path::file_name(&pattern)) {
                found.push(name);
            }
        }
    }
    found
}

fn matches_kpack_pattern(name: &str, pattern: &str) -> bool {
    match pattern.split_once("@GFXARCH@") {
        Some((before, after)) => name.starts_with(before) && name.ends_with(after),
        None => name == pattern,
    }
}

impl Unit<'_> {
    /// Whether it is among files from which a program picks what suits its GPU.
    pub fn is_optional(&self) -> bool {
        matches!(self.packaging, Packaging::Loose(_) | Packaging::Metal(_))
            || self.unloadable.as_ref().is_some_and(|it| it.is_optional)
    }

    pub fn loads_on_no_host(&self) -> bool {
        let unloadable = self.unloadable.as_ref();
        unloadable.is_some_and(|it| !it.is_for_this_host)
    }

    /// That of each of its files whose headers were read.
    pub fn gpu_code(&self) -> &[&GpuCode] {
        match &self.packaging {
            Packaging::Embedded(code) => std::slice::from_ref(code),
            Packaging::Loose(files) => files,
            _ => &[],
        }
    }

    fn codes(&self) -> Vec<&Code> {
        self.gpu_code().iter().flat_map(|it| it.codes()).collect()
    }

    pub fn targets(&self) -> BTreeSet<Target> {
        match &self.packaging {
            Packaging::Embedded(_) | Packaging::Loose(_) => {
                self.codes().into_iter().flat_map(Code::targets).collect()
            }
            Packaging::Tensile(data) => data.targets(),
            Packaging::Kpacks(names) => names
                .iter()
                .flat_map(|name| Code::targets_named_in(name))
                .collect(),
            Packaging::Metal(_) => [Target::Metal].into(),
        }
    }

    /// `None` where the unit has no bearing on the target, or its coverage cannot be told.
    pub fn coverage(&self, target: Target) -> Option<Coverage> {
        let once_loaded = self.coverage_once_loaded(target)?;
        match self.unloadable {
            Some(_) => Some(Coverage::None),
            None => Some(once_loaded),
        }
    }

    fn coverage_once_loaded(&self, target: Target) -> Option<Coverage> {
        match &self.packaging {
            Packaging::Embedded(code) => {
                let share = code.share(target);
                if self.is_made_for(share) {
                    return Some(Coverage::Native);
                }
                share.coverage()
            }
            Packaging::Loose(files) => files
                .iter()
                .filter_map(|code| code.share(target).coverage())
                .max(),
            Packaging::Tensile(data) if data.matters_to(target) => match data.lacks(target) {
                None => Some(Coverage::Native),
                Some(_) => Some(Coverage::None),
            },
            Packaging::Kpacks(_) if target.is_amd() => {
                if self.targets().contains(&target) {
                    Some(Coverage::Native)
                } else if self.opaque_kpack().is_some() {
                    None
                } else {
                    Some(Coverage::None)
                }
            }
            Packaging::Metal(coverage) if target == Target::Metal => Some(*coverage),
            _ => None,
        }
    }

    fn picks_by_device(&self) -> bool {
        let name = path::file_name(self.path);
        PICKS_BY_DEVICE.iter().any(|start| name.starts_with(start))
    }

    /// Whether fatbins with nothing for a GPU are merely those for others. A library that is older
    /// than the GPU reaches it mostly through PTX.
    fn is_made_for(&self, share: Share) -> bool {
        share.none > 0 && share.native > share.jit && self.picks_by_device()
    }

    fn share(&self, target: Target) -> Option<Share> {
        match self.packaging {
            Packaging::Embedded(code) if self.unloadable.is_none() => Some(code.share(target)),
            _ => None,
        }
    }

    /// Whether it falls short of `target` only as NVIDIA ships it for GPUs that it supports.
    pub fn has_usual_gap(&self, target: Target) -> bool {
        self.share(target).is_some_and(|it| self.is_made_for(it)) || self.has_usual_ptx(target)
    }

    /// cuFile has a single fatbin, whose newest code is PTX.
    fn has_usual_ptx(&self, target: Target) -> bool {
        let is_one_ptx = |it: Share| (it.native, it.jit, it.none) == (0, 1, 0);
        self.picks_by_device() && self.share(target).is_some_and(is_one_ptx)
    }

    /// How many fatbins hold nothing for `target`, if some do and others do not.
    pub fn fatbins_without(&self, target: Target) -> Option<u64> {
        let share = self.share(target)?;
        (share.coverage() == Some(Coverage::Partial)).then_some(share.none)
    }

    /// An archive whose name does not say which GPUs it is for, such as one for a whole family.
    pub fn opaque_kpack(&self) -> Option<&str> {
        let Packaging::Kpacks(names) = &self.packaging else {
            return None;
        };
        names
            .iter()
            .copied()
            .find(|name| Code::named_in(name).next().is_none())
    }

    /// What to say of it where it does not serve `target` natively.
    pub fn shortfall(&self, target: Target) -> String {
        if let Some(Unloadable { why, .. }) = &self.unloadable {
            return format!("serves no GPU, as it cannot be loaded: {why}");
        }
        match (&self.packaging, self.coverage(target)) {
            (Packaging::Embedded(code), Some(Coverage::Partial | Coverage::Native)) => {
                let share = code.share(target);
                let lacking = share.none;
                let all = share.native + share.jit + share.none;
                let noun = if target.is_amd() {
                    "bundles"
                } else {
                    "fatbins"
                };
                format!("holds nothing for {target} in {lacking} of its {all} {noun}")
            }
            (Packaging::Metal(_), Some(Coverage::JitOnly)) => {
                "is shader source, which is compiled at start".into()
            }
            (Packaging::Metal(_), _) => "is not for macOS".into(),
            (_, Some(Coverage::JitOnly)) => {
                format!("serves {target} by JIT only: the driver compiles it at first use")
            }
            (Packaging::Loose(files), _) if files.len() > 1 => {
                let others = self.code_of_same_vendor(target);
                format!("and the files beside it hold no code for {target}, only {others}")
            }
            (Packaging::Embedded(_) | Packaging::Loose(_), _) => {
                let others = self.code_of_same_vendor(target);
                format!("holds no code for {target}, only {others}")
            }
            (Packaging::Tensile(data), _) => {
                let absent = data.lacks(target).unwrap_or_default();
                format!("has no {absent} for {target} in {}", data.folder)
            }
            (Packaging::Kpacks(_), _) => {
                format!("keeps its code in kpack archives, and none is there for {target}")
            }
        }
    }

    /// Such as `sm_75, compute_80`.
    fn code_of_same_vendor(&self, target: Target) -> String {
        let mut codes = self.codes();
        codes.retain(|code| code.coverage(target).is_some());
        codes.sort_by_cached_key(|code| (code.targets(), code.name()));
        codes.dedup();
        let names: Vec<_> = codes.iter().map(|code| code.name()).collect();
        names.join(", ")
    }
}
