//! Symbol versions and undefined symbols.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Checker, Finding, SYMBOLS};
use crate::document::some_of;
use crate::loader::{DRIVER, Loaded, Process, is_glibc};
use crate::symbols::Symbol;

#[derive(Default)]
pub(super) struct Binder<'a> {
    /// A library binds alike in most programs, so the work is done once.
    bound: HashMap<(&'a str, bool), Binding<'a>>,
    /// What each plugin leaves to the program that opens it, and the chain to the plugin.
    left_to_a_host: BTreeMap<&'a str, (Vec<Symbol<'a>>, Vec<String>)>,
}

/// How one file's imports were bound.
struct Binding<'a> {
    providers: Vec<&'a str>,
    /// Those that no library defined.
    left: Vec<Symbol<'a>>,
}

impl<'a> Binder<'a> {
    /// `is_whole` says that no other program will add to the process.
    pub fn check(&mut self, checker: &mut Checker<'a>, process: &Process<'a>, is_whole: bool) {
        // With a library absent, its symbols would only bury the cause.
        let is_complete = process
            .names
            .values()
            .all(|loaded| matches!(loaded, Loaded::Object(_) | Loaded::FromHost));
        let scope: HashSet<&str> = process.objects.iter().map(|object| object.path).collect();
        for (index, object) in process.objects.iter().enumerate() {
            let absent_versions = versions(checker, process, index);
            if !is_complete {
                continue;
            }
            let key = (object.path, process.loader.is_musl);
            if !self
                .bound
                .get(&key)
                .is_some_and(|binding| binding.providers.iter().all(|path| scope.contains(path)))
            {
                self.bound.insert(key, bind(process, index));
            }
            let is_undefined = |symbol: &Symbol| {
                !symbol
                    .version
                    .is_some_and(|version| absent_versions.contains(&version))
                    && !may_be_the_hosts(process, index, *symbol)
                    && !process
                        .objects
                        .iter()
                        .any(|provider| process.binds(*symbol, provider.elf))
            };
            let undefined = self.bound[&key].left.iter().copied().filter(is_undefined);
            // A versioned symbol names its library, so no host is expected to define it.
            let (certain, open): (Vec<_>, Vec<_>) =
                undefined.partition(|symbol| is_whole || symbol.version.is_some());
            if !certain.is_empty() {
                let message = format!(
                    "uses {}, which nothing that is loaded defines",
                    some_of(certain)
                );
                checker.add(Finding {
                    chain: process.chain(index),
                    ..Finding::failure(SYMBOLS, object.path, message)
                });
            }
            if !open.is_empty() {
                self.left_to_a_host
                    .entry(object.path)
                    .or_insert_with(|| (open, process.chain(index)));
            }
        }
    }

    /// Those of `names` that `dlsym` would not find in an object or in what it needs.
    pub fn absent_from<'n>(
        &self,
        process: &Process<'a>,
        opened: usize,
        names: &'n [String],
    ) -> Vec<&'n String> {
        let (mut scope, mut next) = (vec![&process.objects[opened]], 0);
        while let Some(elf) = scope.get(next).map(|object| object.elf) {
            for need in elf
                .needed
                .iter()
                .filter_map(|name| process.object_named(name))
            {
                if !scope.iter().any(|object| object.path == need.path) {
                    scope.push(need);
                }
            }
            next += 1;
        }
        let is_defined = |name: &str| {
            scope
                .iter()
                .any(|object| object.elf.exports.named(name).any(|s| s.is_default))
        };
        names.iter().filter(|name| !is_defined(name)).collect()
    }

    /// Python's modules call into Python without naming it. So a plugin's symbol is absent only if no file has it.
    pub fn finish(self, checker: &mut Checker<'a>) {
        let mut wanted: HashSet<&str> = self
            .left_to_a_host
            .values()
            .flat_map(|(open, _)| open)
            .map(|s| s.name)
            .collect();
        // A debugger defines these for glibc's libthread_db.
        wanted.retain(|name| !name.starts_with("ps_"));
        let mut files: Vec<_> = checker.system.elves().collect();
        files.sort_by_key(|(_, elf)| !elf.is_program);
        for (_, elf) in files {
            if wanted.len() < 256 {
                wanted.retain(|name| elf.exports.named(name).next().is_none());
            } else {
                elf.exports
                    .iter()
                    .for_each(|symbol| _ = wanted.remove(symbol.name));
            }
        }
        for (path, (mut open, chain)) in self.left_to_a_host {
            open.retain(|symbol| wanted.contains(symbol.name));
            if !open.is_empty() {
                let message = format!("uses {}, which nothing in the image defines", some_of(open));
                // One that links to nothing but the C runtime was never meant to find them in a library. MKL's adapters
                // for MPI are like that.
                let needed = checker
                    .system
                    .open(path)
                    .map_or(&[][..], |file| file.facts.needed());
                let fails = checker.is_vital(path) || needed.iter().any(|name| !is_c_runtime(name));
                checker.add(Finding {
                    chain,
                    ..Finding::failure(SYMBOLS, path, message).fails_if(fails)
                });
            }
        }
    }
}

/// Reports the versions that an object requires and its libraries lack, and returns them. musl ignores versions.
fn versions<'a>(checker: &mut Checker, process: &Process<'a>, index: usize) -> Vec<&'a str> {
    let (object, mut all_absent) = (&process.objects[index], Vec::new());
    for (library, required) in object
        .elf
        .required_versions
        .iter()
        .filter(|_| !process.loader.is_musl)
    {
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
        let needs = format!(
            "needs version {} of {library}, but {}",
            some_of(&absent),
            provider.path
        );
        let finding = if defined.is_empty() {
            Finding::warning(SYMBOLS, object.path, format!("{needs} has no versions"))
        } else {
            let series = |version: &'a str| {
                version.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
            };
            let newest = defined
                .iter()
                .rfind(|version| series(version) == series(absent[0]));
            let has = newest.map_or("lacks it".into(), |newest| format!("ends at {newest}"));
            all_absent.extend(absent);
            Finding::failure(SYMBOLS, object.path, format!("{needs} {has}"))
        };
        checker.add(Finding {
            chain: process.chain(index),
            ..finding
        });
    }
    all_absent
}

/// Binds an object's imports to libraries. The root is left out, as it differs from one process to the next.
fn bind<'a>(process: &Process<'a>, index: usize) -> Binding<'a> {
    let mut libraries: Vec<_> = process.objects[1..].iter().collect();
    let (mut used, mut left) = (HashSet::new(), Vec::new());
    for symbol in process.objects[index].elf.imports.iter() {
        match libraries
            .iter()
            .position(|library| process.binds(symbol, library.elf))
        {
            Some(position) => {
                used.insert(libraries[position].path);
                // The next name in order is likely to be from the same library.
                libraries[..=position].rotate_right(1);
            }
            None => left.push(symbol),
        }
    }
    Binding {
        providers: used.into_iter().collect(),
        left,
    }
}

/// Whether a library from the host, which cannot be looked into, may define a symbol.
fn may_be_the_hosts(process: &Process, index: usize, symbol: Symbol) -> bool {
    let mut from_host = process
        .names
        .iter()
        .filter(|(_, loaded)| **loaded == Loaded::FromHost)
        .map(|(name, _)| *name);
    let required = &process.objects[index].elf.required_versions;
    from_host.any(|library| {
        match (
            symbol.version,
            DRIVER.iter().find(|(driver, _)| *driver == library),
        ) {
            (Some(version), _) => required
                .get(library)
                .is_some_and(|versions| versions.iter().any(|v| v == version)),
            (None, Some((_, prefix))) => symbol.name.starts_with(prefix),
            // Whatever was linked against glibc has versions for glibc's symbols.
            (None, None) => !required.contains_key(library),
        }
    })
}

fn is_c_runtime(library: &str) -> bool {
    is_glibc(library)
        || ["libc.", "libgcc_s.", "libstdc++."]
            .iter()
            .any(|start| library.starts_with(start))
}
