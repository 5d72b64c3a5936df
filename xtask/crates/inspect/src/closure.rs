//! The part of a tree that one library needs.

use std::collections::BTreeSet;

use dunnage_store::{Kind, Result, Tree, bad_input, path};

use crate::facts::Format;
use crate::loader::{Binary, Dyld, Process, ROOT, System};
use crate::{CheckOptions, Facts, gpu, lookup};

/// The files and links that the library or program at `root` needs from `tree`, itself included.
///
/// They are its libraries, those that they are declared to open, and the data of rocBLAS and
/// hipBLASLt. What the tree lacks is left for `check` to report.
pub fn closure(tree: &Tree<Facts>, root: &str, options: &CheckOptions) -> Result<BTreeSet<String>> {
    let Some((real_root, _)) = tree.resolve(root) else {
        return Err(bad_input!("there is no {root} to take the closure of"));
    };

    // A vendor's libraries often rely on a launcher to put their folder on the search path.
    let mut options = options.clone();
    options.library_path.push(path::parent(real_root).into());
    let system = System::new(tree, &options);

    let mut opened = vec![root.to_owned()];
    match system.format_at(real_root) {
        Some(Format::Elf(elf)) => {
            let mut process = Process::start(
                &system,
                Binary {
                    path: real_root,
                    elf,
                },
            );
            open_declared_libraries(&mut process);
            opened.extend(opened_paths(&process));
        }
        Some(Format::MachO(macho)) => {
            let dyld = Dyld::start(&system, real_root, macho);
            opened.extend(dyld.images.into_iter().map(|image| image.opened_as));
        }
        Some(Format::Unreadable(trouble)) => return Err(bad_input!("{root} {trouble}")),
        _ => {
            return Err(bad_input!(
                "{root} is neither a library nor a program, so it has no closure"
            ));
        }
    }

    let mut paths = BTreeSet::new();
    for library in &opened {
        add_with_links(tree, library, &mut paths);

        if let Some(file) = system.open(library)
            && let Some(data) = gpu::data_of(tree, file.path, file.facts, &options)
            && !data.files.is_empty()
        {
            for data_file in &data.files {
                add_with_links(tree, data_file, &mut paths);
            }
            add_with_links(tree, &data.folder, &mut paths);
        }
    }
    Ok(paths)
}

/// Opens what each object is declared to open, and then what those are declared to open.
fn open_declared_libraries(process: &mut Process) {
    let system = process.system;
    let mut opener = ROOT;
    while opener < process.objects.len() {
        for declared in system.dlopens_by(process.objects[opener].path) {
            process.dlopen(opener, &declared.library);
        }
        opener += 1;
    }
}

/// Every path that the loader opens, under each name that it is asked for.
fn opened_paths(process: &Process) -> Vec<String> {
    let system = process.system;
    let mut opened = Vec::new();
    for (index, object) in process.objects.iter().enumerate() {
        if is_left_to_the_host(process, index) {
            continue;
        }
        // Others will ask for the root by its SONAME, and a library may have several names.
        for name in process.names.keys() {
            let alias = path::join(path::parent(&object.opened_as), name);
            if system.leads_to(&alias, object.path) {
                opened.push(alias);
            }
        }
        opened.push(system.absolute(&object.opened_as));
    }
    opened
}

/// Whether the host supplies an object, or the library that brought it in. The root is always kept.
fn is_left_to_the_host(process: &Process, index: usize) -> bool {
    process
        .lineage(index)
        .filter(|object| object.needed_by.is_some())
        .filter_map(|object| object.elf.soname.as_deref())
        .any(|soname| process.system.host_supplies(soname))
}

/// Adds the file that `destination` leads to, and every link on the way.
fn add_with_links(tree: &Tree<Facts>, destination: &str, paths: &mut BTreeSet<String>) {
    let mut folder = String::from("/");
    for name in path::names(destination) {
        let step = path::join(&folder, name);
        match tree.get(&step).map(|entry| &entry.kind) {
            // A link is followed only once, which ends a loop of links.
            Some(Kind::Link(target)) if !paths.contains(&step) => {
                paths.insert(step.clone());
                add_with_links(tree, &lookup::absolute(target, &folder), paths);
            }
            Some(Kind::File(_)) => {
                paths.insert(step.clone());
            }
            _ => {}
        }
        folder = tree.locate(&step).unwrap_or(step);
    }
}
