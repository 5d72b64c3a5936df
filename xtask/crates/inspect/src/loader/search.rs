//! Where a loader looks for a library, and in what order.

use std::cmp::Reverse;

use dunnage_store::path;

use super::hwcaps::{BASELINE, level_of_copy};
use super::process::{Object, Process};
use super::{LOADER_CACHE, MAX_FOLDERS, ROOT};
use crate::facts::{Elf, Format};

/// For a tree that has no glibc loader, or one whose folders cannot be read.
const USUAL_FOLDERS: [&str; 4] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"];

/// For musl without a path file.
const MUSL_FOLDERS: &str = "/lib:/usr/local/lib:/usr/lib";

/// Linux opens no path that is longer.
const PATH_MAX: usize = 4096;

/// One step of a search.
pub(super) struct Place {
    /// `None` where the step is the cache, and it has nothing to offer.
    pub path: Option<String>,
    pub description: String,
}

/// The steps of the search for one library.
struct Places<'n> {
    library: &'n str,
    /// What is tried inside each folder, before the folder itself.
    subfolders: Vec<String>,
    list: Vec<Place>,
}

impl Places<'_> {
    /// `setting` names where the folders come from, such as `RPATH`.
    fn add(&mut self, setting: &str, folders: impl IntoIterator<Item = impl AsRef<str>>) {
        let room = MAX_FOLDERS.saturating_sub(self.list.len() / (1 + self.subfolders.len()));
        for folder in folders.into_iter().take(room) {
            let folder = match folder.as_ref() {
                "" => ".",
                folder => folder,
            };
            let place_in = |folder: &str| Place {
                path: Some(path::join(folder, self.library)),
                description: format!("{folder} ({setting})"),
            };
            for subfolder in &self.subfolders {
                self.list.push(place_in(&path::join(folder, subfolder)));
            }
            self.list.push(place_in(folder));
        }
    }
}

impl Process<'_> {
    /// Where the loader looks for a library that the object numbered `needer` asks for, on a
    /// processor of `level`.
    pub(super) fn places(&self, needer: usize, library: &str, level: u8) -> Vec<Place> {
        if library.contains('/') {
            let path = if self.is_musl() {
                library.into()
            } else {
                self.expand(library, &self.objects[needer])
            };
            return vec![Place {
                path: Some(path.clone()),
                description: path,
            }];
        }

        let mut places = Places {
            library,
            subfolders: self.subfolders(library, level),
            list: Vec::new(),
        };
        if self.is_musl() {
            self.add_musl_places(needer, &mut places);
        } else {
            self.add_glibc_search_paths(needer, &mut places);
            self.add_glibc_system_places(self.objects[needer].elf, level, &mut places);
        }
        places.list
    }

    /// The first part of the order of ld.so(8): what the files and the environment ask for.
    fn add_glibc_search_paths(&self, needer: usize, places: &mut Places) {
        let root = &self.objects[ROOT];
        let object = &self.objects[needer];
        let mut add = |setting: &str, list: &str, separators: &[char], owner: &Object| {
            if !list.is_empty() {
                let folders = list
                    .split(separators)
                    .filter(|folder| self.trusts(folder, owner));
                places.add(setting, folders.map(|folder| self.expand(folder, owner)));
            }
        };

        // RPATH is inherited and RUNPATH is not. An object that has both has only its RUNPATH.
        if object.elf.runpath.is_none() {
            for owner in self.lineage(needer) {
                if owner.elf.runpath.is_none()
                    && let Some(list) = &owner.elf.rpath
                {
                    add("RPATH", list, &[':'], owner);
                }
            }
        }
        for list in self.library_path() {
            add("library path", list, &[':'], root);
        }
        if let Some(list) = self.variable("LD_LIBRARY_PATH") {
            add("LD_LIBRARY_PATH", list, &[':', ';'], root);
        }
        if let Some(list) = &object.elf.runpath {
            add("RUNPATH", list, &[':'], object);
        }
    }

    /// A launcher passes these in `LD_LIBRARY_PATH`, which the secure mode ignores.
    fn library_path(&self) -> &[String] {
        if self.conditions.is_secure {
            return &[];
        }
        match &self.system.options.library_path[..] {
            [] => &self.conditions.assumed_path,
            declared => declared,
        }
    }

    /// In its secure mode, glibc takes `$ORIGIN` only at the start of a folder. In the program
    /// itself, it must also lead into a default folder.
    fn trusts(&self, folder: &str, owner: &Object) -> bool {
        if !self.conditions.is_secure || !names_origin(folder) {
            return true;
        }
        let Some((token, rest)) = folder.strip_prefix('$').map(split_token) else {
            return false;
        };
        let is_whole_name = rest.is_empty() || rest.starts_with('/');
        if token != "ORIGIN" || !is_whole_name || names_origin(rest) {
            return false;
        }
        if owner.needed_by.is_some() {
            return true;
        }

        let expanded = self.expand(folder, owner);
        let mut names = Vec::new();
        for name in path::names(&expanded) {
            if name == ".." {
                names.pop();
            } else {
                names.push(name);
            }
        }
        let is_inside = |default: &&str| names.starts_with(&Vec::from_iter(path::names(default)));
        self.default_folders().iter().any(is_inside)
    }

    /// The rest of that order: the cache, and then the default folders.
    fn add_glibc_system_places(&self, needer: &Elf, level: u8, places: &mut Places) {
        let defaults = self.default_folders();

        if !self.system.loader_cache.is_empty() && self.denial(LOADER_CACHE).is_none() {
            let mut cached = self.cached_path(places.library, needer, level);
            if needer.shuns_default_folders {
                let is_inside = |file, folder: &&str| path::strip(file, folder).is_some();
                cached = cached.filter(|file| !defaults.iter().any(|it| is_inside(file, it)));
            }
            places.list.push(Place {
                path: cached.map(String::from),
                description: LOADER_CACHE.into(),
            });
        }

        if !needer.shuns_default_folders {
            places.add("default", defaults);
        }
    }

    /// Of the paths in the cache that are not known to be for another machine, the first for the
    /// highest level that the processor has.
    fn cached_path(&self, library: &str, needer: &Elf, level: u8) -> Option<&str> {
        let level_of = |path: &str| level_of_copy(path).unwrap_or(BASELINE);
        let fits = |path: &&str| {
            let binary = self.system.open_binary(path);
            level_of(path) <= level && binary.is_none_or(|it| it.elf.machine == needer.machine)
        };
        let paths = self.system.loader_cache.get(library)?.iter().copied();
        paths
            .filter(fits)
            .min_by_key(|path| Reverse(level_of(path)))
    }

    fn default_folders(&self) -> Vec<&str> {
        if let Some(path) = self.loader.path
            && let Some(loader) = self.system.open_binary(path)
            && loader.elf.is_glibc_loader()
        {
            let folders = &loader.elf.default_folders;
            return folders.iter().map(String::as_str).collect();
        }
        USUAL_FOLDERS.into()
    }

    /// Replaces `$ORIGIN`, `$LIB` and `$PLATFORM` in a folder that `owner` names.
    fn expand(&self, text: &str, owner: &Object) -> String {
        let mut pieces = text.split('$');
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            if expanded.len() > PATH_MAX {
                break;
            }
            let (token, rest) = split_token(piece);
            match self.value_of_token(token, owner) {
                Some(value) => expanded.extend([&value, rest]),
                None => expanded.extend(["$", piece]),
            }
        }
        expanded
    }

    fn value_of_token(&self, token: &str, owner: &Object) -> Option<String> {
        match token {
            "ORIGIN" => Some(path::parent(&self.system.absolute(&owner.opened_as)).into()),
            // Such as `lib64` or `lib/x86_64-linux-gnu`: the end of the first default folder.
            "LIB" => {
                let first = self.default_folders()[0];
                let start = first.rfind("/lib").map_or(0, |slash| slash + 1);
                Some(first[start..].into())
            }
            "PLATFORM" if owner.elf.machine == "arm64" => Some("aarch64".into()),
            "PLATFORM" => Some("x86_64".into()),
            _ => None,
        }
    }

    /// musl tries the environment first, treats RUNPATH as an RPATH, and has a text file in place
    /// of a cache.
    fn add_musl_places(&self, needer: usize, places: &mut Places) {
        for list in self.library_path() {
            places.add("library path", musl_folders(list));
        }
        if let Some(list) = self.variable("LD_LIBRARY_PATH") {
            places.add("LD_LIBRARY_PATH", musl_folders(list));
        }

        for owner in self.lineage(needer) {
            if let Some(list) = owner.elf.runpath.as_ref().or(owner.elf.rpath.as_ref())
                && musl_can_expand(list)
                && !(self.conditions.is_secure && owner.needed_by.is_none() && names_origin(list))
            {
                let folders = musl_folders(list).map(|folder| self.expand(folder, owner));
                places.add("RPATH", folders);
            }
        }

        let path_file = musl_path_file(self.loader.path.unwrap_or_default());
        match self.system.format_at(&path_file) {
            Some(Format::LoaderSettings(list)) => places.add(&path_file, musl_folders(list)),
            _ => places.add("default", musl_folders(MUSL_FOLDERS)),
        }
    }
}

/// Splits what follows a `$`, such as `ORIGIN/lib` or `{ORIGIN}/lib`, into the name and the rest.
fn split_token(text: &str) -> (&str, &str) {
    if let Some(braced) = text.strip_prefix('{')
        && let Some((token, rest)) = braced.split_once('}')
    {
        return (token, rest);
    }
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    text.split_at(end.unwrap_or(text.len()))
}

fn names_origin(text: &str) -> bool {
    text.contains("$ORIGIN") || text.contains("${ORIGIN}")
}

fn musl_folders(list: &str) -> impl Iterator<Item = &str> {
    list.split([':', '\n']).filter(|folder| !folder.is_empty())
}

/// musl knows only `$ORIGIN`, and ignores the whole of a list that has any other variable.
fn musl_can_expand(list: &str) -> bool {
    list.split('$')
        .skip(1)
        .all(|rest| rest.starts_with("ORIGIN") || rest.starts_with("{ORIGIN}"))
}

/// `/etc/ld-musl-x86_64.path` for the loader `/lib/ld-musl-x86_64.so.1`.
fn musl_path_file(loader: &str) -> String {
    let prefix = path::parent(path::parent(loader));
    let name = path::file_name(loader).trim_end_matches(".so.1");
    path::join(prefix, &format!("etc/{name}.path"))
}
