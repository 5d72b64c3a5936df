//! Applies layers to a tree, as the OCI layer specification says.

use std::collections::HashSet;

use dunnage_store::{Entry, Result, Tree, bad_input, path};

use super::Change;

pub fn flatten<F: Clone>(layers: &[Vec<(String, Change<F>)>]) -> Result<Tree<F>> {
    let mut tree = Tree::new();
    layers.iter().try_for_each(|changes| apply(&mut tree, changes))?;
    Ok(tree)
}

pub fn apply<F: Clone>(tree: &mut Tree<F>, changes: &[(String, Change<F>)]) -> Result<()> {
    // A whiteout hides only what lower layers put there, wherever it stands in its own.
    let has_whiteouts = changes.iter().any(|(_, change)| matches!(change, Change::Remove | Change::Empty));
    let mut ours = HashSet::new();
    for (name, change) in changes {
        let entry = match change {
            Change::Put(entry) => entry.clone(),
            Change::Alias(target) => {
                let original = tree.get(&place(tree, target)?).filter(|entry| !entry.is_folder());
                original
                    .cloned()
                    .ok_or_else(|| bad_input!("`{name}` is a hard link to `{target}`, which is no file"))?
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
        let at = place(tree, name)?;
        if has_whiteouts {
            ours.extend(path::ancestors(&at).chain([&*at]).map(str::to_owned));
        }
        put(tree, at, entry);
    }
    Ok(())
}

fn locate<F>(tree: &Tree<F>, folder: &str) -> Result<String> {
    // Only a folder that is really there has an entry under its own name.
    if tree.get(folder).is_some_and(Entry::is_folder) {
        return Ok(folder.into());
    }
    tree.locate(folder).ok_or_else(|| bad_input!("`{folder}` is a loop of links"))
}

/// Where an entry lands: links above it are followed, and one at its own name is not.
fn place<F>(tree: &Tree<F>, name: &str) -> Result<String> {
    Ok(path::join(&locate(tree, path::parent(name))?, path::file_name(name)))
}

fn put<F>(tree: &mut Tree<F>, at: String, entry: Entry<F>) {
    let nearest = path::ancestors(&at).find_map(|above| Some((above, tree.get(above)?.is_folder())));
    if let Some((file, false)) = nearest {
        tree.remove(file);
    }
    if !entry.is_folder() && tree.get(&at).is_some_and(Entry::is_folder) {
        tree.remove(&at);
    }
    tree.insert(at, entry);
}

fn hide_inside<F>(tree: &mut Tree<F>, folder: &str, ours: &HashSet<String>) {
    let lower = tree.inside(folder).map(|(name, _)| name).filter(|name| !ours.contains(*name));
    lower.map(str::to_owned).collect::<Vec<_>>().iter().for_each(|name| tree.remove(name));
}
