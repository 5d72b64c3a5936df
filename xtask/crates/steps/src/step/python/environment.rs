//! Joins installed packages into one virtual environment.

use dunnage_store::{Content, Entry, Error, Result, Store, Tree, bad_input, path};

use super::inputs::OwnPackage;
use super::install::Installed;
use super::{Install, bytecode, normalize_name};
use crate::Package;

pub(super) fn join(
    store: &Store,
    install: &Install,
    mut installed: Vec<Installed>,
) -> Result<(Tree, Vec<Package>)> {
    let preferred: Vec<_> = install
        .table
        .prefer
        .iter()
        .map(|it| normalize_name(it))
        .collect();
    let rank = |name: &String| preferred.iter().position(|it| it == name);
    installed.sort_by_key(|it| rank(&it.package.name).unwrap_or(usize::MAX));

    let mut tree = empty_environment(store, install)?;
    let mut packages: Vec<Package> = Vec::new();
    for one in installed {
        let mut package = one.package;
        let own = with_bytecode(one.files, &one.bytecode, &tree, install);
        for (place, entry) in own.into_iter().filter(|(_, entry)| !entry.is_folder()) {
            let is_free = tree.get(&place).is_none() && !is_blocked(&tree, &place);
            if is_free {
                tree.insert(place.clone(), entry);
            } else if tree.get(&place).and_then(Entry::as_file) != entry.as_file() {
                let holder = holder_of(&packages, &place);
                if holder.is_some_and(|it| rank(&it.name).is_some()) {
                    continue;
                }
                return Err(conflict(&place, holder, &package));
            }
            package.paths.push(place);
        }
        packages.push(package);
    }
    if let Some(project) = &install.project
        && packages.iter().all(|it| it.name != project.name)
    {
        add_metadata_of_project(&mut tree, store, install, project)?;
    }
    packages.sort();
    Ok((tree, packages))
}

/// The project's files ship by a rule of their own. Many ask `importlib.metadata` for their version.
fn add_metadata_of_project(
    tree: &mut Tree,
    store: &Store,
    install: &Install,
    OwnPackage { name, version }: &OwnPackage,
) -> Result<()> {
    let metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n");
    let place = format!("{}-{version}.dist-info/METADATA", name.replace('-', "_"));
    let place = path::join(&install.layout.site_packages(), &path::normalize(&place)?);
    tree.insert(place, Entry::file(store.put(metadata.as_bytes())?, false));
    Ok(())
}

/// `files` and their bytecode. A source that is `taken` already keeps the bytecode that it has.
fn with_bytecode(
    mut files: Tree,
    compiled: &[(String, Content)],
    taken: &Tree,
    install: &Install,
) -> Tree {
    for (source, content) in compiled {
        let place = bytecode::place_of(source, install.platform.python_minor);
        let is_same = taken.get(&place).and_then(Entry::as_file) == Some(content);
        if taken.get(source).is_some() && !is_same {
            files.remove(&place);
        } else if !is_blocked(&files, &place) {
            files.insert(place, Entry::file(*content, false));
        }
    }
    files
}

/// Whether a file cannot go to `place`, since a folder is there or something else is above it.
pub(super) fn is_blocked(tree: &Tree, place: &str) -> bool {
    let nearest = path::ancestors(place).find_map(|above| tree.get(above));
    tree.get(place).is_some_and(Entry::is_folder) || nearest.is_some_and(|it| !it.is_folder())
}

/// The first package with a file at, above or below `place`.
fn holder_of<'a>(packages: &'a [Package], place: &str) -> Option<&'a Package> {
    let overlaps = |it: &String| path::strip(it, place).or(path::strip(place, it)).is_some();
    packages.iter().find(|it| it.paths.iter().any(overlaps))
}

fn conflict(place: &str, holder: Option<&Package>, package: &Package) -> Error {
    let name = &package.name;
    let Some(Package { name: holder, .. }) = holder else {
        let error = bad_input!("{name} holds {place}, which is the environment's own");
        return error.hint("leave the package out with `omit`");
    };
    bad_input!("{holder} and {name} both hold {place}, with different contents").hint(format!(
        "choose with prefer = [\"{holder}\"] or prefer = [\"{name}\"], or leave one out with `omit`"
    ))
}

fn empty_environment(store: &Store, install: &Install) -> Result<Tree> {
    let layout = &install.layout;
    let home = path::parent(&layout.interpreter);
    let settings = format!("home = {home}\ninclude-system-site-packages = false\n");
    let settings = Entry::file(store.put(settings.as_bytes())?, false);

    let mut tree = Tree::new();
    tree.insert(path::join(&layout.prefix, "pyvenv.cfg"), settings);
    tree.insert(layout.site_packages(), Entry::folder());
    tree.insert(layout.script("python"), Entry::link(&layout.interpreter));
    for name in ["python3", &layout.python_name] {
        tree.insert(layout.script(name), Entry::link("python"));
    }
    Ok(tree)
}
