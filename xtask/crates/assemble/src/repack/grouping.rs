//! Decides which files of an image stay together. A file's group follows from its own package or
//! path, and never from a version, so that the next release is grouped alike.

use std::collections::{HashMap, HashSet};

use dunnage_inspect::{Package, PackageKind, Packages};
use dunnage_oci::Image;
use dunnage_store::{Entry, Tree, path, progress};

use super::spool::File;
use super::times::KeptTimes;
use crate::checking::{program_of, setting};
use crate::layering::{Group, Groups, LARGE};

/// Small files of no package are grouped by this much of their folder: `/usr/lib/demo`.
const FOLDER_DEPTH: usize = 3;
const NODE_MODULES: &str = "/node_modules/";
/// The folder of uv's cache in which each wheel has a name that is drawn at random.
const UV_ARCHIVES: &str = "/uv/archive-v";

struct Grouper<'a> {
    packages: &'a Packages<'a>,
    large_packages: HashSet<&'a Package>,
    times: &'a KeptTimes,
    working_folder: Option<&'a str>,
    front: HashSet<&'a str>,
}

pub(super) fn groups(image: &Image, files: &Tree<File>, times: &KeptTimes) -> Groups {
    let packages = Packages::of(files, File::facts);
    let working_folder = setting(image, "WorkingDir").and_then(|it| files.resolve(it));
    let working_folder = working_folder.map(|(folder, _)| folder);
    let grouper = Grouper {
        packages: &packages,
        large_packages: large_packages(files, &packages),
        times,
        working_folder,
        front: front(image, files, &packages, working_folder),
    };

    let deciding_names = deciding_names(files, &packages);
    let mut groups = Groups::new();
    for (name, entry) in files.iter().filter(|(_, entry)| !entry.is_folder()) {
        let deciding = entry.as_file().map_or(name, |file| deciding_names[file]);
        groups.insert(name.into(), grouper.groups_of(deciding, entry));
    }

    let is_linked_to_package = |file| packages.owner(deciding_names[file]).is_some();
    let mut in_uv_cache = files.files().filter(|(name, _)| name.contains(UV_ARCHIVES));
    if in_uv_cache.any(|(_, file)| is_linked_to_package(file)) {
        progress::note(
            "warning: packages are hard-linked into uv's cache, whose names differ in every \
             build, so no release will share their layers; build with UV_NO_CACHE=1",
        );
    }
    groups
}

/// The names of one file must share a layer. The name that a package owns decides which.
fn deciding_names<'a>(files: &'a Tree<File>, packages: &Packages) -> HashMap<&'a File, &'a str> {
    let mut deciding_names = HashMap::new();
    for (name, file) in files.files() {
        let deciding = deciding_names.entry(file).or_insert(name);
        if packages.owner(deciding).is_none() && packages.owner(name).is_some() {
            *deciding = name;
        }
    }
    deciding_names
}

/// Bytecode is not counted, since how much of it there is depends on what the build has run.
fn large_packages<'a>(files: &Tree<File>, packages: &'a Packages) -> HashSet<&'a Package> {
    let mut sizes: HashMap<&Package, u64> = HashMap::new();
    for (name, file) in files.files().filter(|(name, _)| !name.ends_with(".pyc")) {
        for package in packages.owners(name) {
            *sizes.entry(package).or_default() += file.content().size;
        }
    }
    sizes.retain(|_, size| *size >= LARGE);
    sizes.into_keys().collect()
}

/// The program that the image starts, and what is in its working folder if that is little. Files of
/// packages are no part of it.
fn front<'a>(
    image: &Image,
    files: &'a Tree<File>,
    packages: &Packages,
    working_folder: Option<&str>,
) -> HashSet<&'a str> {
    let is_own = |name: &str| packages.owner(name).is_none() && !name.contains(NODE_MODULES);
    let inside = working_folder.into_iter().flat_map(|it| files.inside(it));
    let own: Vec<_> = inside.filter(|(name, _)| is_own(name)).collect();

    let mut front = HashSet::new();
    if own.iter().map(|(_, entry)| size_of(entry)).sum::<u64>() < LARGE {
        front.extend(own.iter().map(|(name, _)| *name));
    }
    let program = image.program().and_then(|it| program_of(image, files, &it));
    front.extend(program.filter(|name| is_own(name)));
    front
}

fn size_of(entry: &Entry<File>) -> u64 {
    entry.as_file().map_or(0, |file| file.content().size)
}

impl Grouper<'_> {
    fn groups_of(&self, name: &str, entry: &Entry<File>) -> Vec<Group> {
        let is_dated = entry.as_file().is_some_and(|it| self.times.dates(it));
        if self.packages.owner(name).is_some() {
            let owners = self.packages.owners(name);
            return owners
                .map(|it| self.of_package(it, name, is_dated))
                .collect();
        }

        let group = if self.front.contains(name) {
            Group::Front
        } else if size_of(entry) >= LARGE {
            named(name, path::file_name(name))
        } else if is_dated {
            Group::Dated(self.folder_of(name).into())
        } else {
            named(self.folder_of(name), "")
        };
        vec![group]
    }

    fn of_package(&self, package: &Package, file: &str, is_dated: bool) -> Group {
        let name = match &*package.location {
            "/" => package.name.clone(),
            location => format!("{} in {location}", package.name),
        };
        // Which sources have bytecode can differ between builds, and must not move a large layer.
        let is_python = file.ends_with(".py") || file.ends_with(".pyc");
        let is_set_apart = is_python && self.large_packages.contains(package);

        match package.kind {
            // pip and uv give every source the time of its installation.
            PackageKind::Python if is_set_apart || is_dated => Group::Dated(name.into()),
            // conda does so only to those in which it rewrites the prefix.
            PackageKind::Conda if is_set_apart => named(&format!("Python files of {name}"), ""),
            _ => named(&name, &package.name),
        }
    }

    /// The folder that a small file of no package goes with.
    fn folder_of<'n>(&self, name: &'n str) -> &'n str {
        let folder = path::parent(name);
        let in_working_folder = self
            .working_folder
            .filter(|it| path::strip(folder, it).is_some());
        let depth = match (name.split_once(NODE_MODULES), in_working_folder) {
            (Some((above, module)), _) => {
                depth_of(above) + 2 + usize::from(module.starts_with('@'))
            }
            (None, Some(working_folder)) => FOLDER_DEPTH.max(depth_of(working_folder) + 1),
            (None, None) => FOLDER_DEPTH,
        };
        let end = folder.match_indices('/').nth(depth);
        end.map_or(folder, |(slash, _)| &folder[..slash])
    }
}

fn depth_of(folder: &str) -> usize {
    path::names(folder).count()
}

fn named(name: &str, short_name: &str) -> Group {
    Group::Package {
        name: name.into(),
        is_from_nvidia: dunnage_steps::Package::has_nvidia_name(short_name),
    }
}
