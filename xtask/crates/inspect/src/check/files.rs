//! What can be told from files one at a time: the entrypoint, damage, broken links and copies.

use std::collections::BTreeMap;

use dunnage_store::{Kind, path};

use super::{Checker, ENTRYPOINT, Finding, GPU, LIBRARIES, LINKS};
use crate::facts::{Format, Trouble};
use crate::lookup;

/// What a container runtime provides, and what slim images leave out on purpose.
const NOT_EXPECTED: [&str; 12] = [
    "/dev",
    "/proc",
    "/run",
    "/sys",
    "/tmp",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/machine-id",
    "/usr/share/doc",
    "/usr/share/info",
    "/usr/share/locale",
    "/usr/share/man",
];

/// Linux follows a script to a script this often.
const MAX_SCRIPTS: usize = 4;

pub(super) fn entrypoint(checker: &mut Checker) {
    let system = checker.system;
    let Some(name) = system.options.entrypoint.as_deref() else {
        return;
    };
    checker.ran.insert(ENTRYPOINT);
    let env = &system.options.env;
    let working_dir = system.options.working_dir.as_deref();
    let found = lookup::find_program(system.tree, name, env, working_dir);
    let Some(mut file) = found.and_then(|path| system.open(path)) else {
        let mut searched = Vec::new();
        if !name.contains('/') {
            searched.extend(lookup::program_folders(env).map(String::from));
        }
        return checker.add(Finding {
            searched,
            ..Finding::failure(
                ENTRYPOINT,
                name,
                "is the entrypoint, but is not in the image",
            )
        });
    };
    for _ in 0..=MAX_SCRIPTS {
        let failure = |message: String| Finding::failure(ENTRYPOINT, file.path, message);
        checker.entrypoint = Some(file.path);
        match file.facts.format() {
            _ if !lookup::is_executable(system.tree, file.path) => {
                return checker.add(failure("is to be started, but is not executable".into()));
            }
            Some(Format::Script(program)) => match system.open(program) {
                Some(interpreter) => file = interpreter,
                None if program.ends_with('\r') => {
                    return checker.add(failure("has a carriage return in its #! line".into()));
                }
                None => {
                    return checker.add(failure(format!(
                        "is run by {program}, which is not in the image"
                    )));
                }
            },
            Some(Format::Elf(elf))
                if elf.is_program || elf.interpreter.is_some() || elf.needed.is_empty() =>
            {
                return;
            }
            Some(Format::MachO(macho)) if macho.is_program => return,
            Some(Format::Unreadable(trouble)) => {
                return checker.add(Finding::troubled(ENTRYPOINT, file.path, trouble));
            }
            _ => {
                return checker.add(failure(
                    "is to be started, but is neither a program nor a script".into(),
                ));
            }
        }
    }
    checker.add(Finding::failure(
        ENTRYPOINT,
        name,
        "is a script whose #! lines lead to no program",
    ));
}

pub(super) fn unreadable(checker: &mut Checker) {
    for (path, entry) in checker.system.tree.iter() {
        let Some(facts) = entry.as_file() else {
            continue;
        };
        if let Some(Format::Unreadable(trouble)) = facts.format() {
            let is_gpu_code = [".cubin", ".hsaco", ".co", ".metallib"]
                .iter()
                .any(|suffix| path.ends_with(suffix));
            let finding =
                Finding::troubled(if is_gpu_code { GPU } else { LIBRARIES }, path, trouble);
            // Compilers and debuggers ship damaged files to test themselves on.
            let looks_loadable = entry.mode & 0o111 != 0
                || [".so", ".dylib"]
                    .iter()
                    .any(|s| path::file_name(path).contains(s));
            let matters = is_gpu_code || looks_loadable || checker.is_vital(path);
            checker.add(if matters || matches!(trouble, Trouble::Unsupported(_)) {
                finding
            } else {
                finding.fails_if(false)
            });
        }
        if let Some(trouble) = facts.gpu().and_then(|gpu| gpu.trouble.as_ref()) {
            checker.add(Finding::troubled(GPU, path, trouble));
        }
    }
}

pub(super) fn links(checker: &mut Checker) {
    let system = checker.system;
    checker.ran.insert(LINKS);
    for (link, entry) in system.tree.iter() {
        let Kind::Link(target) = &entry.kind else {
            continue;
        };
        let message = match system.tree.locate(link) {
            None => "is a loop of links".into(),
            Some(end) if end == "/" || system.tree.get(&end).is_some() => continue,
            Some(end)
                if NOT_EXPECTED
                    .iter()
                    .any(|folder| path::strip(&end, folder).is_some()) =>
            {
                continue;
            }
            Some(end) if system.host_supplies(path::file_name(&end)) => continue,
            Some(_) => format!("is a link to {target}, which is not in the image"),
        };
        // A volume may supply a file, but hardly a library that is asked for by its version.
        let is_library = path::file_name(link).contains(".so.") || link.ends_with(".dylib");
        checker.add(Finding::failure(LINKS, link, message).fails_if(is_library));
    }
}

/// Two files with one SONAME in one folder were a file and a link, until something copied them carelessly.
pub(super) fn copies(checker: &mut Checker) {
    let mut seen = BTreeMap::new();
    for (path, elf) in checker.system.elves() {
        let Some(soname) = elf.soname.as_deref() else {
            continue;
        };
        // Plugins that were built from one template can share a SONAME that is none of their names.
        if path::file_name(path).split('.').next() == soname.split('.').next()
            && let Some(first) = seen.insert((path::parent(path), soname), path)
        {
            let finding = Finding::warning(
                LIBRARIES,
                path,
                format!("has the same SONAME, {soname}, as {first}"),
            );
            checker.add(finding.hint(
                "copy libraries with their links: a program that opens both gets two of everything",
            ));
        }
    }
}
