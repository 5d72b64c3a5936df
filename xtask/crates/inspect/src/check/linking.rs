//! Loads every ELF program, then every library that no program loads, and reports what the loader
//! would.

use std::collections::{HashMap, HashSet};

use dunnage_store::path;

use super::symbols::{self, Binder};
use super::unloadable::Attempts;
use super::{Checker, DLOPEN, DRIVER, Finding, LIBRARIES, SYMBOLS, driver, files, plugins, user};
use crate::Dlopen;
use crate::document::some_of;
use crate::facts::{Elf, Flaw, Format};
use crate::loader::{
    self, Binary, Conditions, GLIBC_SONAME, LoadFailure, Loaded, Process, ROOT, System,
};
use crate::user::{Access, User};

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
    let mut binaries = Vec::new();
    let mut attempts = Attempts::default();
    for binary in system.binaries() {
        checker.ran.extend([LIBRARIES, SYMBOLS, DRIVER]);
        // Packages often carry files for other systems, which nothing is meant to load.
        if let Some(why) = why_foreign(checker, binary) {
            attempts.note_foreign(binary, &why);
            let finding = Finding::failure(LIBRARIES, "other-system", binary.path, why);
            checker.add(finding.fails_if(checker.must_load(binary.path)));
        } else if let Some(flaw) = system.objection_to(binary.elf) {
            attempts.note_failure(binary, format!("it {flaw}"));
            let finding =
                Finding::failure(LIBRARIES, "refused-file", binary.path, flaw.to_string())
                    .about(flaw.kind());
            checker.add(finding.fails_if(is_meant_to_load(checker, binary, flaw)));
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

/// Whether a flaw in a file fails the image even if nothing is known to need that file.
fn is_meant_to_load(checker: &Checker, binary: Binary, flaw: Flaw) -> bool {
    // Firmware and boot loaders are ELF too, and follow rules of their own.
    let is_for_linux = !binary.elf.needed.is_empty() || binary.elf.soname.is_some();
    let is_broken = flaw.stops_any_loader() && is_for_linux;
    checker.must_load(binary.path) || (is_broken && files::may_be_loaded(checker, binary.path))
}

/// Why nothing in this image could load a file, if that is so.
fn why_foreign<'a>(checker: &Checker<'a>, Binary { path, elf }: Binary<'a>) -> Option<String> {
    let system = checker.system;
    let libc = system.loader_for(elf).libc;
    let has_loader = system.has_loader(elf, libc);

    // An image may hold a second architecture with its own loader, but cannot start in it.
    let is_entrypoint = checker.started.contains(&path);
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
        let is_entrypoint = checker.started.contains(&path);
        let is_in_base = !checker.is_payload(path);
        (is_library, is_needed, !is_entrypoint, is_in_base)
    });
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
            let finding =
                Finding::warning(LIBRARIES, "borrowed-library", plugin.path, message).about(name);
            self.checker.add(finding);
            self.report(&hosted, Trial::Plugin);
        } else if let Some((launched, warning)) = plugins::with_launcher(self.checker, &alone) {
            self.checker.add(warning);
            self.report(&launched, Trial::Plugin);
            self.try_later_processors(&launched, Trial::Plugin);
            self.report_if_dlopen_refuses(&launched);
            return;
        } else {
            self.report(&alone, Trial::Plugin);
            self.try_later_processors(&alone, Trial::Plugin);
        }
        self.report_if_dlopen_refuses(&alone);
    }

    /// It is a warning, as the plugin may be meant for `LD_PRELOAD` or for linking against.
    fn report_if_dlopen_refuses(&mut self, alone: &Process<'a>) {
        let plugin = alone.root();
        let has_version = plugin
            .elf
            .soname
            .as_ref()
            .is_some_and(|it| it.contains(".so."));
        let is_for_linking = has_version && loader::python_packages(plugin.path).is_none();
        if is_for_linking && plugin.elf.gpu.is_none() {
            return;
        }

        // What some program loads as it starts may be in the process already.
        let is_in_a_program = |path| {
            self.first_root
                .get(path)
                .is_some_and(|it| it.elf.is_program)
        };
        let mut opened: Vec<_> = alone.objects.iter().collect();
        opened.retain(|object| !is_in_a_program(object.path));
        let Some(refusal) = alone.dlopen_refusal(&[], &opened) else {
            return;
        };
        let why = format!("{} {}", refusal.subject(plugin.path), refusal.why);
        if refusal.is_certain {
            self.attempts.note_never_opened(plugin, why.clone());
        }
        let message = format!("cannot be opened at run time: {why}");
        let finding = Finding::warning(LIBRARIES, "dlopen-refused", plugin.path, message)
            .about(refusal.kind)
            .about(refusal.path);
        self.checker.add(finding.hint(refusal.hint));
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

    fn try_dlopen(&mut self, declared: &'a Dlopen, level: u8) {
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
            let finding =
                Finding::failure(DLOPEN, "missing-opener", &declared.by, message).about(library);
            self.checker.add(finding);
            return;
        };

        // The opener inherits search paths from the program that loads it.
        let root = self.first_root.get(opener.path).copied().unwrap_or(opener);
        let conditions = Conditions {
            level,
            ..user::conditions_for(self.checker, root.path)
        };
        let mut process = Process::start_under(system, root, conditions);
        if process.index_of(opener.path).is_none() {
            process.dlopen(ROOT, opener.path);
        }
        let opener_index = process.index_of(opener.path).unwrap_or(ROOT);

        let loaded_before = process.objects.len();
        match process.dlopen(opener_index, library) {
            Loaded::Object(opened) => {
                self.report_refused_dlopen(&process, declared, loaded_before);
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
        self.note_loaded_at_start(&process);
        if root.elf.is_program {
            self.report(&process, Trial::Program);
        } else {
            self.report(&process, Trial::Plugin);
        }
    }

    /// The objects from the index `first_opened` on are those that the `dlopen` brought in.
    fn report_refused_dlopen(
        &mut self,
        process: &Process<'a>,
        declared: &Dlopen,
        first_opened: usize,
    ) {
        let objects: Vec<_> = process.objects.iter().collect();
        let (earlier, opened) = objects.split_at(first_opened);
        let Some(refusal) = process.dlopen_refusal(earlier, opened) else {
            return;
        };
        let message = format!(
            "opens {}, but {} {}",
            declared.library, refusal.path, refusal.why
        );
        let finding = Finding::failure(DLOPEN, "dlopen-refused", &declared.by, message)
            .about(refusal.kind)
            .about(refusal.path)
            .hint(refusal.hint);
        self.checker.add(finding.fails_if(refusal.is_certain));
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
        let names = some_of(&absent);
        let library = process.objects[opened].path;
        let message = format!("looks up {names} in {library}, which does not define {pronoun}");
        let finding = Finding::failure(DLOPEN, "missing-symbols", opener.path, message)
            .about(library)
            .about_all(absent);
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

/// What is wrong with the loader that a program names, if anything.
fn interpreter_fault(system: &System, program: &Elf, user: &User) -> Option<String> {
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

/// `check` is [`DLOPEN`] for a library that is opened, and [`LIBRARIES`] for one that is needed.
fn not_loaded(process: &Process, failure: &LoadFailure, check: &str) -> Finding {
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

fn hint_if_no_libc(system: &System, needer: &Elf) -> Option<String> {
    let hint = "there is no C library here; \
                if the host supplies glibc, say so with --host-library libc.so.6";
    system.lacks_libc(needer).then(|| hint.into())
}
