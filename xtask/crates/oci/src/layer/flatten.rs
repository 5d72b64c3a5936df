//! Applies layers to a tree, as the OCI layer specification says.

use std::collections::HashSet;

use dunnage_store::{Entry, Result, Tree, bad_input, path};

use super::Change;

/// Layers from old Docker hosts keep the targets of their hard links here. Engines do not unpack it.
const AUFS_LINKS: &str = "/.wh..wh.plnk";

pub fn flatten<F: Clone>(layers: &[Vec<(String, Change<F>)>]) -> Result<Tree<F>> {
    let mut tree = Tree::new();
    for changes in layers {
        apply(&mut tree, changes)?;
    }
    Ok(tree)
}

pub fn apply<F: Clone>(tree: &mut Tree<F>, changes: &[(String, Change<F>)]) -> Result<()> {
    let has_whiteouts = changes
        .iter()
        .any(|(_, change)| matches!(change, Change::Remove | Change::Empty));
    // The paths that this layer has made. A whiteout hides only what lower layers made, wherever it
    // stands in its own layer.
    let mut ours = HashSet::new();
    // Most entries lie in the same folder as the one before, which saves looking it up.
    let mut last_folder = None;

    for (name, change) in changes {
        let folder = path::parent(name);
        let is_in_real_folder = last_folder.take() == Some(folder) || is_folder(tree, folder);
        let entry = match change {
            Change::Put(entry) => entry.clone(),
            Change::Alias(target) => hard_link(tree, name, target)?,
            Change::Remove => {
                let at = place(tree, name)?;
                if ours.contains(&at) {
                    hide_inside(tree, &at, &ours);
                } else {
                    tree.remove(&at);
                }
                continue;
            }
            Change::Empty => {
                hide_inside(tree, &locate(tree, name)?, &ours);
                continue;
            }
        };

        let at = if is_in_real_folder {
            last_folder = Some(folder);
            name.clone()
        } else {
            let at = place(tree, name)?;
            make_folder_for(tree, &at);
            at
        };
        if has_whiteouts {
            ours.extend(path::ancestors(&at).map(str::to_owned));
            ours.insert(at.clone());
        }
        tree.replace(at, entry);
    }
    tree.remove(AUFS_LINKS);
    Ok(())
}

/// The entry that the hard link `name` shares with `target`.
fn hard_link<F: Clone>(tree: &Tree<F>, name: &str, target: &str) -> Result<Entry<F>> {
    match tree.get(&place(tree, target)?) {
        Some(original) if !original.is_folder() => Ok(original.clone()),
        _ => Err(bad_input!(
            "`{name}` is a hard link to `{target}`, which is no file"
        )),
    }
}

/// Only a folder that is really there, and not reached through a link, has an entry under its own
/// name.
fn is_folder<F>(tree: &Tree<F>, path: &str) -> bool {
    path == "/" || tree.get(path).is_some_and(Entry::is_folder)
}

fn locate<F>(tree: &Tree<F>, folder: &str) -> Result<String> {
    tree.locate(folder)
        .ok_or_else(|| bad_input!("`{folder}` is a loop of links"))
}

/// Where an entry lands: links above it are followed, and one at its own name is not.
fn place<F>(tree: &Tree<F>, name: &str) -> Result<String> {
    let folder = locate(tree, path::parent(name))?;
    Ok(path::join(&folder, path::file_name(name)))
}

/// Makes the folders above `at`. A file that is in their way is removed.
fn make_folder_for<F>(tree: &mut Tree<F>, at: &str) {
    let nearest = path::ancestors(at).find(|above| tree.get(above).is_some());
    if let Some(nearest) = nearest
        && !is_folder(tree, nearest)
    {
        tree.remove(nearest);
    }
    if !is_folder(tree, path::parent(at)) {
        tree.insert(path::parent(at).into(), Entry::folder());
    }
}

fn hide_inside<F>(tree: &mut Tree<F>, folder: &str, ours: &HashSet<String>) {
    let from_lower_layers: Vec<String> = tree
        .inside(folder)
        .filter(|(name, _)| !ours.contains(*name))
        .map(|(name, _)| name.to_owned())
        .collect();
    for name in &from_lower_layers {
        tree.remove(name);
    }
}
