//! A model of the loader of macOS.

use dunnage_store::path;

use super::{MAX_FOLDERS, ROOT, System};
use crate::facts::MachO;

/// A program or library, loaded with all that it needs.
pub(crate) struct Dyld<'a> {
    system: &'a System<'a>,
    /// The first is the root.
    pub images: Vec<Image<'a>>,
    pub missing: Vec<MissingLibrary<'a>>,
}

pub(crate) struct MissingLibrary<'a> {
    pub needed_by: usize,
    pub name: &'a str,
    pub searched: Vec<String>,
}

/// dyld's word for a file that has been loaded.
pub(crate) struct Image<'a> {
    pub path: &'a str,
    pub opened_as: String,
    pub macho: &'a MachO,
    needed_by: Option<usize>,
}

impl<'a> Dyld<'a> {
    pub fn start(system: &'a System<'a>, path: &'a str, macho: &'a MachO) -> Self {
        let root = Image {
            path,
            opened_as: path.into(),
            macho,
            needed_by: None,
        };
        let mut dyld = Self {
            system,
            images: vec![root],
            missing: Vec::new(),
        };
        dyld.load_needs_from(ROOT);
        dyld
    }

    /// Loads a library with its needs, for the root.
    pub fn dlopen(&mut self, name: &'a str) {
        let first_new = self.images.len();
        self.load(ROOT, name);
        self.load_needs_from(first_new);
    }

    fn load_needs_from(&mut self, mut needer: usize) {
        while needer < self.images.len() {
            let macho = self.images[needer].macho;
            for name in &macho.needed {
                self.load(needer, name);
            }
            needer += 1;
        }
    }

    fn load(&mut self, needer: usize, name: &'a str) {
        let has_name = |image: &Image| image.macho.install_name.as_deref() == Some(name);
        if self.images.iter().any(has_name) || self.system.host_supplies(path::file_name(name)) {
            return;
        }

        let places = self.places(needer, name);
        if let Some(found) = places.iter().find_map(|place| self.open(place, needer)) {
            if !self.images.iter().any(|image| image.path == found.path) {
                self.images.push(found);
            }
        } else if !comes_with_macos(name, &places) {
            self.missing.push(MissingLibrary {
                needed_by: needer,
                name,
                searched: places,
            });
        }
    }

    /// The library at `place`, if it has code for one of the root's processors.
    fn open(&self, place: &str, needer: usize) -> Option<Image<'a>> {
        let file = self.system.open(place)?;
        let macho = file.facts.macho()?;
        let root = self.images[ROOT].macho;
        if !root.machines.iter().any(|machine| macho.runs_on(machine)) {
            return None;
        }
        Some(Image {
            path: file.path,
            opened_as: place.into(),
            macho,
            needed_by: Some(needer),
        })
    }

    fn places(&self, needer: usize, name: &str) -> Vec<String> {
        let mut places = Vec::new();
        for folder in &self.system.options.library_path {
            places.push(path::join(folder, path::file_name(name)));
        }

        let below_rpath = match name.strip_prefix("@rpath/") {
            Some(below) => below,
            None if !name.contains('/') => name,
            None => {
                places.push(self.expand(name, &self.images[needer]));
                return places;
            }
        };
        for folder in self.rpaths(needer).take(MAX_FOLDERS) {
            places.push(path::join(&folder, below_rpath));
        }
        places
    }

    /// An image's own rpaths, and then those that it inherits.
    fn rpaths(&self, index: usize) -> impl Iterator<Item = String> {
        self.lineage(index).flat_map(move |owner| {
            let rpaths = owner.macho.rpaths.iter();
            rpaths.map(move |rpath| self.expand(rpath, owner))
        })
    }

    /// Replaces `@loader_path` or `@executable_path` at the start of a path that `owner` names.
    fn expand(&self, text: &str, owner: &Image) -> String {
        if let Some(rest) = text.strip_prefix("@loader_path") {
            path::join(path::parent(owner.path), rest)
        } else if let Some(rest) = text.strip_prefix("@executable_path") {
            path::join(path::parent(self.images[ROOT].path), rest)
        } else {
            text.into()
        }
    }

    /// An image, then the one that needed it, and so on to the root.
    fn lineage(&self, index: usize) -> impl Iterator<Item = &Image<'a>> {
        std::iter::successors(Some(&self.images[index]), |image| {
            image.needed_by.map(|needer| &self.images[needer])
        })
    }

    /// The paths from the root to an image.
    pub fn chain(&self, index: usize) -> Vec<String> {
        let mut chain: Vec<_> = self
            .lineage(index)
            .map(|image| image.path.to_owned())
            .collect();
        chain.reverse();
        chain
    }
}

/// Swift's libraries are named through `@rpath`, and count where that leads into the system.
fn comes_with_macos(name: &str, places: &[String]) -> bool {
    let is_swift = name.starts_with("@rpath/libswift");
    is_system_path(name) || (is_swift && places.iter().any(|place| is_system_path(place)))
}

/// macOS keeps its own libraries in a cache, under these paths.
fn is_system_path(path: &str) -> bool {
    path.starts_with("/usr/lib/") || path.starts_with("/System/")
}
