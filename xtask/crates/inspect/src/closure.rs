//! The part of a tree that one library needs.

use std::collections::BTreeSet;

use dunnage_store::{Kind, Result, Tree, bad_input, path};

use crate::facts::Format;
use crate::loader::{Dyld, Process, System};
use crate::{CheckOptions, Facts, gpu};

/// The files and links that the library or program at `root` needs from `tree`, itself included: its libraries, those
/// that they are declared to open, and the data of rocBLAS and hipBLASLt. What the tree lacks is left for `check`.
pub fn closure(tree: &Tree<Facts>, root: &str, options: &CheckOptions) -> Result<BTreeSet<String>> {
    let (real, _) = tree
        .resolve(root)
        .ok_or_else(|| bad_input!("there is no {root} to take the closure of"))?;
    // A vendor's libraries often leave it to a launcher to find their siblings, which are needed all the same.
    let mut options = options.clone();
    options.library_path.push(path::parent(real).into());
    let system = System::new(tree, &options);

    let mut opened = vec![root.to_owned()];
    match system.open(real).and_then(|file| file.facts.format()) {
        Some(Format::Elf(elf)) => opened.extend(opened_by(Process::start(&system, real, elf))),
        Some(Format::MachO(macho)) => opened.extend(
            Dyld::start(&system, real, macho)
                .images
                .into_iter()
                .map(|i| i.opened_as),
        ),
        Some(Format::Unreadable(trouble)) => return Err(bad_input!("{root} {trouble}")),
        _ => {
            return Err(bad_input!(
                "{root} is neither a library nor a program, so it has no closure"
            ));
        }
    }
    let mut paths = BTreeSet::new();
    for file in &opened {
        take(tree, file, &mut paths);
        let data = system.open(file).and_then(|file| {
            gpu::data_of(tree, file.path, file.facts, |name| options.variable(name))
        });
        for data in data.iter().filter(|data| !data.files.is_empty()) {
            data.files
                .iter()
                .copied()
                .chain([&*data.folder])
                .for_each(|file| take(tree, file, &mut paths));
        }
    }
    Ok(paths)
}

/// Every path that the loader opens, under each name that it is asked for.
fn opened_by(mut process: Process) -> Vec<String> {
    let (system, mut next) = (process.system, 0);
    while let Some(opener) = process.objects.get(next).map(|object| object.path) {
        for declared in &system.options.dlopen {
            if system
                .open(&declared.by)
                .is_some_and(|by| by.path == opener)
            {
                process.dlopen(next, &declared.library);
            }
        }
        next += 1;
    }
    let is_the_hosts = |soname: &str| system.host_supplies(soname);
    let is_taken = |index: usize| {
        index == 0
            || !process
                .lineage(index)
                .any(|o| o.needed_by.is_some() && o.elf.soname.as_deref().is_some_and(is_the_hosts))
    };
    let mut opened = Vec::new();
    for (_, object) in process
        .objects
        .iter()
        .enumerate()
        .filter(|(index, _)| is_taken(*index))
    {
        // Others will ask for the root by its SONAME, and a library may have been asked for by several names.
        let names = process
            .names
            .keys()
            .map(|name| path::join(path::parent(&object.opened_as), name));
        opened.extend(names.filter(|alias| {
            system
                .open(alias)
                .is_some_and(|file| file.path == object.path)
        }));
        opened.push(system.absolute(&object.opened_as));
    }
    opened
}

/// Adds the file that `to` leads to, and every link on the way.
fn take(tree: &Tree<Facts>, to: &str, paths: &mut BTreeSet<String>) {
    let mut folder = String::from("/");
    for name in path::names(to) {
        let step = path::join(&folder, name);
        match tree.get(&step).map(|entry| &entry.kind) {
            Some(Kind::Link(target)) if paths.insert(step.clone()) => {
                take(
                    tree,
                    &if target.starts_with('/') {
                        target.clone()
                    } else {
                        path::join(&folder, target)
                    },
                    paths,
                );
            }
            Some(Kind::File(_)) => _ = paths.insert(step.clone()),
            _ => {}
        }
        folder = tree.locate(&step).unwrap_or(step);
    }
}
