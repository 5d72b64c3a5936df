//! Models of the loaders of glibc, musl and macOS, which run inside a tree.

mod dyld;
mod hwcaps;
mod process;
mod refusal;
mod search;

use std::cell::{OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fmt;

use dunnage_store::{Tree, path};

pub(crate) use self::dyld::Dyld;
use self::hwcaps::Copies;
pub(crate) use self::hwcaps::level_of_copy;
pub(crate) use self::process::{Conditions, LoadFailure, Loaded, Process};
use crate::facts::{Elf, Format, Version};
use crate::user::User;
use crate::{CheckOptions, Dlopen, Facts, lookup};

/// The index of the program or library that a load starts from.
pub(crate) const ROOT: usize = 0;

pub(crate) const GLIBC_SONAME: &str = "libc.so.6";

const LOADER_CACHE: &str = "/etc/ld.so.cache";

/// Real search paths have a few dozen folders at most.
const MAX_FOLDERS: usize = 512;

/// The libraries that NVIDIA's container toolkit mounts, and how the names of their symbols begin.
pub(crate) const DRIVER_LIBRARIES: [(&str, &str); 2] =
    [("libcuda.so.1", "cu"), ("libnvidia-ml.so.1", "nvml")];

/// The libraries that come with `libc.so.6`.
const GLIBC_LIBRARIES: [&str; 11] = [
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
    /// Picked out once, as they are few among the files.
    binaries: Vec<Binary<'a>>,
    /// The paths that `ld.so.cache` lists for each name.
    loader_cache: HashMap<&'a str, Vec<&'a str>>,
    /// A library names no loader, so it gets the one for its machine and C library.
    default_loaders: HashMap<(&'a str, Libc), &'a str>,
    copies: Copies<'a>,
    /// Whom the image runs as. It is root where the image names a user that it lacks.
    pub user: User,
    /// What [`Self::open`] has answered.
    opened: RefCell<HashMap<String, Option<File<'a>>>>,
    paths_by_name: OnceCell<HashMap<&'a str, Vec<&'a str>>>,
}

/// A regular file, under its real path.
#[derive(Clone, Copy)]
pub(crate) struct File<'a> {
    pub path: &'a str,
    pub facts: &'a Facts,
}

/// An ELF program or library, under its real path.
#[derive(Clone, Copy)]
pub(crate) struct Binary<'a> {
    pub path: &'a str,
    pub elf: &'a Elf,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Libc {
    Glibc,
    Musl,
}

#[derive(Clone, Copy)]
pub(crate) struct Loader<'a> {
    pub libc: Libc,
    /// As programs name it.
    pub path: Option<&'a str>,
}

impl<'a> System<'a> {
    pub fn new(tree: &'a Tree<Facts>, options: &'a CheckOptions) -> Self {
        let binaries = tree.files().filter_map(|(path, facts)| {
            let elf = facts.elf()?;
            Some(Binary { path, elf })
        });
        let mut system = Self {
            tree,
            options,
            binaries: binaries.collect(),
            loader_cache: HashMap::new(),
            default_loaders: HashMap::new(),
            copies: Copies::in_tree(tree),
            user: User::of_image(tree, options).unwrap_or_default(),
            opened: RefCell::default(),
            paths_by_name: OnceCell::new(),
        };
        if let Some(Format::LoaderCache(entries)) = system.format_at(LOADER_CACHE) {
            for (name, path) in entries {
                system.loader_cache.entry(name).or_default().push(path);
            }
        }
        system.default_loaders = system.choose_default_loaders();
        system
    }

    /// For each machine and C library, the loader that most programs name. Failing that, the one
    /// with the shortest path.
    fn choose_default_loaders(&self) -> HashMap<(&'a str, Libc), &'a str> {
        // How many programs name each loader, by machine and path.
        let mut uses: BTreeMap<(&str, &str), usize> = BTreeMap::new();
        for Binary { path, elf } in self.binaries() {
            if elf.is_glibc_loader() {
                uses.entry((&elf.machine, path)).or_default();
            }
            if let Some(interpreter) = &elf.interpreter
                && self.is_for_machine(interpreter, &elf.machine)
            {
                *uses.entry((&elf.machine, interpreter)).or_default() += 1;
            }
        }
        for (path, _) in self.tree.inside("/lib").chain(self.tree.inside("/usr/lib")) {
            if Libc::of_loader(path) == Libc::Musl
                && let Some(loader) = self.open_binary(path)
            {
                uses.entry((&loader.elf.machine, path)).or_default();
            }
        }

        let mut worst_first = Vec::from_iter(uses);
        worst_first.sort_by_key(|((_, path), count)| (*count, Reverse(path.len())));
        let mut loaders = HashMap::new();
        for ((machine, path), _) in worst_first {
            loaders.insert((machine, Libc::of_loader(path)), path);
        }
        loaders
    }

    pub fn binaries(&self) -> impl Iterator<Item = Binary<'a>> {
        self.binaries.iter().copied()
    }

    /// A relative path starts at the working folder.
    pub fn absolute(&self, path: &str) -> String {
        lookup::absolute(path, self.options.working_dir.as_deref().unwrap_or("/"))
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

    pub fn open_binary(&self, path: &str) -> Option<Binary<'a>> {
        let file = self.open(path)?;
        Some(Binary {
            path: file.path,
            elf: file.facts.elf()?,
        })
    }

    pub fn format_at(&self, path: &str) -> Option<&'a Format> {
        self.open(path)?.facts.format()
    }

    /// The text of a file that configures a loader. It is empty if there is none.
    pub fn settings_at(&self, path: &str) -> &'a str {
        match self.format_at(path) {
            Some(Format::LoaderSettings(text)) => text,
            _ => "",
        }
    }

    /// The release of a loader, if it is glibc's and new enough to say.
    fn glibc_release(&self, loader: Loader) -> Option<Version> {
        self.open_binary(loader.path?)?.elf.glibc_release
    }

    /// Whether opening `path` gives the file at `real_path`.
    pub fn leads_to(&self, path: &str, real_path: &str) -> bool {
        self.open(path).is_some_and(|file| file.path == real_path)
    }

    /// Whether `path` leads to an ELF file for `machine`.
    pub fn is_for_machine(&self, path: &str, machine: &str) -> bool {
        self.open_binary(path)
            .is_some_and(|binary| binary.elf.machine == machine)
    }

    /// The libraries that the file at `real_path` is declared to open.
    pub fn dlopens_by(&self, real_path: &str) -> Vec<&'a Dlopen> {
        self.options
            .dlopen
            .iter()
            .filter(|declared| self.leads_to(&declared.by, real_path))
            .collect()
    }

    /// The files of this name that are for `machine`, wherever in the tree they are.
    pub fn libraries_named(&self, name: &str, machine: &str) -> impl Iterator<Item = &'a str> {
        let paths = self.paths_named(name).iter().copied();
        paths.filter(|path| self.is_for_machine(path, machine))
    }

    fn paths_named(&self, name: &str) -> &[&'a str] {
        let paths_by_name = self.paths_by_name.get_or_init(|| {
            let mut paths: HashMap<_, Vec<_>> = HashMap::new();
            for (path, _) in self.tree.iter() {
                paths.entry(path::file_name(path)).or_default().push(path);
            }
            paths
        });
        paths_by_name.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn loader_for(&self, elf: &'a Elf) -> Loader<'a> {
        if elf.is_program
            && let Some(path) = &elf.interpreter
        {
            return Loader {
                libc: Libc::of_loader(path),
                path: Some(path),
            };
        }
        let libc = self.libc_of_library(elf);
        let path = self.default_loaders.get(&(elf.machine.as_str(), libc));
        Loader {
            libc,
            path: path.copied(),
        }
    }

    /// The C library that it names. If it names none, glibc, unless the tree has only musl.
    fn libc_of_library(&self, elf: &Elf) -> Libc {
        let is_musl = |name: &String| name == "libc.so" || name.starts_with("libc.musl-");
        if elf.needed.iter().any(is_musl) {
            Libc::Musl
        } else if elf.needed.iter().any(|name| name == GLIBC_SONAME) {
            Libc::Glibc
        } else if self.has_loader(elf, Libc::Musl) && !self.has_loader(elf, Libc::Glibc) {
            Libc::Musl
        } else {
            Libc::Glibc
        }
    }

    /// Whether the tree has the loader of `libc` for the machine of `elf`.
    pub fn has_loader(&self, elf: &Elf, libc: Libc) -> bool {
        self.default_loaders
            .contains_key(&(elf.machine.as_str(), libc))
    }

    /// Whether neither the tree nor the host has a C library for the machine of `elf`.
    pub fn lacks_libc(&self, elf: &Elf) -> bool {
        !self.has_loader(elf, Libc::Glibc)
            && !self.has_loader(elf, Libc::Musl)
            && !self.host_supplies(GLIBC_SONAME)
    }

    pub fn host_supplies(&self, library: &str) -> bool {
        let is_declared = |name: &str| self.options.host_libraries.iter().any(|it| it == name);
        is_driver(library)
            || is_declared(library)
            || (is_part_of_glibc(library) && is_declared(GLIBC_SONAME))
    }
}

impl Libc {
    fn of_loader(path: &str) -> Self {
        if path::file_name(path).starts_with("ld-musl-") {
            Self::Musl
        } else {
            Self::Glibc
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Glibc => Self::Musl,
            Self::Musl => Self::Glibc,
        }
    }
}

impl fmt::Display for Libc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Glibc => "glibc",
            Self::Musl => "musl",
        })
    }
}

/// The folder of Python packages that holds `file`, if one does.
pub(crate) fn python_packages(file: &str) -> Option<&str> {
    path::ancestors(file)
        .find(|folder| matches!(path::file_name(folder), "site-packages" | "dist-packages"))
}

pub(crate) fn is_driver(library: &str) -> bool {
    DRIVER_LIBRARIES.iter().any(|(name, _)| *name == library)
}

pub(crate) fn is_part_of_glibc(library: &str) -> bool {
    library
        .split_once(".so.")
        .is_some_and(|(stem, _)| GLIBC_LIBRARIES.contains(&stem))
}

/// The lines of a loader's settings, without comments and blanks.
pub(crate) fn uncommented_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines()
        .map(|line| line.split('#').next().unwrap_or_default().trim())
        .filter(|line| !line.is_empty())
}
