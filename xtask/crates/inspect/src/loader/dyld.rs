//! The loader of macOS, acted out inside a tree.

use dunnage_store::path;

use super::{File, System};
use crate::facts::MachO;

/// A program or library, loaded with all that it needs.
pub(crate) struct Dyld<'a> {
    system: &'a System<'a>,
    /// The first is the root.
    pub images: Vec<Image<'a>>,
    /// Who needs what, and where it was looked for.
    pub missing: Vec<(usize, &'a str, Vec<String>)>,
}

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
        dyld.load_needs(0);
        dyld
    }

    pub fn dlopen(&mut self, name: &'a str) {
        let loaded = self.images.len();
        self.load(0, name);
        self.load_needs(loaded);
    }

    fn load_needs(&mut self, mut next: usize) {
        while let Some(macho) = self.images.get(next).map(|image| image.macho) {
            macho.needed.iter().for_each(|name| self.load(next, name));
            next += 1;
        }
    }

    fn load(&mut self, by: usize, name: &'a str) {
        let is_loaded = self
            .images
            .iter()
            .any(|image| image.macho.install_name.as_deref() == Some(name));
        if is_loaded || self.system.host_supplies(path::file_name(name)) {
            return;
        }
        let places = self.places(by, name);
        let fits = |file: File<'a>| {
            let shares_machine = |macho: &&MachO| {
                macho
                    .machines
                    .iter()
                    .any(|m| self.images[0].macho.machines.contains(m))
            };
            Some((file.path, file.facts.macho().filter(shares_machine)?))
        };
        match places
            .iter()
            .find_map(|place| Some((place.clone(), fits(self.system.open(place)?)?)))
        {
            Some((_, (path, _))) if self.images.iter().any(|image| image.path == path) => {}
            Some((opened_as, (path, macho))) => self.images.push(Image {
                path,
                opened_as,
                macho,
                needed_by: Some(by),
            }),
            None if is_the_systems(name) => {}
            None if name.starts_with("@rpath/libswift")
                && places.iter().any(|place| is_the_systems(place)) => {}
            None => self.missing.push((by, name, places)),
        }
    }

    fn places(&self, by: usize, name: &str) -> Vec<String> {
        let expand = |text: &str, owner: &Image| {
            let from = |token: &str, image: &Image| {
                Some(path::join(
                    path::parent(image.path),
                    text.strip_prefix(token)?,
                ))
            };
            from("@loader_path", owner)
                .or_else(|| from("@executable_path", &self.images[0]))
                .unwrap_or(text.into())
        };
        let declared = self
            .system
            .options
            .library_path
            .iter()
            .map(|folder| path::join(folder, path::file_name(name)));
        let mut places: Vec<_> = declared.collect();
        let relative = name.strip_prefix("@rpath/");
        if relative.is_some() || !name.contains('/') {
            let rpaths = self
                .lineage(by)
                .flat_map(|owner| owner.macho.rpaths.iter().map(move |rpath| (rpath, owner)));
            places.extend(
                rpaths.take(512).map(|(rpath, owner)| {
                    path::join(&expand(rpath, owner), relative.unwrap_or(name))
                }),
            );
        } else {
            places.push(expand(name, &self.images[by]));
        }
        places
    }

    fn lineage(&self, index: usize) -> impl Iterator<Item = &Image<'a>> {
        std::iter::successors(Some(&self.images[index]), |image| {
            image.needed_by.map(|by| &self.images[by])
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

/// macOS keeps its own libraries in a cache, under these paths.
fn is_the_systems(library: &str) -> bool {
    library.starts_with("/usr/lib/") || library.starts_with("/System/")
}
