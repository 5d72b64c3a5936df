//! Mach-O files: their libraries, processor and signature, and the oldest macOS that they run on.

use std::collections::HashSet;

use super::report::Floor;
use super::{Checker, DLOPEN, Finding, LIBRARIES, MACOS};
use crate::Dlopen;
use crate::facts::{Format, MachO, Version};
use crate::loader::Dyld;

pub(super) fn check(checker: &mut Checker) {
    let system = checker.system;
    let mut files: Vec<_> = system
        .tree
        .files()
        .filter_map(|(path, facts)| Some((path, facts.macho()?)))
        .collect();

    // Packages for Linux often carry a library for each system.
    let is_for_linux = system
        .binaries()
        .any(|binary| binary.elf.is_program || binary.elf.is_glibc_loader());
    if is_for_linux {
        for (path, _) in files {
            if checker.must_load(path) {
                let message = "is for macOS, and the image is for Linux";
                checker.add(Finding::failure(LIBRARIES, "other-system", path, message));
            }
        }
        return;
    }

    for (path, macho) in &files {
        checker.ran.extend([LIBRARIES, MACOS]);
        check_processor_and_signature(checker, path, macho);
    }
    files.retain(|(_, macho)| macho.runs_on(checker.machine));
    // Programs go first, and the entrypoint first among them.
    files.sort_by_key(|(path, macho)| (!macho.is_program, !checker.started.contains(path)));
    check_libraries(checker, &files);
    check_minimum_os(checker, &files);
}

fn check_processor_and_signature(checker: &mut Checker, path: &str, macho: &MachO) {
    let machine = checker.machine;
    if !macho.runs_on(machine) {
        let machines = macho.machines.join(" and ");
        let message = format!("is for {machines}, and the image is for {machine}");
        checker.add(
            Finding::failure(MACOS, "other-processor", path, message).about_all(&macho.machines),
        );
    } else if machine == "arm64" && !macho.is_signed {
        let message = "is not signed, and Apple Silicon runs only signed code";
        let hint = "an ad hoc signature will do: codesign --sign -";
        checker.add(Finding::failure(MACOS, "unsigned", path, message).hint(hint));
    }
}

/// Loads each file that an earlier one has not loaded, and opens what each is declared to open.
fn check_libraries<'a>(checker: &mut Checker<'a>, files: &[(&'a str, &'a MachO)]) {
    let system = checker.system;
    let mut loaded = HashSet::new();
    for &(path, macho) in files {
        let dlopens = system.dlopens_by(path);
        let was_loaded = loaded.contains(path);
        if was_loaded && dlopens.is_empty() {
            continue;
        }

        let mut dyld = Dyld::start(system, path, macho);
        // Its own needs were judged in the program that loaded it.
        if was_loaded {
            dyld.missing.clear();
        }
        for declared in &dlopens {
            let library = &declared.library;
            dyld.dlopen(library);
            if !declared.symbols.is_empty() {
                let message = format!(
                    "looks up symbols in {library}, and those of Mach-O files are not read"
                );
                checker.add(
                    Finding::not_checked(DLOPEN, "unread-symbols", path, message).about(library),
                );
            }
        }

        loaded.extend(dyld.images.iter().map(|image| image.path));
        report_missing(checker, &dyld, &dlopens);
    }
}

fn report_missing(checker: &mut Checker, dyld: &Dyld, dlopens: &[&Dlopen]) {
    for missing in &dyld.missing {
        let name = missing.name;
        let needer = dyld.images[missing.needed_by].path;
        let finding = if dlopens.iter().any(|declared| declared.library == name) {
            Finding::failure(
                DLOPEN,
                "unopened-library",
                needer,
                format!("opens {name}, which is not found"),
            )
            .about(name)
        } else {
            let message = format!("needs {name}, which is not found");
            Finding::failure(LIBRARIES, "missing-library", needer, message).about(name)
        };
        checker.add(Finding {
            chain: dyld.chain(missing.needed_by),
            searched: missing.searched.clone(),
            ..finding
        });
    }
}

/// The first program states the deployment target. A file that needs a newer macOS goes wrong on
/// that target only after the program has started.
fn check_minimum_os(checker: &mut Checker, files: &[(&str, &MachO)]) {
    let binaries: Vec<(&str, Version)> = files
        .iter()
        .filter_map(|(path, macho)| Some((*path, macho.minimum_os?)))
        .collect();
    let mut metallibs = Vec::new();
    for (path, facts) in checker.system.tree.files() {
        if let Some(Format::Metallib(Some(version))) = facts.format() {
            metallibs.push((path, *version));
        }
    }
    checker.report.macos_floor = Floor::highest(binaries.iter().chain(&metallibs).copied());

    let Some((program, macho)) = files.first() else {
        return;
    };
    let Some(target) = macho.minimum_os else {
        return;
    };
    // dyld loads a newer library, which then may or may not work. Metal refuses a newer metallib.
    for (needs, fails) in [(binaries, false), (metallibs, true)] {
        for (path, version) in needs {
            if version > target {
                let message = format!("needs macOS {version}, but {program} is built for {target}");
                checker.add(
                    Finding::failure(MACOS, "newer-macos", path, message)
                        .about(version)
                        .fails_if(fails),
                );
            }
        }
    }
}
