//! Loads every ELF program, then every library that no program loads, and reports what the loader
//! would.

mod candidates;
mod declared;
mod explain;
mod plugin;

use std::collections::HashMap;

use dunnage_store::path;

use self::explain::{hint_if_no_libc, interpreter_fault, not_loaded};
use super::symbols::Binder;
use super::unloadable::Attempts;
use super::{Checker, Finding, LIBRARIES, driver, plugins, user};
use crate::loader::{self, Binary, Conditions, GLIBC_SONAME, LoadFailure, Loaded, Process, ROOT};

/// How much of a real process a trial load holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trial {
    /// All of it.
    Program,
    /// Only a part: the program that opens a plugin brings symbols and libraries of its own.
    Plugin,
}

struct Linker<'c, 'a> {
    checker: &'c mut Checker<'a>,
    binder: Binder<'a>,
    /// For each file that has been loaded, the first program or plugin that loaded it.
    first_root: HashMap<&'a str, Binary<'a>>,
    /// For each library name, the first program that has it loaded.
    program_with: HashMap<&'a str, Binary<'a>>,
    has_reported_no_libc: bool,
    attempts: Attempts<'a>,
}

pub(super) fn check(checker: &mut Checker) {
    let system = checker.system;
    let mut attempts = Attempts::default();
    let binaries = candidates::in_order(checker, &mut attempts);

    let mut linker = Linker {
        checker,
        binder: Binder::default(),
        first_root: HashMap::new(),
        program_with: HashMap::new(),
        has_reported_no_libc: false,
        attempts,
    };
    for program in binaries.iter().filter(|binary| binary.elf.is_program) {
        linker.try_program(*program);
    }
    for declared in &system.options.dlopen {
        for level in system.levels() {
            linker.try_dlopen(declared, level);
        }
    }
    for library in binaries.iter().filter(|binary| !binary.elf.is_program) {
        if !linker.first_root.contains_key(library.path) {
            linker.try_plugin(*library);
        }
    }

    driver::check_search_paths(linker.checker, &binaries);
    linker.binder.finish(linker.checker);
    linker.attempts.finish(linker.checker);
}

impl<'a> Linker<'_, 'a> {
    fn try_program(&mut self, program: Binary<'a>) {
        let system = self.checker.system;
        let conditions = user::conditions_for(self.checker, program.path);
        let user = if self.checker.started.contains(&program.path) {
            &system.user
        } else {
            &conditions.user
        };
        if let Some(message) = interpreter_fault(system, program.elf, user) {
            self.attempts.note_failure(program, format!("it {message}"));
            let mut finding = Finding::failure(LIBRARIES, "interpreter", program.path, message)
                .about_all(&program.elf.interpreter);
            finding.hint = hint_if_no_libc(system, program.elf);
            self.checker.add(finding);
            return;
        }

        let process = Process::start_under(system, program, conditions);
        if self.checker.started.contains(&program.path) {
            self.note_loaded_at_start(&process);
            let loaded = process.objects.iter().map(|object| object.path);
            self.checker.loaded_by_entrypoint.extend(loaded);
        }
        for (name, loaded) in &process.names {
            if matches!(loaded, Loaded::Object(_)) {
                self.program_with.entry(name).or_insert(program);
            }
        }
        self.report(&process, Trial::Program);
        self.try_later_processors(&process, Trial::Program);
    }

    /// Loads the same file again for each level at which `glibc-hwcaps` has other libraries for it.
    fn try_later_processors(&mut self, process: &Process<'a>, trial: Trial) {
        for level in process.later_levels() {
            let conditions = Conditions {
                level,
                ..process.conditions.clone()
            };
            let later = Process::start_under(process.system, process.root(), conditions);
            self.report(&later, trial);
        }
    }

    fn note_loaded_at_start(&mut self, process: &Process<'a>) {
        if process.conditions.level == Conditions::default().level {
            let loaded = process.objects.iter().map(|object| object.path);
            self.checker.loaded_at_start.extend(loaded);
        }
    }

    fn report(&mut self, process: &Process<'a>, trial: Trial) {
        let mut path_by_soname = HashMap::new();
        for (index, object) in process.objects.iter().enumerate() {
            self.note_loaded(process, index);

            let Some(soname) = object.elf.soname.as_deref() else {
                continue;
            };
            if let Some(other) = path_by_soname.insert(soname, object.path)
                && path::parent(other) == path::parent(object.path)
            {
                let message = format!("is loaded as well as {other}, and both are {soname}");
                let finding =
                    Finding::failure(LIBRARIES, "loaded-twice", object.path, message).about(other);
                self.checker.add(finding.loaded_by(process.chain(index)));
            }
            driver::check_object(self.checker, process, index);
        }

        for failure in &process.failures {
            self.report_failure(process, failure, trial);
        }
        self.binder.check(self.checker, process, trial);
        self.attempts.note_process(process);
    }

    fn note_loaded(&mut self, process: &Process<'a>, index: usize) {
        let object = &process.objects[index];
        self.first_root.entry(object.path).or_insert(process.root());

        let checker = &mut *self.checker;
        if checker.is_payload(object.path) || checker.loaded_by_payload.contains(object.path) {
            let needs = process.needs_of(object).map(|need| need.path);
            checker.loaded_by_payload.extend(needs);
        }
    }

    fn report_failure(&mut self, process: &Process<'a>, failure: &LoadFailure<'a>, trial: Trial) {
        let root = process.root();

        // Once is enough to say that there is no C library, and libc.so.6 says it best.
        if loader::is_part_of_glibc(failure.name) && process.system.lacks_libc(root.elf) {
            let misses_libc = process.names.get(GLIBC_SONAME) == Some(&Loaded::Failed);
            if self.has_reported_no_libc || (misses_libc && failure.name != GLIBC_SONAME) {
                return;
            }
            self.has_reported_no_libc = self.checker.is_payload(root.path);
        }

        let finding = not_loaded(process, failure, LIBRARIES);
        let is_own_need_of_plugin = trial == Trial::Plugin
            && failure.needed_by == ROOT
            && failure.rejected.is_none()
            && !self.checker.must_load(root.path);
        let finding = if is_own_need_of_plugin {
            plugins::weigh_absent_need(self.checker, root, failure.name, finding)
        } else {
            finding
        };
        self.checker.add(finding);
    }
}
