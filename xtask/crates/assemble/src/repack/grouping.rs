//! Decides which files of an image stay together. A file's group follows from its own package or
//! path, and never from a version, so that the next release is grouped alike.

use std::collections::{HashMap, HashSet};

use dunnage_inspect::{Package, PackageKind, Packages};
use dunnage_oci::Image;
use dunnage_store::{Entry, Tree, path};

use super::bytecode::DatedSources;
use super::spool::File;
use crate::checking::{program_of, setting};
use crate::layering::{Group, Groups, LARGE};

/// Small files of no package are grouped by this much of their folder: `/usr/lib/ollama`.
const FOLDER_DEPTH: usize = 3;

struct Grouper<'a> {
    packages: Packages<'a>,
    dated: &'a DatedSources,
    front: HashSet<&'a str>,
}

pub(super) fn groups(image: &Image, files: &Tree<File>, dated: &DatedSources) -> Groups {
    let packages = Packages::of(files, File::facts);
    let grouper = Grouper {
        front: front(image, files, &packages),
        packages,
        dated,
    };

    // The names of one file must share a layer. The name that a package owns decides which.
    let mut deciding_names: HashMap<&File, &str> = HashMap::new();
    let is_owned = |name| grouper.packages.owner(name).is_some();
    for (name, file) in files.files() {
        let deciding = deciding_names.entry(file).or_insert(name);
        if !is_owned(*deciding) && is_owned(name) {
            *deciding = name;
        }
    }

    let mut groups = Groups::new();
    for (name, entry) in files.iter().filter(|(_, entry)| !entry.is_folder()) {
        let deciding = entry.as_file().map_or(name, |file| deciding_names[file]);
        groups.insert(name.into(), grouper.groups_of(deciding, entry));
    }
    groups
}

/// The program that the image starts, and what is in its working folder if that is little. Files of
/// packages are no part of it.
fn front<'a>(image: &Image, files: &'a Tree<File>, packages: &Packages) -> HashSet<&'a str> {
    let mut front = HashSet::new();
    let working_folder = setting(image, "WorkingDir").and_then(|it| files.resolve(it));
    if let Some((folder, _)) = working_folder {
        let inside = files.inside(folder);
        let own: Vec<_> = inside
            .filter(|(name, _)| packages.owner(name).is_none())
            .collect();
        if own.iter().map(|(_, entry)| size_of(entry)).sum::<u64>() < LARGE {
            front.extend(own.iter().map(|(name, _)| *name));
        }
    }

    let program = image.program().and_then(|it| program_of(image, files, &it));
    front.extend(program.filter(|name| packages.owner(name).is_none()));
    front
}

fn size_of(entry: &Entry<File>) -> u64 {
    entry.as_file().map_or(0, |file| file.content().size)
}

impl Grouper<'_> {
    fn groups_of(&self, name: &str, entry: &Entry<File>) -> Vec<Group> {
        let is_dated = entry.as_file().is_some_and(|it| self.dated.includes(it));
        if self.packages.owner(name).is_some() {
            let owners = self.packages.owners(name);
            return owners.map(|it| of_package(it, is_dated)).collect();
        }

        let group = if self.front.contains(name) {
            Group::Front
        } else if is_dated {
            Group::Dated(folder_of(name).into())
        } else if size_of(entry) >= LARGE {
            named(name, path::file_name(name))
        } else {
            named(&folder_of(name), "")
        };
        vec![group]
    }
}

fn of_package(package: &Package, is_dated: bool) -> Group {
    let name = match &*package.location {
        "/" => package.name.clone(),
        location => format!("{} in {location}", package.name),
    };
    // pip and uv give a source the time of its installation. The others take it from the package.
    match is_dated && package.kind == PackageKind::Python {
        true => Group::Dated(name.into()),
        false => named(&name, &package.name),
    }
}

fn named(name: &str, short_name: &str) -> Group {
    Group::Package {
        name: name.into(),
        is_from_nvidia: dunnage_steps::Package::has_nvidia_name(short_name),
    }
}

fn folder_of(name: &str) -> String {
    let names = path::names(path::parent(name)).take(FOLDER_DEPTH);
    format!("/{}", names.collect::<Vec<_>>().join("/"))
}
