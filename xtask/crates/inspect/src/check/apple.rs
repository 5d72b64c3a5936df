//! Mach-O files: closure, processor, signature, and the oldest macOS that they run on.

use std::collections::HashSet;

use super::report::Floor;
use super::{Checker, DLOPEN, Finding, LIBRARIES, MACOS};
use crate::facts::{Format, MachO};
use crate::loader::Dyld;

pub(super) fn check(checker: &mut Checker) {
    let tree = checker.system.tree;
    let mut files: Vec<_> = tree
        .files()
        .filter_map(|(path, facts)| Some((path, facts.macho()?)))
        .collect();
    // Packages for Linux often carry a library for each system.
    let is_for_linux = checker
        .system
        .elves()
        .any(|(_, elf)| elf.is_program || !elf.default_folders.is_empty());
    if is_for_linux {
        for (path, _) in files
            .into_iter()
            .filter(|(path, _)| checker.is_vital(path))
            .collect::<Vec<_>>()
        {
            checker.add(Finding::failure(
                LIBRARIES,
                path,
                "is for macOS, and the image is for Linux",
            ));
        }
        return;
    }
    if !files.is_empty() {
        checker.ran.extend([LIBRARIES, MACOS]);
    }
    files.retain(|(path, macho)| is_runnable(checker, path, macho));
    files.sort_by_key(|(path, macho)| (!macho.is_program, checker.entrypoint != Some(path)));
    closures(checker, &files);
    minimum_os(checker, &files);
}

fn is_runnable(checker: &mut Checker, path: &str, macho: &MachO) -> bool {
    if !macho
        .machines
        .iter()
        .any(|machine| machine == checker.machine)
    {
        let message = format!(
            "is for {}, and the image is for {}",
            macho.machines.join(" and "),
            checker.machine
        );
        checker.add(Finding::failure(MACOS, path, message));
        return false;
    }
    if checker.machine == "arm64" && !macho.is_signed {
        let finding = Finding::failure(
            MACOS,
            path,
            "is not signed, and Apple Silicon runs only signed code",
        );
        checker.add(finding.hint("an ad hoc signature will do: codesign --sign -"));
    }
    true
}

fn closures<'a>(checker: &mut Checker<'a>, files: &[(&'a str, &'a MachO)]) {
    let (system, mut reached) = (checker.system, HashSet::new());
    for (path, macho) in files {
        let opens = || {
            system
                .options
                .dlopen
                .iter()
                .filter(|d| system.open(&d.by).is_some_and(|by| by.path == *path))
        };
        if reached.contains(path) && opens().next().is_none() {
            continue;
        }
        let mut dyld = Dyld::start(system, path, macho);
        // It is only here for what it opens. Its own needs were met where a program loaded it.
        if reached.contains(path) {
            dyld.missing.clear();
        }
        for declared in opens() {
            dyld.dlopen(&declared.library);
            if !declared.symbols.is_empty() {
                let message = format!(
                    "looks up symbols in {}, and those of Mach-O files are not read",
                    declared.library
                );
                checker.add(Finding::not_checked(DLOPEN, path, message));
            }
        }
        reached.extend(dyld.images.iter().map(|image| image.path));
        for (by, name, searched) in &dyld.missing {
            let is_opened = opens().any(|declared| declared.library == *name);
            let (check, verb) = if is_opened {
                (DLOPEN, "opens")
            } else {
                (LIBRARIES, "needs")
            };
            let finding = Finding::failure(
                check,
                dyld.images[*by].path,
                format!("{verb} {name}, which is not found"),
            );
            checker.add(Finding {
                chain: dyld.chain(*by),
                searched: searched.clone(),
                ..finding
            });
        }
    }
}

/// The programs state the deployment target. What needs a newer system fails there, after the program has started.
fn minimum_os(checker: &mut Checker, files: &[(&str, &MachO)]) {
    let metallibs =
        checker
            .system
            .tree
            .files()
            .filter_map(|(path, facts)| match facts.format()? {
                Format::Metallib(macos) => Some((path, (*macos)?, true)),
                _ => None,
            });
    let binaries = files
        .iter()
        .filter_map(|(path, macho)| Some((*path, macho.minimum_os?, false)));
    let needs: Vec<_> = binaries.chain(metallibs).collect();
    let floor = needs.iter().rev().max_by_key(|(_, version, _)| *version);
    checker.report.macos_floor = floor.map(|(path, version, _)| Floor {
        version: version.to_string(),
        set_by: (*path).into(),
    });

    let Some((program, target)) = files
        .first()
        .and_then(|(path, macho)| Some((path, macho.minimum_os?)))
    else {
        return;
    };
    for (path, version, is_metallib) in needs
        .into_iter()
        .filter(|(_, version, _)| *version > target)
    {
        let message = format!("needs macOS {version}, but {program} is built for {target}");
        // dyld loads a newer library, which then may or may not work. Metal refuses.
        checker.add(Finding::failure(MACOS, path, message).fails_if(is_metallib));
    }
}
