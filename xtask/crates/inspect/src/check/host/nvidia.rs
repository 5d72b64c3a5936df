//! Whether the host's NVIDIA driver will do.

use std::collections::BTreeMap;

use dunnage_store::path;

use crate::check::{Checker, Finding, HOST, UNNAMED};
use crate::facts::Version;
use crate::gpu::cuda::{self, Driver};
use crate::gpu::{Folders, Unit, Unloadable};
use crate::host::known;
use crate::host::requirement::{self, Answer};
use crate::loader::{self, Binary};
use crate::{Coverage, Gpu, Host, Release, Target};

/// A release of CUDA that a driver must know, and the words for what needs it.
type Need = (Version, &'static str);

/// Code that the driver is too old for serves no GPU, so that another folder may serve instead.
pub(in crate::check) fn mark_too_new<'a>(
    checker: &mut Checker<'a>,
    folders: &Folders<'a>,
    driver: &Driver,
) {
    let system = checker.system;
    let runtimes = runtimes_by_folder(checker);

    for unit in folders.units() {
        let targets = system.options.targets.iter();
        let targets = targets.filter(|it| it.is_nvidia() && unit.coverage(**it).is_some());
        let mut need = None;
        for &target in targets {
            need = need.max(need_of_code(checker, unit, target, driver));
            need = need.max(need_of_runtime(checker, unit, &runtimes));
        }

        if let Some(need) = need.filter(|(cuda, _)| driver.is_too_old_for(*cuda)) {
            let unloadable = Unloadable {
                why: format!("it {}", shortfall(need, driver)),
                is_optional: false,
                is_for_this_host: true,
            };
            checker.unloadable.entry(unit.path).or_insert(unloadable);
        }
    }
}

/// `driver` is the one [in use](driver_in_use).
pub(super) fn check(checker: &mut Checker, host: &Host, driver: Option<&Driver>) {
    let has_nvidia_gpu = host.nvidia_gpus().next().is_some();
    if has_nvidia_gpu || (host.gpus.is_none() && host.nvidia_driver.is_some()) {
        check_requirements(checker, host);
        if let Some(driver) = driver {
            check_runtimes(checker, driver);
        }
        check_driver_copies(checker, host);
    } else if host.gpus.is_some() && host.nvidia_driver.is_none() {
        check_start_without_driver(checker);
    }
}

fn shortfall((cuda, what): Need, driver: &Driver) -> String {
    let needed = cuda::name_of_driver_for(cuda);
    let release = &driver.release;
    format!("needs {needed} or later for {what}, and the host has {release}")
}

/// The host's driver, or the image's newer one where that can stand in for it.
pub(super) fn driver_in_use(checker: &mut Checker, host: &Host) -> Option<Driver> {
    let own = host.nvidia_driver.as_ref()?;
    let is_forward_compatible = |gpu: &Gpu| {
        let brand = gpu.brand.as_deref().unwrap_or_default();
        known::FORWARD_COMPATIBLE_BRANDS.contains(&brand)
    };
    let mut gpus = host.nvidia_gpus().peekable();
    let can_stand_in = gpus.peek().is_some() && gpus.all(is_forward_compatible);

    let copies = checker.system.binaries().filter_map(compat_driver);
    let newest = copies.max_by(|(_, one), (_, other)| one.numbers().cmp(other.numbers()));
    match newest {
        Some((path, release)) if can_stand_in && release.numbers() > own.numbers() => {
            let message = format!("is counted on to stand in for the host's driver {own}");
            checker.add(Finding::warning(HOST, UNNAMED, path, message));
            Some(Driver { release })
        }
        _ => Some(Driver {
            release: own.clone(),
        }),
    }
}

/// NVIDIA's container toolkit puts this folder on the search path if it is newer than the host.
fn compat_driver(binary: Binary<'_>) -> Option<(&str, Release)> {
    let (cuda_folder, version) = binary.path.split_once("/compat/libcuda.so.")?;
    let release = version.parse().ok()?;
    cuda_folder
        .starts_with("/usr/local/cuda")
        .then_some((binary.path, release))
}

/// Of a unit's files that serve `target`, a program can pick the one that asks least.
fn need_of_code(
    checker: &mut Checker,
    unit: &Unit,
    target: Target,
    driver: &Driver,
) -> Option<Need> {
    let mut needs = Vec::new();
    for code in unit.gpu_code() {
        let share = code.share(target);
        if share.native + share.jit == 0 {
            continue;
        }
        let cubins = code.cuda_needed(Coverage::Native, &[target]);
        let cubins = cubins.map(|cuda| (cuda, "its cubins"));
        let ptx = code.cuda_needed(Coverage::JitOnly, &[target]);
        let ptx = ptx.map(|cuda| (cuda, "its PTX"));

        // A vendor's library picks its kernels by device, and may never ask for the PTX.
        let may_do_without_ptx =
            share.native > 0 && !checker.system.options.built.contains(unit.path);
        if !may_do_without_ptx {
            needs.push(cubins.max(ptx));
            continue;
        }
        needs.push(cubins);
        if let Some(need) = ptx.filter(|(cuda, _)| driver.is_too_old_for(*cuda)) {
            let message = format!("may fail in some kernels: it {}", shortfall(need, driver));
            checker.add(Finding::warning(HOST, UNNAMED, unit.path, message));
        }
    }
    needs.into_iter().min().flatten()
}

/// That of the runtime that it links to, or else of the one beside it.
fn need_of_runtime(
    checker: &Checker,
    unit: &Unit,
    runtimes: &BTreeMap<&str, Version>,
) -> Option<Need> {
    let binary = checker.system.open_binary(unit.path);
    let libraries = binary.iter().flat_map(|binary| &binary.elf.needed);
    let linked = libraries.filter_map(|it| cuda::needed_by_runtime(it)).max();
    let beside = runtimes.get(path::parent(unit.path)).copied();
    Some((linked.or(beside)?, "its CUDA runtime"))
}

/// What each CUDA runtime needs, and its path.
fn runtimes<'a>(checker: &Checker<'a>) -> impl Iterator<Item = (Version, &'a str)> + use<'a> {
    checker
        .system
        .binaries()
        .filter_map(|Binary { path, elf }| {
            let cuda = cuda::needed_by_runtime(elf.soname.as_deref()?)?;
            Some((cuda, path))
        })
}

/// What the oldest CUDA runtime in each folder needs.
fn runtimes_by_folder<'a>(checker: &Checker<'a>) -> BTreeMap<&'a str, Version> {
    let mut by_folder = BTreeMap::new();
    for (cuda, path) in runtimes(checker) {
        let oldest = by_folder.entry(path::parent(path)).or_insert(cuda);
        *oldest = cuda.min(*oldest);
    }
    by_folder
}

/// A program may use a runtime and have no GPU code of its own. Of the runtimes that the entrypoint
/// does not link to, it may choose the oldest.
fn check_runtimes(checker: &mut Checker, driver: &Driver) {
    let all: Vec<_> = runtimes(checker).collect();
    let oldest = all.iter().min();
    for runtime @ &(cuda, path) in &all {
        let is_used = Some(runtime) == oldest || checker.loaded_by_entrypoint.contains(path);
        if is_used && driver.is_too_old_for(cuda) {
            let message = shortfall((cuda, "any use of a GPU"), driver);
            checker.add(Finding::failure(HOST, UNNAMED, path, message));
        }
    }
}

/// The toolkit enforces every variable of this family, for each GPU, against the host's own driver.
fn check_requirements(checker: &mut Checker, host: &Host) {
    let options = checker.system.options;
    let disabled = options.variable("NVIDIA_DISABLE_REQUIRE");
    if matches!(disabled, Some("1" | "t" | "T" | "true" | "True" | "TRUE")) {
        return;
    }
    let driver = host.nvidia_driver.clone().map(|release| Driver { release });
    let mut gpus: Vec<_> = host.nvidia_gpus().map(Some).collect();
    if gpus.is_empty() {
        gpus.push(None);
    }

    let names = options.env.iter().filter_map(|it| it.split('=').next());
    for name in names.filter(|name| is_requirement(name)) {
        let value = options.variable(name).unwrap_or_default();
        let first = value.split_whitespace().next().unwrap_or_default();
        let answers = gpus
            .iter()
            .map(|gpu| requirement::is_met(value, driver.as_ref(), *gpu));
        let worst = answers.collect::<Result<Vec<_>, _>>();

        let finding = match worst.map(|answers| answers.into_iter().min()) {
            Err(term) => {
                let message = format!("has `{term}` in {name}, which NVIDIA's toolkit cannot read");
                Finding::failure(HOST, UNNAMED, "", message)
            }
            Ok(Some(Answer::No)) => {
                let message = format!("asks for {first} in {name}, which the host does not meet");
                let hint = "NVIDIA's container toolkit will refuse to start it";
                Finding::failure(HOST, UNNAMED, "", message).hint(hint)
            }
            Ok(Some(Answer::Unknown)) if driver.is_some() => {
                let message = format!("asks in {name} for something that the profile does not say");
                let hint = "give each GPU its `brand`, as `dunnage host` does";
                Finding::not_checked(HOST, UNNAMED, "", message).hint(hint)
            }
            Ok(_) => continue,
        };
        checker.add(finding);
    }
}

/// Those for Jetson are not written in the same language.
fn is_requirement(name: &str) -> bool {
    name.starts_with("NVIDIA_REQUIRE_") && !name.starts_with("NVIDIA_REQUIRE_JETPACK")
}

/// A copy on the search path is loaded whether or not it suits the host's kernel module.
fn check_driver_copies(checker: &mut Checker, host: &Host) {
    let Some(own) = &host.nvidia_driver else {
        return;
    };
    let is_consumer_gpu = |gpu: &Gpu| {
        let brand = gpu.brand.as_deref();
        brand.is_some_and(|it| !known::FORWARD_COMPATIBLE_BRANDS.contains(&it))
    };
    for copy in checker.report.floors.driver_copies.clone() {
        let Some(release) = copy.version.and_then(|it| it.parse::<Release>().ok()) else {
            continue;
        };
        let fault = if release.numbers() < own.numbers() {
            "it is older"
        } else if release.numbers() > own.numbers() && host.nvidia_gpus().any(is_consumer_gpu) {
            "this brand of GPU takes no other"
        } else {
            continue;
        };
        let message = format!("is loaded in place of the host's driver {own}, and {fault}");
        checker.add(Finding::failure(HOST, UNNAMED, &copy.path, message));
    }
}

fn check_start_without_driver(checker: &mut Checker) {
    if !checker.report.floors.driver_copies.is_empty() {
        return;
    }
    for Binary { path, elf } in checker.system.binaries() {
        if checker.loaded_by_entrypoint.contains(path)
            && let Some(library) = elf.needed.iter().find(|it| loader::is_driver(it))
        {
            let message = format!("needs {library} to load, and the host has no NVIDIA driver");
            checker.add(Finding::failure(HOST, UNNAMED, path, message));
        }
    }
}
