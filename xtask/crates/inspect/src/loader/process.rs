//! One program or library, loaded with all that it needs.

use std::collections::HashMap;

use dunnage_store::path;

use super::{File, Loader, System};
use crate::facts::{Elf, Format};
use crate::symbols::Symbol;

pub(crate) struct Process<'a> {
    pub system: &'a System<'a>,
    pub loader: Loader<'a>,
    /// In the order of loading. The first is the root.
    pub objects: Vec<Object<'a>>,
    /// The names that are settled, and are not searched for again.
    pub names: HashMap<&'a str, Loaded>,
    pub problems: Vec<Problem<'a>>,
    /// Where chains begin, if the root only stands in for whichever program opens this plugin.
    pub plugin: Option<&'a str>,
    /// How many objects have had their needs loaded.
    done: usize,
}

pub(crate) struct Object<'a> {
    pub path: &'a str,
    /// The path by which it was found. `$ORIGIN` is that folder, not the one that a link leads to.
    pub opened_as: String,
    pub elf: &'a Elf,
    pub needed_by: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loaded {
    Object(usize),
    FromHost,
    /// It is there, but could not be read.
    Unknown,
    Failed,
}

/// A library that could not be loaded.
pub(crate) struct Problem<'a> {
    pub needed_by: usize,
    pub name: &'a str,
    pub searched: Vec<String>,
    /// A file of that name that would not do, and why.
    pub rejected: Option<(&'a str, String)>,
}

impl<'a> Process<'a> {
    pub fn start(system: &'a System<'a>, path: &'a str, elf: &'a Elf) -> Self {
        let loader = system.loader_for(elf);
        let mut process = Self {
            system,
            loader,
            objects: Vec::new(),
            names: HashMap::new(),
            problems: Vec::new(),
            plugin: None,
            done: 0,
        };
        process.add(path, path.into(), elf, None);
        if let Some(name) = loader.path
            && let Some(file) = system.open(name).filter(|file| file.path != path)
            && let Some(interpreter) = file
                .facts
                .elf()
                .filter(|interpreter| interpreter.machine == elf.machine)
        {
            let loaded = process.add(file.path, name.into(), interpreter, Some(0));
            process.names.insert(path::file_name(name), loaded);
        }
        if elf.interpreter.is_some() {
            let preloads = system
                .options
                .variable("LD_PRELOAD")
                .unwrap_or_default()
                .split([':', ' ']);
            preloads
                .filter(|name| !name.is_empty())
                .for_each(|name| _ = process.load(0, name));
            // The loader carries on without a preload that it cannot find.
            process.problems.clear();
            process.names.retain(|_, loaded| *loaded != Loaded::Failed);
        }
        process.load_needs();
        process
    }

    /// Loads a library with its needs, for the object numbered `by`.
    pub fn dlopen(&mut self, by: usize, name: &'a str) -> Loaded {
        let loaded = self.load(by, name);
        self.load_needs();
        loaded
    }

    /// Breadth first, as both loaders go.
    fn load_needs(&mut self) {
        while let Some(elf) = self.objects.get(self.done).map(|object| object.elf) {
            elf.needed
                .iter()
                .for_each(|name| _ = self.load(self.done, name));
            self.done += 1;
        }
    }

    fn load(&mut self, by: usize, name: &'a str) -> Loaded {
        if let Some(loaded) = self.names.get(name) {
            return *loaded;
        }
        let loaded = match self
            .loader
            .path
            .and_then(|loader| self.names.get(path::file_name(loader)))
        {
            Some(musl) if self.loader.is_musl && is_part_of_musl(name) => *musl,
            _ => self.search(by, name),
        };
        self.names.insert(name, loaded);
        loaded
    }

    fn search(&mut self, by: usize, name: &'a str) -> Loaded {
        let mut problem = Problem {
            needed_by: by,
            name,
            searched: Vec::new(),
            rejected: None,
        };
        for place in self.places(by, name) {
            let Some((file, opened_as)) = place
                .path
                .and_then(|path| Some((self.system.open(&path)?, path)))
            else {
                problem.searched.push(place.description);
                continue;
            };
            match self.admit(by, file, opened_as) {
                Ok(loaded) => return loaded,
                Err(why) => problem.rejected = Some((file.path, why)),
            }
            problem.searched.push(place.description);
            // glibc passes over a library for another machine. Anything else that is found is final.
            if self.loader.is_musl
                || file
                    .facts
                    .elf()
                    .is_none_or(|elf| elf.machine == self.objects[0].elf.machine)
            {
                break;
            }
        }
        if self.system.host_supplies(name) {
            return Loaded::FromHost;
        }
        let earlier = self
            .opened_earlier(name)
            .and_then(|path| Some((self.system.open(path)?, path)));
        if let Some(Ok(loaded)) = earlier.map(|(file, path)| self.admit(by, file, path.into())) {
            return loaded;
        }
        self.problems.push(problem);
        Loaded::Failed
    }

    /// Java opens its virtual machine before any other library, and Python's packages import each other before they
    /// open their extensions. Those then name libraries that are on no search path.
    fn opened_earlier(&self, name: &str) -> Option<&'a str> {
        let root = self.objects.first().filter(|root| !root.elf.is_program)?;
        let within = if name == "libjvm.so" {
            "/"
        } else {
            super::python_packages(root.path)?
        };
        self.system
            .libraries_named(name, root.elf)
            .find(|file| path::strip(file, within).is_some())
    }

    fn admit(&mut self, by: usize, file: File<'a>, opened_as: String) -> Result<Loaded, String> {
        if let Some(index) = self.index_of(file.path) {
            return Ok(Loaded::Object(index));
        }
        match file.facts.format() {
            Some(Format::Elf(elf)) if elf.machine != self.objects[0].elf.machine => {
                Err(format!("is for {}", elf.machine))
            }
            Some(Format::Elf(elf)) if elf.is_program && !self.loader.is_musl => {
                Err("is a program".into())
            }
            Some(Format::Elf(elf)) => Ok(self.add(file.path, opened_as, elf, Some(by))),
            Some(Format::Unreadable(crate::facts::Trouble::Unsupported(_))) => Ok(Loaded::Unknown),
            Some(Format::Unreadable(trouble)) => Err(trouble.to_string()),
            _ => Err("is not a shared library".into()),
        }
    }

    fn add(
        &mut self,
        path: &'a str,
        opened_as: String,
        elf: &'a Elf,
        needed_by: Option<usize>,
    ) -> Loaded {
        let loaded = Loaded::Object(self.objects.len());
        // musl knows a library only by the name that it was asked for.
        if let Some(soname) = elf.soname.as_deref().filter(|_| !self.loader.is_musl) {
            self.names.entry(soname).or_insert(loaded);
        }
        self.objects.push(Object {
            path,
            opened_as,
            elf,
            needed_by,
        });
        loaded
    }

    pub fn object_named(&self, name: &str) -> Option<&Object<'a>> {
        if let Loaded::Object(index) = self.names.get(name)? {
            Some(&self.objects[*index])
        } else {
            None
        }
    }

    pub fn index_of(&self, path: &str) -> Option<usize> {
        self.objects.iter().position(|object| object.path == path)
    }

    /// An object, then the one that needed it, and so on to the root.
    pub fn lineage(&self, index: usize) -> impl Iterator<Item = &Object<'a>> {
        std::iter::successors(Some(&self.objects[index]), |object| {
            object.needed_by.map(|by| &self.objects[by])
        })
    }

    /// The paths from the root to an object.
    pub fn chain(&self, index: usize) -> Vec<String> {
        let mut chain: Vec<_> = self
            .lineage(index)
            .map(|object| object.path.to_owned())
            .collect();
        chain.reverse();
        let start = chain
            .iter()
            .position(|path| Some(path.as_str()) == self.plugin);
        chain.split_off(start.unwrap_or(0))
    }

    /// Whether a reference to `wanted` binds to a definition in `provider`.
    pub fn binds(&self, wanted: Symbol, provider: &Elf) -> bool {
        provider
            .exports
            .named(wanted.name)
            .any(|defined| match (wanted.version, defined.version) {
                _ if self.loader.is_musl => defined.is_default,
                (Some(wanted), Some(defined)) => wanted == defined,
                // What was linked before a library had versions gets its oldest.
                (None, Some(version)) => {
                    defined.is_default || provider.versions.first().is_some_and(|v| v == version)
                }
                (_, None) => defined.is_default,
            })
    }
}

fn is_part_of_musl(name: &str) -> bool {
    let stem = name
        .strip_prefix("lib")
        .and_then(|rest| rest.split_once('.'));
    stem.is_some_and(|(stem, _)| ["c", "pthread", "rt", "m", "dl", "util", "xnet"].contains(&stem))
}
