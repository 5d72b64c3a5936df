//! Symbol versions and undefined symbols.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::linking::Trial;
use super::{Checker, Finding, SYMBOLS};
use crate::document::some_of;
use crate::loader::{self, DRIVER_LIBRARIES, Libc, Loaded, Process, ROOT, System};
use crate::symbols::Symbol;

/// For fewer names than this, a search for each is quicker than one pass over a file's exports.
const FEW_NAMES: usize = 256;

/// Binds the imports of every object that is loaded.
#[derive(Default)]
pub(super) struct Binder<'a> {
    /// By path. A library binds alike in most programs, so the work is done once.
    bindings: HashMap<(&'a str, Libc), Binding<'a>>,
    /// By path. These are judged at the end, against every file in the image.
    left_to_opener: BTreeMap<&'a str, LeftToOpener<'a>>,
}

/// How one file's imports were bound to libraries.
struct Binding<'a> {
    providers: HashSet<&'a str>,
    unbound: Vec<Symbol<'a>>,
}

/// The symbols that a plugin, or one of its libraries, expects of the program that opens it.
struct LeftToOpener<'a> {
    symbols: Vec<Symbol<'a>>,
    chain: Vec<String>,
}

impl<'a> Binder<'a> {
    pub fn check(&mut self, checker: &mut Checker<'a>, process: &Process<'a>, trial: Trial) {
        let has_every_library = process
            .names
            .values()
            .all(|loaded| matches!(loaded, Loaded::Object(_) | Loaded::FromHost));
        let loaded: HashSet<&str> = process.objects.iter().map(|object| object.path).collect();

        for (index, object) in process.objects.iter().enumerate() {
            let absent_versions = check_versions(checker, process, index);
            // With a library absent, its symbols would only bury the cause.
            if !has_every_library {
                continue;
            }

            let mut undefined = Vec::new();
            let mut left_to_opener = Vec::new();
            for &symbol in &self.binding(process, index, &loaded).unbound {
                let is_reported = symbol
                    .version
                    .is_some_and(|it| absent_versions.contains(&it));
                if is_reported || may_be_defined(process, index, symbol) {
                    continue;
                }
                // A versioned symbol names its library, so it cannot be meant for the opener.
                if trial == Trial::Plugin && symbol.version.is_none() {
                    left_to_opener.push(symbol);
                } else {
                    undefined.push(symbol);
                }
            }

            if !undefined.is_empty() {
                let names = some_of(&undefined);
                let message = format!("uses {names}, which nothing that is loaded defines");
                let mut finding =
                    Finding::failure(SYMBOLS, "undefined-symbols", object.path, message)
                        .about_all(undefined);
                finding.hint = hint_if_hwcaps(process);
                checker.add(finding.loaded_by(process.chain(index)));
            }
            if !left_to_opener.is_empty() {
                let entry = self.left_to_opener.entry(object.path);
                entry.or_insert_with(|| LeftToOpener {
                    symbols: left_to_opener,
                    chain: process.chain(index),
                });
            }
        }
    }

    /// An earlier binding holds in any process that has all of its providers.
    fn binding(
        &mut self,
        process: &Process<'a>,
        index: usize,
        loaded: &HashSet<&str>,
    ) -> &Binding<'a> {
        let key = (process.objects[index].path, process.loader.libc);
        let earlier = self.bindings.get(&key);
        if !earlier.is_some_and(|binding| binding.providers.is_subset(loaded)) {
            self.bindings.insert(key, bind(process, index));
        }
        &self.bindings[&key]
    }

    /// Reports the symbols that plugins leave to their opener and that no file in the image has.
    ///
    /// Any file counts, as the opener is unknown: Python's modules call into Python without naming
    /// it.
    pub fn finish(self, checker: &mut Checker<'a>) {
        let mut absent: HashSet<&str> = self
            .left_to_opener
            .values()
            .flat_map(|left| &left.symbols)
            .map(|symbol| symbol.name)
            .collect();
        // A debugger defines these for glibc's libthread_db.
        absent.retain(|name| !name.starts_with("ps_"));
        remove_exported(checker.system, &mut absent);

        for (path, LeftToOpener { mut symbols, chain }) in self.left_to_opener {
            symbols.retain(|symbol| absent.contains(symbol.name));
            if symbols.is_empty() {
                continue;
            }
            // A plugin that links only to the C runtime was never meant to find them in a library.
            // MKL's adapters for MPI are like that.
            let links_to_more = checker.system.open(path).is_some_and(|file| {
                let needed = file.facts.needed();
                !needed.iter().all(|name| is_c_runtime(name))
            });
            let fails = links_to_more || checker.must_load(path);

            let names = some_of(&symbols);
            let message = format!("uses {names}, which nothing in the image defines");
            let finding = Finding::failure(SYMBOLS, "unexported-symbols", path, message)
                .about_all(symbols)
                .fails_if(fails);
            checker.add(finding.loaded_by(chain));
        }
    }
}

fn hint_if_hwcaps(process: &Process) -> Option<String> {
    process.objects.iter().find_map(|object| {
        let level = loader::level_of_copy(&object.opened_as)?;
        let path = object.path;
        Some(format!("a processor of level x86-64-v{level} loads {path}"))
    })
}

/// Removes each name that some file in the image exports.
fn remove_exported(system: &System, names: &mut HashSet<&str>) {
    // Programs define most of them, so they go first.
    let mut binaries: Vec<_> = system.binaries().collect();
    binaries.sort_by_key(|binary| !binary.elf.is_program);

    for binary in binaries {
        let exports = &binary.elf.exports;
        if names.len() < FEW_NAMES {
            names.retain(|name| exports.named(name).next().is_none());
        } else {
            for symbol in exports.iter() {
                names.remove(symbol.name);
            }
        }
    }
}

/// Those of `names` that `dlsym` would not find in an object or in what it needs.
pub(super) fn absent_for_dlsym<'n>(
    process: &Process,
    opened: usize,
    names: &'n [String],
) -> Vec<&'n String> {
    let mut scope = vec![&process.objects[opened]];
    let mut next = 0;
    while let Some(&object) = scope.get(next) {
        for need in process.needs_of(object) {
            if !scope.iter().any(|known| known.path == need.path) {
                scope.push(need);
            }
        }
        next += 1;
    }

    let is_defined = |name: &str| {
        let mut definitions = scope.iter().flat_map(|it| it.elf.exports.named(name));
        definitions.any(|symbol| symbol.is_default)
    };
    names.iter().filter(|name| !is_defined(name)).collect()
}

/// Reports the versions that an object requires and its libraries lack. Returns those that fail.
fn check_versions<'a>(checker: &mut Checker, process: &Process<'a>, index: usize) -> Vec<&'a str> {
    let mut failed = Vec::new();
    // musl ignores versions.
    if process.is_musl() {
        return failed;
    }

    let object = &process.objects[index];
    for (library, required) in &object.elf.required_versions {
        let Some(provider) = process.object_named(library) else {
            continue;
        };
        let defined = &provider.elf.versions;
        let absent: Vec<&str> = required
            .iter()
            .filter(|version| !defined.contains(version))
            .map(String::as_str)
            .collect();
        if absent.is_empty() {
            continue;
        }

        // glibc only warns about a library that has no versions at all.
        let fails = !defined.is_empty();
        let fault = match newest_in_series(defined, absent[0]) {
            Some(newest) => format!("ends at {newest}"),
            None if fails => "lacks it".into(),
            None => "has no versions".into(),
        };
        let versions = some_of(&absent);
        let provider = provider.path;
        let message = format!("needs version {versions} of {library}, but {provider} {fault}");
        let finding = Finding::failure(SYMBOLS, "missing-versions", object.path, message)
            .about(library)
            .about_all(&absent)
            .fails_if(fails);
        checker.add(finding.loaded_by(process.chain(index)));
        if fails {
            failed.extend(absent);
        }
    }
    failed
}

/// The last of `defined` that differs from `version` only in its number.
fn newest_in_series<'d>(defined: &'d [String], version: &str) -> Option<&'d String> {
    fn series(version: &str) -> &str {
        version.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
    }
    defined.iter().rfind(|it| series(it) == series(version))
}

/// Binds an object's imports to libraries. The root is left out, as it differs from one process to
/// the next.
fn bind<'a>(process: &Process<'a>, index: usize) -> Binding<'a> {
    let mut libraries: Vec<_> = process.objects[ROOT + 1..].iter().collect();
    let mut providers = HashSet::new();
    let mut unbound = Vec::new();
    for symbol in process.objects[index].elf.imports.iter() {
        let found = libraries
            .iter()
            .position(|library| process.binds(symbol, library.elf));
        match found {
            Some(position) => {
                providers.insert(libraries[position].path);
                // The next name is likely to be from the same library, so that moves to the front.
                libraries[..=position].rotate_right(1);
            }
            None => unbound.push(symbol),
        }
    }
    Binding { providers, unbound }
}

/// Whether a symbol that a [`Binding`] left unbound may be defined in this process all the same.
fn may_be_defined(process: &Process, index: usize, symbol: Symbol) -> bool {
    let mut objects = process.objects.iter();
    may_come_from_host(process, index, symbol)
        || objects.any(|provider| process.binds(symbol, provider.elf))
}

/// Whether a library from the host, which cannot be looked into, may define a symbol.
fn may_come_from_host(process: &Process, index: usize, symbol: Symbol) -> bool {
    let required = &process.objects[index].elf.required_versions;
    let may_define = |library: &str| {
        if let Some(version) = symbol.version {
            let mut versions = required.get(library).into_iter().flatten();
            return versions.any(|it| it == version);
        }
        match DRIVER_LIBRARIES.iter().find(|(name, _)| *name == library) {
            Some((_, prefix)) => symbol.name.starts_with(prefix),
            // A library with versions, such as glibc, gives one to every symbol linked from it.
            None => !required.contains_key(library),
        }
    };
    let mut names = process.names.iter();
    names.any(|(library, loaded)| *loaded == Loaded::FromHost && may_define(library))
}

fn is_c_runtime(library: &str) -> bool {
    let prefixes = ["libc.", "libgcc_s.", "libstdc++."];
    loader::is_part_of_glibc(library) || prefixes.iter().any(|it| library.starts_with(it))
}
