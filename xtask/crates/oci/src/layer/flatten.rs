//! Applies layers to a tree, as the OCI layer specification says.

use std::collections::HashSet;

use dunnage_store::{Entry, Result, Tree, bad_input, path};

use super::Change;

pub fn flatten<F: Clone>(layers: &[Vec<(String, Change<F>)>]) -> Result<Tree<F>> {
    let mut tree = Tree::new();
    layers
        .iter()
        .try_for_each(|changes| apply(&mut tree, changes))?;
    Ok(tree)
}

pub fn apply<F: Clone>(tree: &mut Tree<F>, changes: &[(String, Change<F>)]) -> Result<()> {
    // A whiteout hides only what lower layers put there, wherever it stands in its own.
    let has_whiteouts = changes
        .iter()
        .any(|(_, change)| matches!(change, Change::Remove | Change::Empty));
    let mut ours = HashSet::new();
    // Most entries lie in the same real folder as the one before, which then need not be looked for.
    let mut last_folder = None;
    for (name, change) in changes {
        let folder = path::parent(name);
        let is_in_place = last_folder.take() == Some(folder) || is_folder(tree, folder);
        let entry = match change {
            Change::Put(entry) => entry.clone(),
            Change::Alias(target) => {
                let original = tree
                    .get(&place(tree, target)?)
                    .filter(|entry| !entry.is_folder());
                original.cloned().ok_or_else(|| {
                    bad_input!("`{name}` is a hard link to `{target}`, which is no file")
                })?
            }
            Change::Remove => {
                let at = place(tree, name)?;
                if ours.contains(&at) {
                    hide_inside(tree, &at, &ours)
                } else {
                    tree.remove(&at)
                }
                continue;
            }
            Change::Empty => {
                hide_inside(tree, &locate(tree, name)?, &ours);
                continue;
            }
        };
        let at = if is_in_place {
            name.clone()
        } else {
            place(tree, name)?
        };
        if has_whiteouts {
            ours.extend(path::ancestors(&at).chain([&*at]).map(str::to_owned));
        }
        if is_in_place {
            last_folder = Some(folder);
        } else {
            make_folder_for(tree, &at);
        }
        tree.replace(at, entry);
    }
    Ok(())
}

/// Only a folder that is really there, and not reached through a link, has an entry under its own name.
fn is_folder<F>(tree: &Tree<F>, path: &str) -> bool {
    path == "/" || tree.get(path).is_some_and(Entry::is_folder)
}

fn locate<F>(tree: &Tree<F>, folder: &str) -> Result<String> {
    tree.locate(folder)
        .ok_or_else(|| bad_input!("`{folder}` is a loop of links"))
}

/// Where an entry lands: links above it are followed, and one at its own name is not.
fn place<F>(tree: &Tree<F>, name: &str) -> Result<String> {
    Ok(path::join(
        &locate(tree, path::parent(name))?,
        path::file_name(name),
    ))
}

fn make_folder_for<F>(tree: &mut Tree<F>, at: &str) {
    let nearest = path::ancestors(at).find_map(|above| Some((above, tree.get(above)?.is_folder())));
    if let Some((file, false)) = nearest {
        tree.remove(file);
    }
    if !is_folder(tree, path::parent(at)) {
        tree.insert(path::parent(at).into(), Entry::folder());
    }
}

fn hide_inside<F>(tree: &mut Tree<F>, folder: &str, ours: &HashSet<String>) {
    let lower = tree
        .inside(folder)
        .map(|(name, _)| name)
        .filter(|name| !ours.contains(*name));
    lower
        .map(str::to_owned)
        .collect::<Vec<_>>()
        .iter()
        .for_each(|name| tree.remove(name));
}
