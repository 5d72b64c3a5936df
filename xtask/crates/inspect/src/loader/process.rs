//! One ELF program or library, loaded with all that it needs.

use std::collections::HashMap;

use dunnage_store::path;

use super::hwcaps::{BASELINE, HIGHEST_LEVEL};
use super::{Binary, File, Libc, Loader, ROOT, System, uncommented_lines};
use crate::facts::{Elf, Format, Trouble};
use crate::symbols::Symbol;
use crate::user::{Access, User};

/// The libraries, without `lib`, for which musl's loader answers with itself.
const MUSL_LIBRARIES: [&str; 7] = ["c", "pthread", "rt", "m", "dl", "util", "xnet"];

/// What a load depends on besides the files.
#[derive(Clone)]
pub(crate) struct Conditions {
    /// The x86-64 level of the host's processor.
    pub level: u8,
    pub user: User,
    /// The program gains rights as it starts, so the loader distrusts its environment.
    pub is_secure: bool,
    /// Folders that a launcher is taken to add, where none were declared.
    pub assumed_path: Vec<String>,
}

impl Default for Conditions {
    /// As root, on the oldest processor.
    fn default() -> Self {
        Self {
            level: BASELINE,
            user: User::default(),
            is_secure: false,
            assumed_path: Vec::new(),
        }
    }
}

pub(crate) struct Process<'a> {
    pub system: &'a System<'a>,
    pub loader: Loader<'a>,
    pub conditions: Conditions,
    /// In the order of loading. The first is the root.
    pub objects: Vec<Object<'a>>,
    /// The names that are settled, and are not searched for again.
    pub names: HashMap<&'a str, Loaded>,
    pub failures: Vec<LoadFailure<'a>>,
    /// The files that were found in place of a library of the host and would not do, and why.
    pub passed_over: Vec<(&'a str, String)>,
    /// Where chains begin, if the root only stands in for whichever program opens this plugin.
    pub plugin: Option<&'a str>,
    /// The first object whose needs have not been loaded yet.
    next_to_link: usize,
}

/// A file that has been loaded.
pub(crate) struct Object<'a> {
    pub path: &'a str,
    /// The path by which it was found. `$ORIGIN` is that folder, not the one that a link leads to.
    pub opened_as: String,
    pub elf: &'a Elf,
    pub needed_by: Option<usize>,
}

/// What came of asking for a library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loaded {
    /// The index of the object.
    Object(usize),
    FromHost,
    /// It is there, but could not be read.
    Unknown,
    Failed,
}

/// A library that could not be loaded.
pub(crate) struct LoadFailure<'a> {
    pub needed_by: usize,
    pub name: &'a str,
    pub searched: Vec<String>,
    /// A file of that name that would not do, and why.
    pub rejected: Option<(&'a str, String)>,
}

impl<'a> Process<'a> {
    pub fn start(system: &'a System<'a>, root: Binary<'a>) -> Self {
        Self::start_under(system, root, Conditions::default())
    }

    pub fn start_under(system: &'a System<'a>, root: Binary<'a>, conditions: Conditions) -> Self {
        let mut process = Self {
            system,
            conditions,
            loader: system.loader_for(root.elf),
            objects: Vec::new(),
            names: HashMap::new(),
            failures: Vec::new(),
            passed_over: Vec::new(),
            plugin: None,
            next_to_link: ROOT,
        };
        process.add(root, root.path.into(), None);
        process.add_loader();
        if root.elf.interpreter.is_some() {
            process.load_preloads();
        }
        process.load_needs();
        process
    }

    /// Loads a library with its needs, for the object numbered `opener`.
    pub fn dlopen(&mut self, opener: usize, name: &'a str) -> Loaded {
        let loaded = self.load(opener, name);
        self.load_needs();
        loaded
    }

    /// Why the process may not read a file that is there, if it may not.
    pub fn denial(&self, path: &str) -> Option<String> {
        self.conditions.user.denial(self.system, path, Access::Read)
    }

    /// The value of a variable that the loader reads, unless it is in its secure mode.
    pub(super) fn variable(&self, name: &str) -> Option<&'a str> {
        let value = self.system.options.variable(name);
        value.filter(|_| !self.conditions.is_secure)
    }

    pub fn root(&self) -> Binary<'a> {
        let Object { path, elf, .. } = self.objects[ROOT];
        Binary { path, elf }
    }

    pub fn is_musl(&self) -> bool {
        self.loader.libc == Libc::Musl
    }

    /// The loader is in every process, and libraries can name it as a need.
    fn add_loader(&mut self) {
        let root = self.root();
        if let Some(name) = self.loader.path
            && let Some(loader) = self.system.open_binary(name)
            && loader.path != root.path
            && loader.elf.machine == root.elf.machine
        {
            let loaded = self.add(loader, name.into(), Some(ROOT));
            self.names.insert(path::file_name(name), loaded);
        }
    }

    fn load_preloads(&mut self) {
        let mut lists = Vec::from_iter(self.variable("LD_PRELOAD"));
        if !self.is_musl() {
            lists.extend(uncommented_lines(
                self.system.settings_at("/etc/ld.so.preload"),
            ));
        }
        for list in lists {
            for name in list.split([':', ' ', '\t']).filter(|name| !name.is_empty()) {
                self.load(ROOT, name);
            }
        }

        // The loader carries on without a preload that it cannot find.
        self.failures.clear();
        self.names.retain(|_, loaded| *loaded != Loaded::Failed);
    }

    /// Breadth first, as both loaders go.
    fn load_needs(&mut self) {
        while self.next_to_link < self.objects.len() {
            let needer = self.next_to_link;
            let elf = self.objects[needer].elf;
            for name in &elf.needed {
                self.load(needer, name);
            }
            self.next_to_link += 1;
        }
    }

    fn load(&mut self, needer: usize, name: &'a str) -> Loaded {
        if let Some(loaded) = self.names.get(name) {
            return *loaded;
        }
        let loaded = match self.built_into_musl(name) {
            Some(loader) => loader,
            None => self.search(needer, name),
        };
        self.names.insert(name, loaded);
        loaded
    }

    /// musl's loader is also its C library, its maths library and a few more.
    fn built_into_musl(&self, name: &str) -> Option<Loaded> {
        let (stem, _) = name.strip_prefix("lib")?.split_once('.')?;
        if !self.is_musl() || !MUSL_LIBRARIES.contains(&stem) {
            return None;
        }
        self.names.get(path::file_name(self.loader.path?)).copied()
    }

    fn search(&mut self, needer: usize, name: &'a str) -> Loaded {
        let mut failure = LoadFailure {
            needed_by: needer,
            name,
            searched: Vec::new(),
            rejected: None,
        };
        let mut level = self.conditions.level;
        loop {
            if let Some(loaded) = self.search_at(level, &mut failure) {
                return loaded;
            }
            // A library that is there only for later processors raises the floor, and is no fault.
            let may_be_for_later = level < HIGHEST_LEVEL && self.system.copies.has(name);
            if failure.rejected.is_some() || !may_be_for_later {
                break;
            }
            level += 1;
            failure.searched.clear();
        }

        if self.system.host_supplies(name) {
            self.passed_over.extend(failure.rejected);
            return Loaded::FromHost;
        }
        if let Some(path) = self.opened_earlier(name)
            && let Some(file) = self.system.open(path)
            && let Ok(loaded) = self.admit(needer, file, path.into())
        {
            return loaded;
        }
        self.failures.push(failure);
        Loaded::Failed
    }

    /// Searches as the loader does on a processor of `level`, and notes in `failure` what it tries.
    fn search_at(&mut self, level: u8, failure: &mut LoadFailure<'a>) -> Option<Loaded> {
        for place in self.places(failure.needed_by, failure.name, level) {
            failure.searched.push(place.description);
            let Some(path) = place.path else { continue };
            let Some(file) = self.system.open(&path) else {
                continue;
            };
            if let Some(why) = self.denial(&path) {
                failure.rejected = Some((file.path, why));
                continue;
            }
            match self.admit(failure.needed_by, file, path) {
                Ok(loaded) => return Some(loaded),
                Err(why) => failure.rejected = Some((file.path, why)),
            }
            if !self.searches_past(file) {
                break;
            }
        }
        None
    }

    /// glibc passes over a library for another machine. Any other file that will not do ends the
    /// search.
    fn searches_past(&self, rejected: File) -> bool {
        let is_foreign = |elf: &Elf| elf.machine != self.root().elf.machine;
        !self.is_musl() && rejected.facts.elf().is_some_and(is_foreign)
    }

    /// A library that is on no search path, but is in the process before a plugin is opened.
    ///
    /// Java opens its virtual machine before any other library. Python's packages import each other
    /// before they open their extensions.
    fn opened_earlier(&self, name: &str) -> Option<&'a str> {
        let root = self.root();
        if root.elf.is_program {
            return None;
        }
        let folder = if name == "libjvm.so" {
            "/"
        } else {
            super::python_packages(root.path)?
        };
        self.system
            .libraries_named(name, &root.elf.machine)
            .find(|file| path::strip(file, folder).is_some())
    }

    /// Loads a file that a search has found, or says why it will not do.
    fn admit(
        &mut self,
        needer: usize,
        file: File<'a>,
        opened_as: String,
    ) -> Result<Loaded, String> {
        let path = file.path;
        if let Some(index) = self.index_of(path) {
            return Ok(Loaded::Object(index));
        }
        match file.facts.format() {
            Some(Format::Elf(elf)) if elf.machine != self.root().elf.machine => {
                Err(format!("is for {}", elf.machine))
            }
            Some(Format::Elf(elf)) if elf.is_program && !self.is_musl() => {
                Err("is a program".into())
            }
            Some(Format::Elf(elf)) => match self.loader.libc.objection_to(elf) {
                Some(flaw) => Err(flaw.to_string()),
                None => Ok(self.add(Binary { path, elf }, opened_as, Some(needer))),
            },
            Some(Format::LfsPointer) => Err("is a Git LFS pointer".into()),
            Some(Format::Unreadable(Trouble::Unsupported(_))) => Ok(Loaded::Unknown),
            Some(Format::Unreadable(trouble)) => Err(trouble.to_string()),
            _ => Err("is not a shared library".into()),
        }
    }

    fn add(&mut self, binary: Binary<'a>, opened_as: String, needed_by: Option<usize>) -> Loaded {
        let loaded = Loaded::Object(self.objects.len());
        // glibc also knows a library by its SONAME, and musl only by the name it was asked for.
        if !self.is_musl()
            && let Some(soname) = &binary.elf.soname
        {
            self.names.entry(soname).or_insert(loaded);
        }
        self.objects.push(Object {
            path: binary.path,
            opened_as,
            elf: binary.elf,
            needed_by,
        });
        loaded
    }

    pub fn object_named(&self, name: &str) -> Option<&Object<'a>> {
        match self.names.get(name)? {
            Loaded::Object(index) => Some(&self.objects[*index]),
            _ => None,
        }
    }

    /// The objects that were loaded for the needs of `object`.
    pub fn needs_of(&self, object: &Object<'a>) -> impl Iterator<Item = &Object<'a>> {
        let names = object.elf.needed.iter();
        names.filter_map(|name| self.object_named(name))
    }

    pub fn index_of(&self, path: &str) -> Option<usize> {
        self.objects.iter().position(|object| object.path == path)
    }

    /// An object, then the one that needed it, and so on to the root.
    pub fn lineage(&self, index: usize) -> impl Iterator<Item = &Object<'a>> {
        std::iter::successors(Some(&self.objects[index]), |object| {
            object.needed_by.map(|needer| &self.objects[needer])
        })
    }

    /// The paths from the root, or from the plugin, to an object.
    pub fn chain(&self, index: usize) -> Vec<String> {
        let mut chain = Vec::new();
        for object in self.lineage(index) {
            chain.push(object.path.to_owned());
            if self.plugin == Some(object.path) {
                break;
            }
        }
        chain.reverse();
        chain
    }

    /// Whether a reference to `wanted` binds to a definition in `provider`.
    pub fn binds(&self, wanted: Symbol, provider: &Elf) -> bool {
        let mut definitions = provider.exports.named(wanted.name);
        // musl ignores the version that is asked for.
        if self.is_musl() {
            return definitions.any(|defined| defined.is_default);
        }

        let oldest = provider.versions.first().map(String::as_str);
        definitions.any(|defined| match (wanted.version, defined.version) {
            (Some(wanted), Some(defined)) => wanted == defined,
            // What was linked before a library had versions gets its oldest.
            (None, Some(version)) => defined.is_default || oldest == Some(version),
            (_, None) => defined.is_default,
        })
    }
}
