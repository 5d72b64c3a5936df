//! The loaders of glibc, musl and macOS, acted out inside a tree.

mod dyld;
mod process;
mod search;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};

use dunnage_store::{Tree, path};

pub(crate) use self::dyld::Dyld;
pub(crate) use self::process::{Loaded, Problem, Process};
use crate::facts::{Elf, Format};
use crate::{CheckOptions, Facts, lookup};

/// What NVIDIA's container toolkit mounts, and how the names of its symbols begin.
pub(crate) const DRIVER: [(&str, &str); 2] =
    [("libcuda.so.1", "cu"), ("libnvidia-ml.so.1", "nvml")];

/// What comes with `libc.so.6`.
const GLIBC: [&str; 11] = [
    "libc",
    "libm",
    "libdl",
    "libpthread",
    "librt",
    "libutil",
    "libresolv",
    "libanl",
    "libmvec",
    "ld-linux-x86-64",
    "ld-linux-aarch64",
];

/// A tree, with what every load in it shares.
pub(crate) struct System<'a> {
    pub tree: &'a Tree<Facts>,
    pub options: &'a CheckOptions,
    cache: HashMap<&'a str, Vec<&'a str>>,
    /// The loader for libraries that no program names, by machine and by whether it is musl's.
    loaders: HashMap<(&'a str, bool), &'a str>,
    opened: RefCell<HashMap<String, Option<File<'a>>>>,
    /// Every path that ends in a given name.
    by_name: OnceCell<HashMap<&'a str, Vec<&'a str>>>,
}

/// A regular file, under its real path.
#[derive(Clone, Copy)]
pub(crate) struct File<'a> {
    pub path: &'a str,
    pub facts: &'a Facts,
}

#[derive(Clone, Copy)]
pub(crate) struct Loader<'a> {
    pub is_musl: bool,
    /// As programs name it.
    pub path: Option<&'a str>,
}

impl<'a> System<'a> {
    pub fn new(tree: &'a Tree<Facts>, options: &'a CheckOptions) -> Self {
        let mut system = Self {
            tree,
            options,
            cache: HashMap::new(),
            loaders: HashMap::new(),
            opened: RefCell::default(),
            by_name: OnceCell::new(),
        };
        if let Some(Format::LoaderCache(entries)) = system
            .open("/etc/ld.so.cache")
            .and_then(|file| file.facts.format())
        {
            entries
                .iter()
                .for_each(|(name, path)| system.cache.entry(name).or_default().push(path));
        }
        // The one that most programs name; failing that, any that is there.
        let mut uses: BTreeMap<(&str, &str), usize> = BTreeMap::new();
        for (path, elf) in system.elves() {
            if !elf.default_folders.is_empty() {
                uses.entry((&elf.machine, path)).or_default();
            }
            let fits = |path: &&str| {
                system
                    .open(path)
                    .and_then(|file| file.facts.elf())
                    .is_some_and(|it| it.machine == elf.machine)
            };
            if let Some(interpreter) = elf.interpreter.as_deref().filter(fits) {
                *uses.entry((&elf.machine, interpreter)).or_default() += 1;
            }
        }
        for (path, _) in tree
            .inside("/lib")
            .chain(tree.inside("/usr/lib"))
            .filter(|(path, _)| is_musl(path))
        {
            if let Some(elf) = system.open(path).and_then(|file| file.facts.elf()) {
                uses.entry((&elf.machine, path)).or_default();
            }
        }
        let mut uses: Vec<_> = uses.into_iter().collect();
        uses.sort_by_key(|((_, path), count)| (*count, std::cmp::Reverse(path.len())));
        system.loaders = uses
            .into_iter()
            .map(|((machine, path), _)| ((machine, is_musl(path)), path))
            .collect();
        system
    }

    pub fn elves(&self) -> impl Iterator<Item = (&'a str, &'a Elf)> + use<'a> {
        self.tree
            .files()
            .filter_map(|(path, facts)| Some((path, facts.elf()?)))
    }

    /// A relative path starts at the working folder.
    pub fn absolute(&self, path: &str) -> String {
        lookup::absolute(path, self.options.working_dir.as_deref())
    }

    /// What `open(2)` would find.
    pub fn open(&self, path: &str) -> Option<File<'a>> {
        if let Some(known) = self.opened.borrow().get(path) {
            return *known;
        }
        let found = lookup::open_file(self.tree, &self.absolute(path));
        let file = found.map(|(path, facts)| File { path, facts });
        self.opened.borrow_mut().insert(path.into(), file);
        file
    }

    /// Wherever in the tree they are, the files of this name that are for the same machine as `needer`.
    pub fn libraries_named(&self, name: &str, needer: &Elf) -> impl Iterator<Item = &'a str> {
        let by_name = self.by_name.get_or_init(|| {
            let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
            self.tree
                .iter()
                .for_each(|(path, _)| by_name.entry(path::file_name(path)).or_default().push(path));
            by_name
        });
        let fits = |path: &&str| {
            self.open(path)
                .and_then(|file| file.facts.elf())
                .is_some_and(|elf| elf.machine == needer.machine)
        };
        by_name
            .get(name)
            .into_iter()
            .flatten()
            .copied()
            .filter(fits)
    }

    pub fn loader_for(&self, elf: &'a Elf) -> Loader<'a> {
        if let Some(path) = elf.interpreter.as_deref().filter(|_| elf.is_program) {
            return Loader {
                is_musl: is_musl(path),
                path: Some(path),
            };
        }
        let needs = |test: fn(&str) -> bool| elf.needed.iter().any(|name| test(name));
        let is_musl = needs(|name| name == "libc.so" || name.starts_with("libc.musl-"))
            || (!needs(|name| name == "libc.so.6")
                && !self.has_loader(elf, false)
                && self.has_loader(elf, true));
        Loader {
            is_musl,
            path: self.loaders.get(&(elf.machine.as_str(), is_musl)).copied(),
        }
    }

    pub fn has_loader(&self, elf: &Elf, is_musl: bool) -> bool {
        self.loaders.contains_key(&(elf.machine.as_str(), is_musl))
    }

    pub fn host_supplies(&self, name: &str) -> bool {
        let declared = |name: &str| {
            self.options
                .host_libraries
                .iter()
                .any(|library| library == name)
        };

        DRIVER.iter().any(|(driver, _)| *driver == name)
            || declared(name)
            || (is_glibc(name) && declared("libc.so.6"))
    }
}

/// The folder of Python packages that holds `file`, if one does.
pub(crate) fn python_packages(file: &str) -> Option<&str> {
    path::ancestors(file)
        .find(|folder| ["site-packages", "dist-packages"].contains(&path::file_name(folder)))
}

pub(crate) fn is_glibc(library: &str) -> bool {
    library
        .split_once(".so.")
        .is_some_and(|(stem, _)| GLIBC.contains(&stem))
}

fn is_musl(loader: &str) -> bool {
    path::file_name(loader).starts_with("ld-musl-")
}
