//! The words for a load that failed, and the hint that goes with them.

use dunnage_store::path;

use crate::check::{DLOPEN, Finding};
use crate::facts::Elf;
use crate::loader::{LoadFailure, Process, System};
use crate::user::{Access, User};

/// What is wrong with the loader that a program names, if anything.
pub(super) fn interpreter_fault(system: &System, program: &Elf, user: &User) -> Option<String> {
    let name = program.interpreter.as_deref()?;
    if system.host_supplies(path::file_name(name)) {
        return None;
    }
    let fault = match system.open(name) {
        None => "is not in the image".into(),
        Some(_) if !system.is_for_machine(name, &program.machine) => {
            format!("is not a loader for {}", program.machine)
        }
        Some(_) => user.denial(system, name, Access::Execute)?,
    };
    Some(format!("needs the interpreter {name}, which {fault}"))
}

/// `check` is [`DLOPEN`] for a library that is opened, and [`LIBRARIES`](crate::check::LIBRARIES) for one that is needed.
pub(super) fn not_loaded(process: &Process, failure: &LoadFailure, check: &str) -> Finding {
    let name = failure.name;
    let needer = &process.objects[failure.needed_by];
    let verb = if check == DLOPEN { "opens" } else { "needs" };
    let message = match &failure.rejected {
        Some((file, why)) => format!("{verb} {name}, but {file} {why}"),
        None => format!("{verb} {name}, which is not found"),
    };
    let kind = match (check, &failure.rejected) {
        (DLOPEN, _) => "unopened-library",
        (_, Some(_)) => "refused-library",
        (_, None) => "missing-library",
    };
    let hint = hint_if_secure(process)
        .or_else(|| hint_if_elsewhere(process.system, failure, needer.elf))
        .or_else(|| hint_if_no_libc(process.system, needer.elf));
    Finding {
        chain: process.chain(failure.needed_by),
        searched: failure.searched.clone(),
        hint,
        ..Finding::failure(check, kind, needer.path, message).about(name)
    }
}

fn hint_if_secure(process: &Process) -> Option<String> {
    let hint = "the program is setuid or setgid, or has capabilities, so the loader ignores \
                LD_LIBRARY_PATH and the program's $ORIGIN: use ld.so.cache or an absolute RUNPATH";
    process.conditions.is_secure.then(|| hint.into())
}

fn hint_if_elsewhere(system: &System, failure: &LoadFailure, needer: &Elf) -> Option<String> {
    let name = path::file_name(failure.name);
    let is_rejected = |path: &str| {
        let rejected = failure.rejected.as_ref();
        rejected.is_some_and(|(file, _)| system.leads_to(path, file))
    };
    let mut same_name = system.libraries_named(name, &needer.machine);
    let found = same_name.find(|path| !is_rejected(path))?;
    let folder = path::parent(found);
    Some(format!(
        "it is in {folder}, off the search path: add that to the RUNPATH or ld.so.cache, \
         or if a launcher sets LD_LIBRARY_PATH, say so with --library-path {folder}"
    ))
}

pub(super) fn hint_if_no_libc(system: &System, needer: &Elf) -> Option<String> {
    let hint = "there is no C library here; \
                if the host supplies glibc, say so with --host-library libc.so.6";
    system.lacks_libc(needer).then(|| hint.into())
}
