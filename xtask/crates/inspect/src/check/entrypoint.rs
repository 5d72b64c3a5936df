//! Whether the program that the image starts can be started.

use super::{Checker, ENTRYPOINT, Finding};
use crate::facts::{Elf, Format};
use crate::loader::{File, System};
use crate::lookup;

/// How often Linux follows a `#!` line to another script.
const MAX_SCRIPTS: usize = 4;

pub(super) fn check(checker: &mut Checker) {
    let system = checker.system;
    let Some(name) = &system.options.entrypoint else {
        return;
    };
    checker.ran.insert(ENTRYPOINT);

    let env = &system.options.env;
    let working_dir = system.options.working_dir.as_deref();
    let found = lookup::find_program(system.tree, name, env, working_dir);
    let Some(mut file) = found.and_then(|path| system.open(path)) else {
        checker.add(not_found(name, env));
        return;
    };

    for _ in 0..=MAX_SCRIPTS {
        checker.entrypoint = Some(file.path);
        match execute(system, file) {
            Outcome::Starts => return,
            Outcome::RunBy(interpreter) => file = interpreter,
            Outcome::Fails(finding) => {
                checker.add(finding);
                return;
            }
        }
    }
    let message = "is a script whose #! lines lead to no program";
    checker.add(Finding::failure(ENTRYPOINT, name, message));
}

fn not_found(name: &str, env: &[String]) -> Finding {
    let message = "is the entrypoint, but is not in the image";
    let mut finding = Finding::failure(ENTRYPOINT, name, message);
    if !name.contains('/') {
        finding.searched = lookup::program_folders(env).map(String::from).collect();
    }
    finding
}

/// What `execve(2)` makes of one file.
enum Outcome<'a> {
    Starts,
    RunBy(File<'a>),
    Fails(Finding),
}

fn execute<'a>(system: &System<'a>, file: File) -> Outcome<'a> {
    let fails = |message: &str| Outcome::Fails(Finding::failure(ENTRYPOINT, file.path, message));
    if !lookup::is_executable(system.tree, file.path) {
        return fails("is to be started, but is not executable");
    }
    match file.facts.format() {
        Some(Format::Elf(elf)) if can_start(elf) => Outcome::Starts,
        Some(Format::MachO(macho)) if macho.is_program => Outcome::Starts,
        Some(Format::Script(program)) => match system.open(program) {
            Some(interpreter) => Outcome::RunBy(interpreter),
            None if program.ends_with('\r') => fails("has a carriage return in its #! line"),
            None => fails(&format!("is run by {program}, which is not in the image")),
        },
        Some(Format::Unreadable(trouble)) => {
            Outcome::Fails(Finding::troubled(ENTRYPOINT, file.path, trouble))
        }
        _ => fails("is to be started, but is neither a program nor a script"),
    }
}

/// Some libraries can be run too: libc has an interpreter, and the loader needs none.
fn can_start(elf: &Elf) -> bool {
    elf.is_program || elf.interpreter.is_some() || elf.needed.is_empty()
}
