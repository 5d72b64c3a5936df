//! The whole files and folders that serve only other GPUs. Whatever is in doubt stays.

use std::collections::{BTreeMap, HashSet};

use dunnage_store::{Kind, Tree, path};

use super::{Code, Coverage, Folder, Folders, GpuCode, tensile};
use crate::document::some_of;
use crate::facts::Format;
use crate::loader::{self, Process, ROOT, System};
use crate::{CheckOptions, Facts, Target, lookup};

/// A folder that holds one GPU back end has one of these words in its name, as `cuda_v12` does.
const BACK_END_WORDS: [&str; 3] = ["cuda", "rocm", "hip"];

/// A file, a link, or a folder with all that is in it, which no wanted GPU can use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForOtherGpus {
    pub path: String,
    /// Such as `rocBLAS or hipBLASLt data for gfx942`.
    pub reason: String,
}

/// What can be left out of an image that is to run only on `options.targets`, sorted by path. No
/// item lies inside another. With no targets, there is nothing.
pub fn for_other_gpus(tree: &Tree<Facts>, options: &CheckOptions) -> Vec<ForOtherGpus> {
    if options.targets.is_empty() {
        return Vec::new();
    }
    let targets = options.targets_and_overrides();

    let mut going = Going(back_end_folders(tree, options, &targets));
    for (file, entry) in tree.iter().filter(|(_, entry)| !entry.is_folder()) {
        let code = entry.as_file().and_then(kernels);
        let reason =
            data_for_others(file, &targets).or_else(|| kernels_for_others(file, code?, &targets));
        going.0.extend(reason.map(|reason| (file, reason)));
    }

    // What is spared may need more in its turn.
    let system = System::new(tree, options);
    loop {
        let needed = going.needed_by_the_rest(&system);
        if needed.is_empty() {
            break;
        }
        going.0.retain(|item, _| !needed.contains(item));
    }

    let outermost = going.0.iter();
    let outermost = outermost.filter(|(item, _)| going.holding(item).count() == 1);
    let listed = outermost.map(|(item, reason)| ForOtherGpus {
        path: (*item).into(),
        reason: reason.clone(),
    });
    listed.collect()
}

impl Code {
    /// Unlike [`Code::coverage`] it counts code that needs XNACK, which a host may turn on.
    pub fn may_run_on(&self, target: Target) -> bool {
        self.coverage(target) > Some(Coverage::None) || self.targets().contains(&target)
    }
}

/// Data that a library finds by the name of the GPU that it runs on.
fn data_for_others(file: &str, targets: &[Target]) -> Option<String> {
    let (what, name) = match tensile::path_in_data(file) {
        Some(below) => ("rocBLAS or hipBLASLt data", below),
        None if file.ends_with(".kpack") => ("an archive of kernels", path::file_name(file)),
        None => return None,
    };
    let served: Vec<Target> = Code::targets_named_in(name).collect();
    let is_for_others = !served.is_empty() && !served.iter().any(|it| targets.contains(it));
    is_for_others.then(|| format!("{what} for {}", served[0]))
}

fn kernels(facts: &Facts) -> Option<&GpuCode> {
    match facts.format()? {
        Format::Kernels(code) if code.trouble.is_none() => Some(code),
        _ => None,
    }
}

/// A cubin, an AMD code object, PTX or a fatbin in a file of its own.
fn kernels_for_others(file: &str, gpu: &GpuCode, targets: &[Target]) -> Option<String> {
    let is_of_use = |target: &Target| {
        let may_run = |code: &Code| code.may_run_on(*target);
        // One GPU's kernels are sometimes copied under another's name.
        gpu.codes().any(may_run) || Code::targets_named_in(file).any(|named| named == *target)
    };
    let mut names: Vec<_> = gpu.codes().map(Code::name).collect();
    names.sort_unstable();
    names.dedup();
    let is_for_others = !names.is_empty() && !targets.iter().any(is_of_use);
    is_for_others.then(|| format!("kernels for {}", some_of(names)))
}

/// Folders such as `rocm` or `cuda_v12`, of which a program loads the one that suits its GPU.
fn back_end_folders<'a>(
    tree: &'a Tree<Facts>,
    options: &CheckOptions,
    targets: &[Target],
) -> BTreeMap<&'a str, String> {
    let folders = Folders::of(tree, options);
    let mut found = BTreeMap::new();
    for (back_end, entry) in tree.iter() {
        if !entry.is_folder() || !is_back_end(tree, back_end) {
            continue;
        }
        let is_inside = |it: &Folder| path::strip(it.path, back_end).is_some();
        let (inside, outside): (Vec<_>, Vec<_>) = folders.iter().partition(is_inside);
        let is_useless_to =
            |target: &Target| inside.iter().all(|it| is_useless(*it, *target, &outside));

        let units = inside.iter().flat_map(|folder| folder.units);
        let mut served: Vec<_> = units.flat_map(|unit| unit.targets()).collect();
        served.sort();
        served.dedup();
        if !served.is_empty() && targets.iter().all(is_useless_to) {
            served.retain(|it| !targets.contains(it));
            found.insert(back_end, format!("libraries for {}", some_of(served)));
        }
    }
    found
}

/// Python loads libraries with no sign of it in them, so no folder of its packages is one.
fn is_back_end(tree: &Tree<Facts>, folder: &str) -> bool {
    let mut words = path::file_name(folder).split(|c: char| !c.is_ascii_alphabetic());
    if !words.any(|word| BACK_END_WORDS.contains(&word)) {
        return false;
    }
    let is_python_package = |above| tree.get(&path::join(above, "__init__.py")).is_some();
    if loader::python_packages(folder).is_some() || path::ancestors(folder).any(is_python_package) {
        return false;
    }
    tree.inside(folder).all(|(file, entry)| {
        let facts = entry.as_file();
        facts.is_none_or(|facts| belongs_in_back_end(&file[folder.len()..], facts))
    })
}

/// A program, a model or a file of settings may be of use on any GPU. So may code that could not be
/// read. `file` is the part of its path below the folder.
fn belongs_in_back_end(file: &str, facts: &Facts) -> bool {
    let name = path::file_name(file).to_ascii_lowercase();
    let is_licence = name.contains("license") || name.starts_with("copying");
    let is_for_compiling = file.contains("/include/") || name.ends_with(".a");
    let is_gpu_data = tensile::path_in_data(file).is_some() || name.ends_with(".kpack");
    let is_readable = facts.gpu().is_none_or(|code| code.trouble.is_none());
    match facts.format() {
        Some(Format::Elf(elf)) => !elf.is_program && is_readable,
        Some(Format::Kernels(_)) => is_readable,
        None => is_licence || is_for_compiling || is_gpu_data,
        Some(_) => false,
    }
}

/// Some of a vendor's libraries, such as cuFFT, serve a GPU without code for it. So a folder for
/// the target's own vendor goes only if one of `others` takes its place.
fn is_useless(folder: Folder, target: Target, others: &[Folder]) -> bool {
    let units = folder.units;
    if target.is_amd() && units.iter().any(|unit| unit.opaque_kpack().is_some()) {
        return false;
    }
    let mut compiled_for = units.iter().flat_map(|unit| unit.targets());
    let is_for_vendor =
        compiled_for.any(|it| it.same_vendor(target)) || folder.coverage(target).is_some();
    if !is_for_vendor {
        return true;
    }
    let takes_its_place = |other: &Folder| other.serves(target) && folder.is_alternative_to(*other);
    !folder.serves(target) && others.iter().any(takes_its_place)
}

/// The paths that are to go, each with its reason.
struct Going<'a>(BTreeMap<&'a str, String>);

impl<'a> Going<'a> {
    /// The items that are `file` or hold it.
    fn holding(&self, file: &str) -> impl Iterator<Item = &'a str> {
        let places = [file].into_iter().chain(path::ancestors(file));
        places.filter_map(|place| Some(*self.0.get_key_value(place)?.0))
    }

    fn takes(&self, file: &str) -> bool {
        self.holding(file).next().is_some()
    }

    /// The items that something which stays links to or loads.
    fn needed_by_the_rest(&self, system: &'a System<'a>) -> HashSet<&'a str> {
        if self.0.is_empty() {
            return HashSet::new();
        }
        let mut used = self.loaded_by_the_rest(system);
        for (link, entry) in system.tree.iter() {
            if let Kind::Link(target) = &entry.kind
                && !self.takes(link)
            {
                used.extend(system.tree.locate(link));
                // The target may itself be a link that is to go.
                let target = lookup::absolute(target, path::parent(link));
                let folder = system.tree.locate(path::parent(&target));
                used.extend(folder.map(|it| path::join(&it, path::file_name(&target))));
            }
        }
        used.iter().flat_map(|file| self.holding(file)).collect()
    }

    fn loaded_by_the_rest(&self, system: &'a System<'a>) -> HashSet<String> {
        let mut loaded = HashSet::new();
        for binary in system.binaries().filter(|it| !self.takes(it.path)) {
            let mut process = Process::start(system, binary);
            for declared in system.dlopens_by(binary.path) {
                process.dlopen(ROOT, &declared.library);
            }
            for object in &process.objects {
                loaded.extend([object.path.to_owned(), system.absolute(&object.opened_as)]);
            }
            // A launcher may put the folder of a library that was not found on the search path.
            for failure in &process.failures {
                let copies = system.libraries_named(failure.name, &binary.elf.machine);
                loaded.extend(copies.map(str::to_owned));
            }
        }
        loaded
    }
}
