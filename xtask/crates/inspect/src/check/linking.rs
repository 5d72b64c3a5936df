//! Loads every ELF program, then every library that no program loads, and reports what the loader would.

use std::collections::{HashMap, HashSet};

use dunnage_store::path;

use super::symbols::Binder;
use super::{Checker, DLOPEN, DRIVER, Finding, LIBRARIES, SYMBOLS};
use crate::Dlopen;
use crate::document::some_of;
use crate::facts::Elf;
use crate::loader::{self, Loaded, Problem, Process};

/// The stubs that NVIDIA ships to link against are under 100 kB, and the drivers are megabytes.
const LARGEST_STUB: u64 = 512 << 10;

struct Linker<'c, 'a> {
    checker: &'c mut Checker<'a>,
    binder: Binder<'a>,
    /// The files that have been loaded, and need no trial on their own.
    reached: HashSet<&'a str>,
    /// For each library name, the first program that has it loaded.
    hosts: HashMap<&'a str, (&'a str, &'a Elf)>,
    /// For each file, the first program or plugin that loads it.
    roots: HashMap<&'a str, (&'a str, &'a Elf)>,
    has_missed_libc: bool,
}

pub(super) fn check(checker: &mut Checker) {
    let system = checker.system;
    let mut files: Vec<_> = system
        .elves()
        .filter(|(path, elf)| is_runnable(checker, path, elf))
        .collect();
    if system.elves().next().is_some() {
        checker.ran.extend([LIBRARIES, SYMBOLS, DRIVER]);
    }
    // What others need is best judged where they load it, so it goes last.
    let needed: HashSet<&str> = files
        .iter()
        .flat_map(|(_, elf)| &elf.needed)
        .map(|name| path::file_name(name))
        .collect();
    files.sort_by_cached_key(|(path, elf)| {
        let is_needed = needed.contains(elf.soname.as_deref().unwrap_or(path::file_name(path)));
        (
            !elf.is_program,
            is_needed,
            checker.entrypoint != Some(path),
            !checker.is_ours(path),
        )
    });
    let (programs, libraries) = files.split_at(files.partition_point(|(_, elf)| elf.is_program));

    let (reached, hosts, roots) = Default::default();
    let mut linker = Linker {
        checker,
        binder: Binder::default(),
        reached,
        hosts,
        roots,
        has_missed_libc: false,
    };
    programs
        .iter()
        .for_each(|(path, elf)| linker.program(path, elf));
    system
        .options
        .dlopen
        .iter()
        .for_each(|declared| linker.declared(declared));
    for (path, elf) in libraries {
        if !linker.reached.contains(path) {
            linker.plugin(path, elf);
        }
    }
    if let Some((path, elf)) = files.first() {
        linker.stub_on_the_path(path, elf);
    }
    linker.binder.finish(linker.checker);
}

/// Reports a file that nothing in this image could load. Packages often carry such files for other systems.
fn is_runnable<'a>(checker: &mut Checker<'a>, path: &str, elf: &'a Elf) -> bool {
    let system = checker.system;
    let loader = system.loader_for(elf);
    let has_loader = system.has_loader(elf, loader.is_musl);
    let message = if elf.machine != checker.machine
        && (!has_loader || checker.entrypoint == Some(path))
    {
        if (elf.machine.as_str(), checker.machine) == ("386", "amd64") && elf.needed.is_empty() {
            return true;
        }
        format!(
            "is for {}, and the image is for {}",
            elf.machine, checker.machine
        )
    } else if !elf.is_program && !has_loader && system.has_loader(elf, !loader.is_musl) {
        let (its, ours) = if loader.is_musl {
            ("musl", "glibc")
        } else {
            ("glibc", "musl")
        };
        format!("is for {its}, and the image has {ours}")
    } else {
        return true;
    };
    checker.add(Finding::failure(LIBRARIES, path, message).fails_if(checker.is_vital(path)));
    false
}

impl<'a> Linker<'_, 'a> {
    fn program(&mut self, path: &'a str, elf: &'a Elf) {
        let system = self.checker.system;
        if let Some(name) = elf
            .interpreter
            .as_deref()
            .filter(|name| !system.host_supplies(path::file_name(name)))
        {
            let is_sound = |file: loader::File| {
                file.facts
                    .elf()
                    .is_some_and(|loader| loader.machine == elf.machine)
            };
            let fault = match system.open(name) {
                None => Some("is not in the image".into()),
                Some(file) if !is_sound(file) => {
                    Some(format!("is not a loader for {}", elf.machine))
                }
                Some(file) => system
                    .tree
                    .get(file.path)
                    .filter(|e| e.mode & 0o111 == 0)
                    .map(|_| "is not executable".into()),
            };
            if let Some(fault) = fault {
                let finding = Finding::failure(
                    LIBRARIES,
                    path,
                    format!("needs the interpreter {name}, which {fault}"),
                );
                return self.checker.add(Finding {
                    hint: self.hint_without_libc(elf),
                    ..finding
                });
            }
        }
        let process = Process::start(system, path, elf);
        for (name, _) in process
            .names
            .iter()
            .filter(|(_, loaded)| matches!(loaded, Loaded::Object(_)))
        {
            self.hosts.entry(name).or_insert((path, elf));
        }
        self.report(&process, true);
    }

    /// A library that no program needs is there to be opened by one.
    fn plugin(&mut self, path: &'a str, elf: &'a Elf) {
        let alone = Process::start(self.checker.system, path, elf);
        let host = alone
            .problems
            .first()
            .and_then(|problem| Some((problem.name, *self.hosts.get(problem.name)?)));
        if let Some((name, (program, host))) =
            host.filter(|(_, (_, host))| host.machine == elf.machine)
        {
            let mut hosted = Process::start(self.checker.system, program, host);
            if hosted.problems.is_empty() && hosted.dlopen(0, path) != Loaded::Failed {
                let message = format!(
                    "finds {name} only in a program that has loaded it already, such as {program}"
                );
                self.checker.add(Finding::warning(LIBRARIES, path, message));
                hosted.plugin = Some(path);
                return self.report(&hosted, false);
            }
        }
        self.report(&alone, false);
    }

    fn declared(&mut self, declared: &'a Dlopen) {
        let (
            system,
            Dlopen {
                by,
                library,
                symbols,
            },
        ) = (self.checker.system, declared);
        self.checker.ran.insert(DLOPEN);
        let opener = system.open(by);
        if opener.is_some_and(|opener| opener.facts.macho().is_some()) {
            return;
        }
        let Some((opener, elf)) = opener.and_then(|file| Some((file.path, file.facts.elf()?)))
        else {
            let message =
                format!("is declared to open {library}, but is no program or library of the image");
            return self.checker.add(Finding::failure(DLOPEN, by, message));
        };
        let (root, root_elf) = self.roots.get(opener).copied().unwrap_or((opener, elf));
        let mut process = Process::start(system, root, root_elf);
        let index = process.index_of(opener).or_else(|| {
            process.dlopen(0, opener);
            process.index_of(opener)
        });
        match process.dlopen(index.unwrap_or(0), library) {
            Loaded::Object(opened) => {
                let absent = self.binder.absent_from(&process, opened, symbols);
                if !absent.is_empty() {
                    let message = format!(
                        "looks up {} in {}, which does not define {}",
                        some_of(&absent),
                        process.objects[opened].path,
                        if absent.len() == 1 { "it" } else { "them" }
                    );
                    self.checker.add(Finding::failure(DLOPEN, opener, message));
                }
            }
            Loaded::Failed => {
                for problem in process
                    .problems
                    .extract_if(.., |problem| problem.name == library)
                    .collect::<Vec<_>>()
                {
                    let finding = self.missing(&process, &problem, "opens");
                    self.checker.add(Finding {
                        check: DLOPEN.into(),
                        ..finding
                    });
                }
            }
            Loaded::FromHost | Loaded::Unknown => {}
        }
        self.checker
            .relied_on
            .extend(process.objects.iter().map(|object| object.path));
        self.report(&process, root_elf.is_program);
    }

    /// `is_whole` says that no other program will add to the process.
    fn report(&mut self, process: &Process<'a>, is_whole: bool) {
        let root = &process.objects[0];
        let mut sonames = HashMap::new();
        for (index, object) in process.objects.iter().enumerate() {
            self.reached.insert(object.path);
            self.roots
                .entry(object.path)
                .or_insert((root.path, root.elf));
            if self.checker.is_ours(object.path) || self.checker.relied_on.contains(object.path) {
                let needs = object
                    .elf
                    .needed
                    .iter()
                    .filter_map(|name| process.object_named(name));
                self.checker.relied_on.extend(needs.map(|need| need.path));
            }
            let Some(soname) = object.elf.soname.as_deref() else {
                continue;
            };
            if let Some(first) = sonames
                .insert(soname, object.path)
                .filter(|first| path::parent(first) == path::parent(object.path))
            {
                let message = format!("is loaded as well as {first}, and both are {soname}");
                self.checker.add(Finding {
                    chain: process.chain(index),
                    ..Finding::failure(LIBRARIES, object.path, message)
                });
            }
            if index > 0 {
                self.stub(process, index);
            }
        }
        for problem in &process.problems {
            // Once is enough to say that there is no C library.
            if loader::is_glibc(problem.name) && self.hint_without_libc(root.elf).is_some() {
                let will_miss_libc = process.names.get("libc.so.6") == Some(&Loaded::Failed);
                if self.has_missed_libc || (will_miss_libc && problem.name != "libc.so.6") {
                    continue;
                }
                self.has_missed_libc = self.checker.is_ours(root.path);
            }
            // Python's packages carry extensions for libraries that few people have, and try them only on request.
            let is_optional = !is_whole
                && problem.needed_by == 0
                && problem.rejected.is_none()
                && loader::python_packages(root.path).is_some();
            let finding = self.missing(process, problem, "needs");
            self.checker
                .add(finding.fails_if(!is_optional || self.checker.is_vital(root.path)));
        }
        self.binder.check(self.checker, process, is_whole);
    }

    fn missing(&self, process: &Process<'a>, problem: &Problem<'a>, verb: &str) -> Finding {
        let (name, needer) = (problem.name, &process.objects[problem.needed_by]);
        let message = match &problem.rejected {
            Some((file, why)) => format!("{verb} {name}, but {file} {why}"),
            None => format!("{verb} {name}, which is not found"),
        };
        let hint = self
            .elsewhere(name, needer.elf)
            .or_else(|| self.hint_without_libc(needer.elf));
        let (chain, searched) = (process.chain(problem.needed_by), problem.searched.clone());
        Finding {
            chain,
            searched,
            hint,
            ..Finding::failure(LIBRARIES, needer.path, message)
        }
    }

    fn elsewhere(&self, name: &str, needer: &Elf) -> Option<String> {
        let folder = path::parent(
            self.checker
                .system
                .libraries_named(path::file_name(name), needer)
                .next()?,
        );
        Some(format!(
            "it is in {folder}, off the search path: add that to the RUNPATH or ld.so.cache, or if a launcher sets \
             LD_LIBRARY_PATH, say so with --library-path {folder}"
        ))
    }

    fn hint_without_libc(&self, elf: &Elf) -> Option<String> {
        let system = self.checker.system;
        let is_absent = !system.has_loader(elf, true)
            && !system.has_loader(elf, false)
            && !system.host_supplies("libc.so.6");
        is_absent.then(|| {
            "there is no C library here; if the host supplies glibc, say so with --host-library libc.so.6".into()
        })
    }

    /// Most programs open the driver at run time, so a stub does harm even where no file names it.
    fn stub_on_the_path(&mut self, path: &'a str, elf: &'a Elf) {
        let mut process = Process::start(self.checker.system, path, elf);
        for (driver, _) in loader::DRIVER {
            if let Loaded::Object(index @ 1..) = process.dlopen(0, driver) {
                self.stub(&process, index);
            }
        }
    }

    fn stub(&mut self, process: &Process<'a>, index: usize) {
        let object = &process.objects[index];
        let names = [
            object.elf.soname.as_deref().unwrap_or_default(),
            path::file_name(&object.opened_as),
        ];
        if object.elf.size <= LARGEST_STUB
            && loader::DRIVER
                .iter()
                .any(|(driver, _)| names.contains(driver))
        {
            let finding = Finding::failure(
                DRIVER,
                object.path,
                "is a stub of NVIDIA's driver, and hides the host's",
            );
            let hint = format!(
                "remove {}, or take its folder off the search path",
                object.opened_as
            );
            self.checker.add(Finding {
                chain: process.chain(index),
                ..finding.hint(hint)
            });
        }
    }
}
