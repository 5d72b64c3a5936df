//! Loads every ELF program, then every library that no program loads, and reports what the loader
//! would.

use std::collections::{HashMap, HashSet};

use dunnage_store::path;

use super::symbols::{self, Binder};
use super::{Checker, DLOPEN, DRIVER, Finding, LIBRARIES, SYMBOLS, driver};
use crate::document::some_of;
use crate::facts::{Elf, Format};
use crate::loader::{self, Binary, GLIBC_SONAME, LoadFailure, Loaded, Process, ROOT, System};
use crate::{Dlopen, lookup};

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
}

pub(super) fn check(checker: &mut Checker) {
    let system = checker.system;
    let mut binaries = Vec::new();
    for binary in system.binaries() {
        checker.ran.extend([LIBRARIES, SYMBOLS, DRIVER]);
        // Packages often carry files for other systems, which nothing is meant to load.
        if let Some(why) = why_foreign(checker, binary) {
            let finding = Finding::failure(LIBRARIES, binary.path, why);
            checker.add(finding.fails_if(checker.must_load(binary.path)));
        } else {
            binaries.push(binary);
        }
    }
    sort_for_trial(checker, &mut binaries);

    let mut linker = Linker {
        checker,
        binder: Binder::default(),
        first_root: HashMap::new(),
        program_with: HashMap::new(),
        has_reported_no_libc: false,
    };
    for program in binaries.iter().filter(|binary| binary.elf.is_program) {
        linker.try_program(*program);
    }
    for declared in &system.options.dlopen {
        linker.try_dlopen(declared);
    }
    for library in binaries.iter().filter(|binary| !binary.elf.is_program) {
        if !linker.first_root.contains_key(library.path) {
            linker.try_plugin(*library);
        }
    }

    if let Some(first) = binaries.first() {
        driver::check_search_path(linker.checker, *first);
    }
    linker.binder.finish(linker.checker);
}

/// Why nothing in this image could load a file, if that is so.
fn why_foreign<'a>(checker: &Checker<'a>, Binary { path, elf }: Binary<'a>) -> Option<String> {
    let system = checker.system;
    let libc = system.loader_for(elf).libc;
    let has_loader = system.has_loader(elf, libc);

    // An image may hold a second architecture with its own loader, but cannot start in it.
    let is_entrypoint = checker.entrypoint == Some(path);
    if elf.machine != checker.machine && (!has_loader || is_entrypoint) {
        let runs_without_loader =
            elf.machine == "386" && checker.machine == "amd64" && elf.needed.is_empty();
        if runs_without_loader {
            return None;
        }
        let machine = &elf.machine;
        return Some(format!(
            "is for {machine}, and the image is for {}",
            checker.machine
        ));
    }

    if !elf.is_program && !has_loader && system.has_loader(elf, libc.other()) {
        return Some(format!("is for {libc}, and the image has {}", libc.other()));
    }
    None
}

/// Programs go first. What others need goes last, as it is best judged where they load it. Among
/// the rest, the entrypoint and then the payload lead, so that chains begin with them.
fn sort_for_trial(checker: &Checker, binaries: &mut [Binary]) {
    let needed: HashSet<&str> = binaries
        .iter()
        .flat_map(|binary| &binary.elf.needed)
        .map(|name| path::file_name(name))
        .collect();
    binaries.sort_by_cached_key(|&Binary { path, elf }| {
        let name = elf.soname.as_deref().unwrap_or(path::file_name(path));
        let is_library = !elf.is_program;
        let is_needed = needed.contains(name);
        let is_entrypoint = checker.entrypoint == Some(path);
        let is_in_base = !checker.is_payload(path);
        (is_library, is_needed, !is_entrypoint, is_in_base)
    });
}

impl<'a> Linker<'_, 'a> {
    fn try_program(&mut self, program: Binary<'a>) {
        let system = self.checker.system;
        if let Some(message) = interpreter_fault(system, program.elf) {
            let mut finding = Finding::failure(LIBRARIES, program.path, message);
            finding.hint = hint_if_no_libc(system, program.elf);
            self.checker.add(finding);
            return;
        }

        let process = Process::start(system, program);
        for (name, loaded) in &process.names {
            if matches!(loaded, Loaded::Object(_)) {
                self.program_with.entry(name).or_insert(program);
            }
        }
        self.report(&process, Trial::Program);
    }

    /// A library that no program needs is there to be opened by one.
    fn try_plugin(&mut self, plugin: Binary<'a>) {
        let alone = Process::start(self.checker.system, plugin);
        if let Some(LoadFailure { name, .. }) = alone.failures.first()
            && let Some(hosted) = self.open_in_program_with(name, plugin)
        {
            let program = hosted.root().path;
            let message = format!(
                "finds {name} only in a program that has loaded it already, such as {program}"
            );
            let finding = Finding::warning(LIBRARIES, plugin.path, message);
            self.checker.add(finding);
            self.report(&hosted, Trial::Plugin);
        } else {
            self.report(&alone, Trial::Plugin);
        }
    }

    /// Opens a plugin in a sound program that has `library` loaded, if there is one.
    fn open_in_program_with(&self, library: &str, plugin: Binary<'a>) -> Option<Process<'a>> {
        let program = *self.program_with.get(library)?;
        if program.elf.machine != plugin.elf.machine {
            return None;
        }
        let mut process = Process::start(self.checker.system, program);
        if !process.failures.is_empty() || process.dlopen(ROOT, plugin.path) == Loaded::Failed {
            return None;
        }
        process.plugin = Some(plugin.path);
        Some(process)
    }

    fn try_dlopen(&mut self, declared: &'a Dlopen) {
        let system = self.checker.system;
        let library = &declared.library;
        self.checker.ran.insert(DLOPEN);

        let opener = match system.format_at(&declared.by) {
            // The checks for macOS see to it.
            Some(Format::MachO(_)) => return,
            _ => system.open_binary(&declared.by),
        };
        let Some(opener) = opener else {
            let message =
                format!("is declared to open {library}, but is no program or library of the image");
            let finding = Finding::failure(DLOPEN, &declared.by, message);
            self.checker.add(finding);
            return;
        };

        // The opener inherits search paths from the program that loads it.
        let root = self.first_root.get(opener.path).copied().unwrap_or(opener);
        let mut process = Process::start(system, root);
        if process.index_of(opener.path).is_none() {
            process.dlopen(ROOT, opener.path);
        }
        let opener_index = process.index_of(opener.path).unwrap_or(ROOT);

        match process.dlopen(opener_index, library) {
            Loaded::Object(opened) => {
                self.report_absent_symbols(&process, opener, opened, &declared.symbols);
            }
            Loaded::Failed => {
                // They are taken out, so that they are not reported again as needs.
                let failures = process.failures.extract_if(.., |it| it.name == library);
                for failure in failures.collect::<Vec<_>>() {
                    self.checker.add(not_loaded(&process, &failure, DLOPEN));
                }
            }
            Loaded::FromHost | Loaded::Unknown => {}
        }

        let loaded = process.objects.iter().map(|object| object.path);
        self.checker.loaded_by_payload.extend(loaded);
        if root.elf.is_program {
            self.report(&process, Trial::Program);
        } else {
            self.report(&process, Trial::Plugin);
        }
    }

    fn report_absent_symbols(
        &mut self,
        process: &Process<'a>,
        opener: Binary,
        opened: usize,
        names: &[String],
    ) {
        let absent = symbols::absent_for_dlsym(process, opened, names);
        let pronoun = match absent.len() {
            0 => return,
            1 => "it",
            _ => "them",
        };
        let absent = some_of(absent);
        let library = process.objects[opened].path;
        let message = format!("looks up {absent} in {library}, which does not define {pronoun}");
        let finding = Finding::failure(DLOPEN, opener.path, message);
        self.checker.add(finding);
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
                let finding = Finding::failure(LIBRARIES, object.path, message);
                self.checker.add(finding.loaded_by(process.chain(index)));
            }
            driver::check_object(self.checker, process, index);
        }

        for failure in &process.failures {
            self.report_failure(process, failure, trial);
        }
        self.binder.check(self.checker, process, trial);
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

        // Python's packages carry extensions for libraries that few people have, and load them only
        // on request.
        let is_optional = trial == Trial::Plugin
            && failure.needed_by == ROOT
            && failure.rejected.is_none()
            && loader::python_packages(root.path).is_some()
            && !self.checker.must_load(root.path);
        let finding = not_loaded(process, failure, LIBRARIES);
        self.checker.add(finding.fails_if(!is_optional));
    }
}

/// What is wrong with the loader that a program names, if anything.
fn interpreter_fault(system: &System, program: &Elf) -> Option<String> {
    let name = program.interpreter.as_deref()?;
    if system.host_supplies(path::file_name(name)) {
        return None;
    }
    let fault = match system.open(name) {
        None => "is not in the image".into(),
        Some(_) if !system.is_for_machine(name, &program.machine) => {
            format!("is not a loader for {}", program.machine)
        }
        Some(file) if !lookup::is_executable(system.tree, file.path) => "is not executable".into(),
        Some(_) => return None,
    };
    Some(format!("needs the interpreter {name}, which {fault}"))
}

/// `check` is [`DLOPEN`] for a library that is opened, and [`LIBRARIES`] for one that is needed.
fn not_loaded(process: &Process, failure: &LoadFailure, check: &str) -> Finding {
    let name = failure.name;
    let needer = &process.objects[failure.needed_by];
    let verb = if check == DLOPEN { "opens" } else { "needs" };
    let message = match &failure.rejected {
        Some((file, why)) => format!("{verb} {name}, but {file} {why}"),
        None => format!("{verb} {name}, which is not found"),
    };
    let hint = hint_if_elsewhere(process.system, name, needer.elf)
        .or_else(|| hint_if_no_libc(process.system, needer.elf));
    Finding {
        chain: process.chain(failure.needed_by),
        searched: failure.searched.clone(),
        hint,
        ..Finding::failure(check, needer.path, message)
    }
}

fn hint_if_elsewhere(system: &System, library: &str, needer: &Elf) -> Option<String> {
    let name = path::file_name(library);
    let found = system.libraries_named(name, &needer.machine).next()?;
    let folder = path::parent(found);
    Some(format!(
        "it is in {folder}, off the search path: add that to the RUNPATH or ld.so.cache, \
         or if a launcher sets LD_LIBRARY_PATH, say so with --library-path {folder}"
    ))
}

fn hint_if_no_libc(system: &System, needer: &Elf) -> Option<String> {
    let hint = "there is no C library here; \
                if the host supplies glibc, say so with --host-library libc.so.6";
    system.lacks_libc(needer).then(|| hint.into())
}
