//! Finds what would be loaded in place of the host's NVIDIA driver, or would keep it out.

use std::collections::BTreeSet;

use dunnage_store::path;

use super::{Checker, DRIVER, DriverCopy, Finding};
use crate::loader::{self, Binary, DRIVER_LIBRARIES, Loaded, Process, ROOT, System};
use crate::lookup;

/// The stubs that NVIDIA ships to link against are under 100 kB, and the drivers are megabytes.
const LARGEST_STUB: u64 = 512 << 10;

/// What the driver opens to compile PTX. They work only with the driver of their own version.
const COMPILER_LIBRARIES: [&str; 2] = ["libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4"];

const LOADER_CONFIGURATION: &str = "/etc/ld.so.conf";

/// Most programs open the driver at run time, so a file does harm even where nothing names it. The
/// first of `binaries` stands for all that have no search path of their own.
pub(super) fn check_search_paths<'a>(checker: &mut Checker<'a>, binaries: &[Binary<'a>]) {
    let Some((first, others)) = binaries.split_first() else {
        return;
    };
    check_search_path(checker, *first);
    for binary in others {
        let has_search_path = binary.elf.rpath.is_some() || binary.elf.runpath.is_some();
        if has_search_path && opens_driver(*binary) && checker.is_payload(binary.path) {
            check_search_path(checker, *binary);
        }
    }
    check_configured_folders(checker);
}

fn opens_driver(binary: Binary) -> bool {
    binary.elf.gpu.is_some() || path::file_name(binary.path).starts_with("libcudart")
}

fn check_search_path<'a>(checker: &mut Checker<'a>, opener: Binary<'a>) {
    let mut process = Process::start(checker.system, opener);
    for (driver, _) in DRIVER_LIBRARIES {
        if let Loaded::Object(index) = process.dlopen(ROOT, driver) {
            check_object(checker, &process, index);
        }
    }
    for (path, why) in &process.passed_over {
        if is_named_like_driver(path) {
            let message = format!("is found in place of the host's driver, and {why}");
            let hint = "remove it; a commit of a container that had a GPU leaves such files";
            checker.add(Finding::warning(DRIVER, "false-driver", path, message).hint(hint));
        }
    }

    // Beside a copy of the driver they are its own, and that copy has been reported.
    if checker.report.floors.driver_copies.is_empty() {
        for library in COMPILER_LIBRARIES {
            if let Loaded::Object(index) = process.dlopen(ROOT, library) {
                let message = "is part of one version of NVIDIA's driver, and may hide the host's";
                checker.add(Finding::warning(
                    DRIVER,
                    "driver-compiler",
                    process.objects[index].path,
                    message,
                ));
            }
        }
    }
}

fn is_named_like_driver(path: &str) -> bool {
    let mut names = DRIVER_LIBRARIES.iter();
    names.any(|(name, _)| lookup::stem(name) == lookup::stem(path))
}

/// Reports a library of a process if it is a stub or a copy of the driver.
pub(super) fn check_object(checker: &mut Checker, process: &Process, index: usize) {
    // A file that is only being tried on its own has been found by no search.
    if index == ROOT {
        return;
    }
    let object = &process.objects[index];
    let opened_as = &object.opened_as;
    let has_drivers_name = loader::is_driver(path::file_name(opened_as))
        || object.elf.soname.as_deref().is_some_and(loader::is_driver);
    // The rest of a copy of the driver may well find that copy.
    let is_own_part = path::parent(process.root().path) == path::parent(object.path)
        && is_part_of_driver(process.root().path);
    if !has_drivers_name || is_own_part {
        return;
    }

    let finding = if object.elf.size <= LARGEST_STUB {
        let message = "is a stub of NVIDIA's driver, and hides the host's";
        let hint = format!("remove {opened_as}, or take its folder off the search path");
        Finding::failure(DRIVER, "driver-stub", object.path, message).hint(hint)
    } else {
        note_copy(checker, object.path)
    };
    checker.add(finding.loaded_by(process.chain(index)));
}

fn is_part_of_driver(path: &str) -> bool {
    let name = path::file_name(path);
    name.starts_with("libnvidia-") || name.starts_with("libcudadebugger.")
}

/// It is a warning, as NVIDIA's `cuda-compat` is meant to stand in for an older driver.
fn note_copy(checker: &mut Checker, path: &str) -> Finding {
    let version = path::file_name(path).split_once(".so.").map(|(_, it)| it);
    let copy = DriverCopy {
        path: path.into(),
        version: version.filter(|it| it.contains('.')).map(String::from),
    };
    let copies = &mut checker.report.floors.driver_copies;
    if !copies.contains(&copy) {
        copies.push(copy);
    }
    let message = "is a copy of NVIDIA's driver, and hides the host's";
    let hint = "it fails on a host with a newer driver, and on most GPUs with an older one: \
                take its folder off the search path and out of ld.so.conf";
    Finding::warning(DRIVER, "driver-copy", path, message).hint(hint)
}

/// NVIDIA's container toolkit runs `ldconfig` as a container starts. So for the driver, a folder of
/// `ld.so.conf` counts even if the image's cache lacks it, and so does a file with only its SONAME.
fn check_configured_folders(checker: &mut Checker) {
    let system = checker.system;
    let drivers: Vec<_> = system
        .binaries()
        .filter(|binary| binary.elf.soname.as_deref().is_some_and(loader::is_driver))
        .collect();
    if drivers.is_empty() {
        return;
    }

    for folder in configured_folders(system) {
        for file in lookup::paths_inside(system.tree, &folder) {
            let is_listed = path::parent(file) == folder;
            let Some(driver) = drivers
                .iter()
                .find(|it| is_listed && system.leads_to(file, it.path))
            else {
                continue;
            };
            let mut known = checker.findings.values();
            if known.any(|it| it.check == DRIVER && it.path == driver.path) {
                continue;
            }
            let finding = if driver.elf.size <= LARGEST_STUB {
                let message = "is a stub of NVIDIA's driver in a folder of ld.so.conf, \
                               and may hide the host's once ldconfig runs";
                Finding::warning(DRIVER, "configured-stub", driver.path, message)
            } else {
                note_copy(checker, driver.path)
            };
            checker.add(finding);
        }
    }
}

/// The real paths of the folders in `ld.so.conf` and in the files that it includes.
fn configured_folders(system: &System) -> BTreeSet<String> {
    let mut folders = BTreeSet::new();
    let mut files = vec![LOADER_CONFIGURATION];
    let mut next = 0;
    while let Some(&file) = files.get(next) {
        for line in loader::uncommented_lines(system.settings_at(file)) {
            let Some(patterns) = line.strip_prefix("include ") else {
                folders.extend(system.tree.locate(line));
                continue;
            };
            for pattern in patterns.split_whitespace() {
                let pattern = lookup::absolute(pattern, path::parent(file));
                for included in lookup::paths_inside(system.tree, path::parent(&pattern)) {
                    let is_match = matches(path::file_name(included), path::file_name(&pattern));
                    if is_match && !files.contains(&included) {
                        files.push(included);
                    }
                }
            }
        }
        next += 1;
    }
    folders
}

fn matches(name: &str, pattern: &str) -> bool {
    match pattern.split_once('*') {
        Some((before, after)) => name.starts_with(before) && name.ends_with(after),
        None => name == pattern,
    }
}

/// Reports the variables that keep the driver or the GPUs from an image with NVIDIA code. They are
/// warnings, as whoever starts a container can set them again.
pub(super) fn check_settings(checker: &mut Checker) {
    let mut targets = checker.report.gpu.values().flat_map(|row| row.keys());
    if !targets.any(|target| target.is_nvidia()) {
        return;
    }
    let options = checker.system.options;
    let mut warn = |name: &str, value: &str, effect: &str| {
        let message = format!("sets {name} to `{value}`, {effect}");
        checker.add(
            Finding::warning(DRIVER, "variable", "", message).about(format_args!("{name}={value}")),
        );
    };

    let name = "NVIDIA_DRIVER_CAPABILITIES";
    if let Some(value) = options.variable(name)
        && !value.is_empty()
        && !value
            .split(',')
            .any(|it| matches!(it.trim(), "compute" | "all"))
    {
        warn(name, value, "so the host's libcuda.so.1 is not mounted");
    }
    let name = "NVIDIA_VISIBLE_DEVICES";
    if let Some(value @ ("" | "none" | "void")) = options.variable(name) {
        warn(name, value, "so it gets no GPU under --runtime=nvidia");
    }
    let name = "CUDA_VISIBLE_DEVICES";
    if let Some(value @ ("" | "-1")) = options.variable(name) {
        warn(name, value, "so CUDA sees no GPU");
    }
}
