//! Where a loader looks for a library, and in what order.

use dunnage_store::path;

use super::process::{Object, Process};
use crate::facts::Format;

/// One step of a search.
pub(super) struct Place {
    /// The cache may have nothing to offer.
    pub path: Option<String>,
    pub description: String,
}

/// For a tree that has no loader, or one whose folders cannot be read.
const USUAL_FOLDERS: [&str; 4] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"];
const MUSL_FOLDERS: &str = "/lib:/usr/local/lib:/usr/lib";

/// Real search paths have a few dozen folders at most.
const MAX_FOLDERS: usize = 512;

struct Places<'n> {
    name: &'n str,
    list: Vec<Place>,
}

impl Places<'_> {
    fn add(&mut self, source: &str, folders: impl IntoIterator<Item = impl AsRef<str>>) {
        for folder in folders
            .into_iter()
            .take(MAX_FOLDERS.saturating_sub(self.list.len()))
        {
            let folder = Some(folder.as_ref())
                .filter(|folder| !folder.is_empty())
                .unwrap_or(".");
            self.list.push(Place {
                path: Some(path::join(folder, self.name)),
                description: format!("{folder} ({source})"),
            });
        }
    }
}

impl Process<'_> {
    pub(super) fn places(&self, by: usize, name: &str) -> Vec<Place> {
        if name.contains('/') {
            let path = if self.loader.is_musl {
                name.into()
            } else {
                self.expand(name, &self.objects[by])
            };
            return vec![Place {
                path: Some(path.clone()),
                description: path,
            }];
        }
        let mut places = Places {
            name,
            list: Vec::new(),
        };
        if self.loader.is_musl {
            self.musl_places(by, &mut places)
        } else {
            self.glibc_places(by, &mut places)
        }
        places.list
    }

    /// The order of ld.so(8).
    fn glibc_places(&self, by: usize, places: &mut Places) {
        let (needer, options) = (&self.objects[by], self.system.options);
        let mut add = |source: &str, list: Option<&str>, separators: &[char], owner: &Object| {
            let folders = list
                .filter(|list| !list.is_empty())
                .into_iter()
                .flat_map(|list| list.split(separators));
            places.add(source, folders.map(|folder| self.expand(folder, owner)));
        };
        // RPATH is inherited and RUNPATH is not. An object that has both has only its RUNPATH.
        if needer.elf.runpath.is_none() {
            for owner in self.lineage(by).filter(|owner| owner.elf.runpath.is_none()) {
                add("RPATH", owner.elf.rpath.as_deref(), &[':'], owner);
            }
        }
        options
            .library_path
            .iter()
            .for_each(|folder| add("library path", Some(folder), &[':'], &self.objects[0]));
        add(
            "LD_LIBRARY_PATH",
            options.variable("LD_LIBRARY_PATH"),
            &[':', ';'],
            &self.objects[0],
        );
        add("RUNPATH", needer.elf.runpath.as_deref(), &[':'], needer);

        let defaults = self.default_folders();
        let is_shunned = |file: &str| {
            needer.elf.shuns_default_folders
                && defaults.iter().any(|f| path::strip(file, f).is_some())
        };
        if !self.system.cache.is_empty() {
            let fits = |file: &&str| {
                let elf = self.system.open(file).and_then(|file| file.facts.elf());
                elf.is_none_or(|elf| elf.machine == needer.elf.machine)
            };
            let cached = self
                .system
                .cache
                .get(places.name)
                .and_then(|files| files.iter().copied().find(fits));
            let path = cached.filter(|file| !is_shunned(file)).map(String::from);
            places.list.push(Place {
                path,
                description: "/etc/ld.so.cache".into(),
            });
        }
        if !needer.elf.shuns_default_folders {
            places.add("default", defaults);
        }
    }

    fn default_folders(&self) -> Vec<&str> {
        let loader = self
            .loader
            .path
            .and_then(|path| self.system.open(path)?.facts.elf());
        match loader
            .map(|loader| &loader.default_folders)
            .filter(|folders| !folders.is_empty())
        {
            Some(folders) => folders.iter().map(String::as_str).collect(),
            None => USUAL_FOLDERS.into(),
        }
    }

    /// Replaces `$ORIGIN`, `$LIB` and `$PLATFORM`.
    fn expand(&self, text: &str, owner: &Object) -> String {
        let mut pieces = text.split('$');
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (name, rest) = match piece
                .strip_prefix('{')
                .and_then(|braced| braced.split_once('}'))
            {
                Some(braced) => braced,
                None => piece.split_at(
                    piece
                        .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
                        .unwrap_or(piece.len()),
                ),
            };
            match name {
                // No path is this long, so there is no use in making it longer.
                _ if expanded.len() > 4096 => break,
                "ORIGIN" => {
                    expanded.extend([path::parent(&self.system.absolute(&owner.opened_as)), rest])
                }
                "LIB" => {
                    let first = self.default_folders()[0];
                    expanded.extend([
                        &first[first.rfind("/lib").map_or(0, |slash| slash + 1)..],
                        rest,
                    ]);
                }
                "PLATFORM" => expanded.extend([
                    if owner.elf.machine == "arm64" {
                        "aarch64"
                    } else {
                        "x86_64"
                    },
                    rest,
                ]),
                _ => expanded.extend(["$", piece]),
            }
        }
        expanded
    }

    /// musl tries the environment first, treats RUNPATH as an RPATH, and has a text file in place of a cache.
    fn musl_places(&self, by: usize, places: &mut Places) {
        fn folders(list: &str) -> impl Iterator<Item = &str> {
            list.split([':', '\n']).filter(|folder| !folder.is_empty())
        }
        let options = self.system.options;
        places.add(
            "library path",
            options.library_path.iter().flat_map(|list| folders(list)),
        );
        places.add(
            "LD_LIBRARY_PATH",
            folders(options.variable("LD_LIBRARY_PATH").unwrap_or_default()),
        );
        for owner in self.lineage(by) {
            let list = owner
                .elf
                .runpath
                .as_deref()
                .or(owner.elf.rpath.as_deref())
                .unwrap_or_default();
            // Any other variable spoils the whole list.
            if list
                .split('$')
                .skip(1)
                .all(|rest| rest.starts_with("ORIGIN") || rest.starts_with("{ORIGIN}"))
            {
                places.add(
                    "RPATH",
                    folders(list).map(|folder| self.expand(folder, owner)),
                );
            }
        }
        let loader = self.loader.path.unwrap_or_default();
        let name = path::file_name(loader).trim_end_matches(".so.1");
        let file = path::join(
            path::parent(path::parent(loader)),
            &format!("etc/{name}.path"),
        );
        match self.system.open(&file).and_then(|file| file.facts.format()) {
            Some(Format::MuslPath(list)) => places.add(&file, folders(list)),
            _ => places.add("default", folders(MUSL_FOLDERS)),
        }
    }
}
