//! The GPU code of a tree, gathered into the units that must each serve a target.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_store::{Tree, path};

use super::tensile::{self, Data};
use super::{Code, Coverage, GpuCode};
use crate::facts::Format;
use crate::{CheckOptions, Facts, Target};

/// The units of each folder.
pub(crate) struct Folders<'a>(pub BTreeMap<&'a str, Vec<Unit<'a>>>);

pub(crate) struct Unit<'a> {
    pub path: &'a str,
    source: Source<'a>,
}

enum Source<'a> {
    /// Containers in a library or a file of their own.
    Embedded(&'a GpuCode),
    /// Files that are each for one GPU, among which a program picks.
    Loose(Vec<&'a GpuCode>),
    Tensile(Data<'a>),
    /// The kpack archives that a library refers to and that are there.
    Kpacks(Vec<&'a str>),
    Metal(Coverage),
}

impl<'a> Folders<'a> {
    pub fn of(tree: &'a Tree<Facts>, options: &CheckOptions) -> Self {
        let mut folders: BTreeMap<&str, Vec<Unit>> = BTreeMap::new();
        let mut loose: BTreeMap<&str, (&str, Vec<&GpuCode>)> = BTreeMap::new();
        for (path, facts) in tree.files() {
            let mut add = |source| {
                folders
                    .entry(path::parent(path))
                    .or_default()
                    .push(Unit { path, source })
            };
            match (facts.format(), facts.gpu()) {
                (Some(Format::Metallib(macos)), _) => add(Source::Metal(
                    macos.map_or(Coverage::None, |_| Coverage::Native),
                )),
                (None, _) if path.ends_with(".metal") => add(Source::Metal(Coverage::JitOnly)),
                (Some(Format::Kernels(_)), _) if tensile::data_folder(path).is_some() => {}
                (Some(Format::Kernels(code)), _) if is_for_one_gpu(path, code) => {
                    loose
                        .entry(path::parent(path))
                        .or_insert((path, Vec::new()))
                        .1
                        .push(code);
                }
                (_, Some(code)) if !code.kpacks.is_empty() => {
                    add(Source::Kpacks(kpacks(tree, path, code)))
                }
                (_, Some(code)) => add(Source::Embedded(code)),
                _ => {}
            }
            if let Some(data) = tensile::data_of(tree, path, facts, |name| options.variable(name)) {
                add(Source::Tensile(data));
            }
        }
        for (folder, (path, files)) in loose {
            folders.entry(folder).or_default().push(Unit {
                path,
                source: Source::Loose(files),
            });
        }
        Self(folders)
    }

    /// Every GPU that something was compiled for.
    pub fn targets(&self) -> BTreeSet<Target> {
        self.0.values().flatten().flat_map(Unit::targets).collect()
    }

    /// A folder is as good as its weakest unit. Folders with nothing for a target's vendor have no cell for it.
    pub fn table(
        &self,
        targets: &BTreeSet<Target>,
    ) -> BTreeMap<String, BTreeMap<Target, Coverage>> {
        let row = |units: &[Unit]| -> BTreeMap<_, _> {
            targets
                .iter()
                .filter_map(|target| Some((*target, Unit::together(units, *target)?)))
                .collect()
        };
        let rows = self
            .0
            .iter()
            .map(|(folder, units)| (folder.to_string(), row(units)));
        rows.filter(|(_, row)| !row.is_empty()).collect()
    }
}

fn is_for_one_gpu(path: &str, code: &GpuCode) -> bool {
    let names_one = path.contains("sm_") || Code::named_in(path).next().is_some();
    names_one
        || code
            .codes()
            .flat_map(Code::targets)
            .collect::<BTreeSet<_>>()
            .len()
            == 1
        || code.codes().count() == 1
}

fn kpacks<'a>(tree: &'a Tree<Facts>, library: &str, code: &GpuCode) -> Vec<&'a str> {
    let mut found = Vec::new();
    for pattern in &code.kpacks {
        let pattern = if pattern.starts_with('/') {
            pattern.clone()
        } else {
            path::join(path::parent(library), pattern)
        };
        let name = path::file_name(&pattern);
        let matches = |file: &str| match name.split_once("@GFXARCH@") {
            Some((before, after)) => file.starts_with(before) && file.ends_with(after),
            None => file == name,
        };
        let inside = tree
            .resolve(path::parent(&pattern))
            .into_iter()
            .flat_map(|(folder, _)| tree.inside(folder));
        found.extend(
            inside
                .map(|(path, _)| path::file_name(path))
                .filter(|file| matches(file)),
        );
    }
    found
}

impl Unit<'_> {
    pub fn together(units: &[Self], target: Target) -> Option<Coverage> {
        let (loose, others): (Vec<_>, Vec<_>) =
            units.iter().partition(|unit| unit.is_one_of_a_choice());
        let best_loose = loose.iter().filter_map(|unit| unit.coverage(target)).max();
        // A program may do without its loose files, so they decide only where there is nothing else.
        others
            .iter()
            .filter_map(|unit| unit.coverage(target))
            .min()
            .or(best_loose)
    }

    pub fn is_one_of_a_choice(&self) -> bool {
        matches!(self.source, Source::Loose(_) | Source::Metal(_))
    }

    fn targets(&self) -> BTreeSet<Target> {
        match &self.source {
            Source::Embedded(code) => code.codes().flat_map(Code::targets).collect(),
            Source::Loose(files) => files
                .iter()
                .flat_map(|code| code.codes())
                .flat_map(Code::targets)
                .collect(),
            Source::Tensile(data) => data.targets(),
            Source::Kpacks(names) => names
                .iter()
                .flat_map(|name| Code::named_in(name))
                .flat_map(|c| c.targets())
                .collect(),
            Source::Metal(_) => [Target::Metal].into(),
        }
    }

    /// `None` where the unit has no bearing on the target, or that cannot be told.
    pub fn coverage(&self, target: Target) -> Option<Coverage> {
        let all_or_nothing = |serves| {
            if serves {
                Coverage::Native
            } else {
                Coverage::None
            }
        };
        match &self.source {
            Source::Embedded(code) => code.share(target).coverage(),
            Source::Loose(files) => files
                .iter()
                .filter_map(|code| code.share(target).coverage())
                .max(),
            Source::Tensile(data) => data
                .matters_to(target)
                .then(|| all_or_nothing(data.lacks(target).is_none())),
            Source::Kpacks(_) if !matches!(target, Target::Gfx(_)) => None,
            Source::Kpacks(_) if self.targets().contains(&target) => Some(Coverage::Native),
            Source::Kpacks(_) => self.unread_kpack().is_none().then_some(Coverage::None),
            Source::Metal(coverage) => (target == Target::Metal).then_some(*coverage),
        }
    }

    /// An archive whose name does not say which GPUs it is for, as that of a whole family does not.
    pub fn unread_kpack(&self) -> Option<&str> {
        let Source::Kpacks(names) = &self.source else {
            return None;
        };
        names
            .iter()
            .copied()
            .find(|name| Code::named_in(name).next().is_none())
    }

    /// What to say of it where it does not serve `target` natively.
    pub fn shortfall(&self, target: Target) -> String {
        let has = |codes: &mut dyn Iterator<Item = &Code>| {
            let mut codes: Vec<_> = codes
                .filter(|code| code.coverage(target).is_some())
                .collect();
            codes.sort_by_cached_key(|code| (code.targets(), code.name()));
            codes.dedup();
            codes
                .iter()
                .map(|code| code.name())
                .collect::<Vec<_>>()
                .join(", ")
        };
        match (&self.source, self.coverage(target)) {
            (Source::Embedded(code), Some(Coverage::Partial)) => {
                let share = code.share(target);
                let all = share.native + share.jit + share.none;
                format!(
                    "holds nothing for {target} in {} of its {all} containers",
                    share.none
                )
            }
            (Source::Metal(_), Some(Coverage::JitOnly)) => {
                "is shader source, which is compiled at start".into()
            }
            (Source::Metal(_), _) => "is not for macOS".into(),
            (_, Some(Coverage::JitOnly)) => {
                format!("serves {target} by JIT only: the driver compiles it at first use")
            }
            (Source::Embedded(code), _) => format!(
                "holds no code for {target}, only {}",
                has(&mut code.codes())
            ),
            (Source::Loose(files), _) => {
                let others = if files.len() > 1 {
                    "and the files beside it hold"
                } else {
                    "holds"
                };
                format!(
                    "{others} no code for {target}, only {}",
                    has(&mut files.iter().flat_map(|code| code.codes()))
                )
            }
            (Source::Tensile(data), _) => {
                format!(
                    "has no {} for {target} in {}",
                    data.lacks(target).unwrap_or_default(),
                    data.folder
                )
            }
            (Source::Kpacks(_), _) => {
                format!("keeps its code in kpack archives, and none is there for {target}")
            }
        }
    }
}
