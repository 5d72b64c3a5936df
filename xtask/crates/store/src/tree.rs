//! A file system as a value.

use std::collections::{BTreeMap, btree_map};
use std::ops::Bound;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::path::{self, MAX_LINKS};
use crate::{Content, Entry, Kind};

/// A sorted map of [path](crate::path) to entry, with no times and no host data. The root has no
/// entry.
///
/// `F` is what is known of each regular file: its [`Content`], or where to read it, or what is in
/// it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree<F = Content>(BTreeMap<String, Entry<F>>);

impl<F> Tree<F> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The entry at exactly this path. No link is followed.
    pub fn get(&self, path: &str) -> Option<&Entry<F>> {
        self.0.get(path)
    }

    /// Sets an entry, and makes the folders above it that are missing.
    pub fn insert(&mut self, path: String, entry: Entry<F>) {
        self.make_folders_above(&path);
        self.0.insert(path, entry);
    }

    fn make_folders_above(&mut self, path: &str) {
        for folder in path::ancestors(path) {
            if self.0.contains_key(folder) {
                break;
            }
            self.0.insert(folder.into(), Entry::folder());
        }
    }

    /// Sets an entry in a folder that is known to be there. A folder that it replaces goes with all
    /// that was inside.
    pub fn replace(&mut self, path: String, entry: Entry<F>) {
        match self.0.entry(path) {
            btree_map::Entry::Vacant(place) => {
                place.insert(entry);
            }
            btree_map::Entry::Occupied(mut place) => {
                let was_folder = place.insert(entry).is_folder();
                if was_folder && !place.get().is_folder() {
                    let folder = place.key().clone();
                    self.remove_inside(&folder);
                }
            }
        }
    }

    /// Adds the folders that are missing above its entries, as they may be after `collect`.
    pub fn with_folders(mut self) -> Self {
        let mut one_per_folder: Vec<&String> = self.0.keys().collect();
        one_per_folder.dedup_by_key(|path| path::parent(path));
        let one_per_folder: Vec<String> = one_per_folder.into_iter().cloned().collect();
        for path in &one_per_folder {
            self.make_folders_above(path);
        }
        self
    }

    /// Removes an entry and everything inside it.
    pub fn remove(&mut self, path: &str) {
        self.remove_inside(path);
        self.0.remove(path);
    }

    fn remove_inside(&mut self, folder: &str) {
        self.0
            .extract_if(Self::range_inside(folder), |_, _| true)
            .for_each(drop);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Entry<F>)> {
        self.0.iter().map(|(path, entry)| (path.as_str(), entry))
    }

    /// Every path of either tree, in order, with what each has there.
    pub fn beside<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'a str, [Option<&'a Entry<F>>; 2])> {
        let mut ours = self.iter().peekable();
        let mut theirs = other.iter().peekable();
        std::iter::from_fn(move || {
            let path = match (ours.peek(), theirs.peek()) {
                (Some(&(a, _)), Some(&(b, _))) => a.min(b),
                (Some(&(only, _)), None) | (None, Some(&(only, _))) => only,
                (None, None) => return None,
            };
            let our_entry = ours
                .next_if(|(next, _)| *next == path)
                .map(|(_, entry)| entry);
            let their_entry = theirs
                .next_if(|(next, _)| *next == path)
                .map(|(_, entry)| entry);
            Some((path, [our_entry, their_entry]))
        })
    }

    /// The regular files.
    pub fn files(&self) -> impl Iterator<Item = (&str, &F)> {
        self.iter()
            .filter_map(|(path, entry)| Some((path, entry.as_file()?)))
    }

    /// Everything inside `folder`, at any depth.
    pub fn inside<'a>(
        &'a self,
        folder: &str,
    ) -> impl Iterator<Item = (&'a str, &'a Entry<F>)> + use<'a, F> {
        self.0
            .range(Self::range_inside(folder))
            .map(|(path, entry)| (path.as_str(), entry))
    }

    fn range_inside(folder: &str) -> (Bound<String>, Bound<String>) {
        // `0` is the character after `/`.
        let folder = folder.trim_end_matches('/');
        (
            Bound::Excluded(format!("{folder}/")),
            Bound::Excluded(format!("{folder}0")),
        )
    }

    /// Where `path` leads, following links as the kernel would with this tree as the root. What it
    /// leads to need not exist. `None` is a loop of links.
    pub fn locate(&self, path: &str) -> Option<String> {
        let mut pending: Vec<&str> = path::names(path).rev().collect();
        let mut reached = String::new();
        let mut links = 0;
        while let Some(name) = pending.pop() {
            if name == ".." {
                reached.truncate(reached.rfind('/').unwrap_or(0));
                continue;
            }
            let folder_length = reached.len();
            reached.extend(["/", name]);
            if let Some(Kind::Link(target)) = self.get(&reached).map(|entry| &entry.kind) {
                links += 1;
                if links > MAX_LINKS {
                    return None;
                }
                if target.starts_with('/') {
                    reached.clear();
                } else {
                    reached.truncate(folder_length);
                }
                pending.extend(path::names(target).rev());
            }
        }

        if reached.is_empty() {
            reached.push('/');
        }
        Some(reached)
    }

    /// The real path and the entry that `path` leads to, through links.
    pub fn resolve(&self, path: &str) -> Option<(&str, &Entry<F>)> {
        self.0
            .get_key_value(&self.locate(path)?)
            .map(|(path, entry)| (path.as_str(), entry))
    }

    /// Every entry [normalized](Entry::normalized).
    pub fn normalized(self) -> Self {
        self.into_iter()
            .map(|(path, entry)| (path, entry.normalized()))
            .collect()
    }

    /// The same tree, with something else known of each file.
    pub fn map<G>(&self, mut convert: impl FnMut(&F) -> G) -> Tree<G> {
        self.map_named(|_, file| convert(file))
    }

    /// [`Tree::map`] for conversions that need the file's path.
    pub fn map_named<G>(&self, mut convert: impl FnMut(&str, &F) -> G) -> Tree<G> {
        self.iter()
            .map(|(path, entry)| (path.to_owned(), entry.map(|file| convert(path, file))))
            .collect()
    }

    /// [`Tree::map`] on every core, for conversions that read the file.
    pub fn par_try_map<G: Send, E: Send>(
        &self,
        convert: impl Fn(&str, &F) -> Result<G, E> + Sync,
    ) -> Result<Tree<G>, E>
    where
        F: Sync,
    {
        let files: Vec<_> = self.files().collect();
        let converted: Vec<G> = files
            .into_par_iter()
            .map(|(path, file)| convert(path, file))
            .collect::<Result<_, E>>()?;
        let mut converted = converted.into_iter();
        Ok(self.map(|_| converted.next().expect("one for each file")))
    }
}

impl<F> Default for Tree<F> {
    fn default() -> Self {
        Self::new()
    }
}

/// Takes the entries as they are: unlike [`Tree::insert`], it adds no folders.
impl<F> FromIterator<(String, Entry<F>)> for Tree<F> {
    fn from_iter<I: IntoIterator<Item = (String, Entry<F>)>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl<F> IntoIterator for Tree<F> {
    type Item = (String, Entry<F>);
    type IntoIter = btree_map::IntoIter<String, Entry<F>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged_usr() -> Tree<()> {
        let mut tree = Tree::new();
        tree.insert("/usr/bin/app".into(), Entry::file((), true));
        tree.insert("/usr/bin.old".into(), Entry::file((), true));
        tree.insert("/bin".into(), Entry::link("usr/bin"));
        tree.insert("/up".into(), Entry::link("../../../usr"));
        tree.insert("/loop".into(), Entry::link("/loop"));
        tree
    }

    #[test]
    fn links_resolve_inside_the_tree() {
        let tree = merged_usr();
        assert_eq!(tree.resolve("/bin/app").unwrap().0, "/usr/bin/app");
        assert_eq!(tree.resolve("/up/bin/app").unwrap().0, "/usr/bin/app");
        assert_eq!(tree.locate("/bin/../lib/new").unwrap(), "/usr/lib/new");
        assert_eq!(tree.locate("/loop"), None);
    }

    #[test]
    fn collecting_and_adding_folders_is_the_same_as_inserting() {
        let leaves = merged_usr()
            .into_iter()
            .filter(|(_, entry)| !entry.is_folder());
        assert_eq!(leaves.collect::<Tree<()>>().with_folders(), merged_usr());
    }

    #[test]
    fn a_folder_that_is_replaced_by_a_link_loses_its_files() {
        let old = merged_usr();
        let mut new = merged_usr();
        new.replace("/usr".into(), Entry::folder());
        new.replace("/usr/bin".into(), Entry::link("."));
        new.replace("/zzz".into(), Entry::folder());
        let differing = old.beside(&new).filter(|(_, [old, new])| old != new);
        let sides: Vec<_> = differing
            .map(|(path, [old, new])| (path, old.is_some(), new.is_some()))
            .collect();
        assert_eq!(
            sides,
            [
                ("/usr/bin", true, true),
                ("/usr/bin/app", true, false),
                ("/zzz", false, true)
            ]
        );
    }

    #[test]
    fn removing_a_folder_spares_its_siblings() {
        let mut tree = merged_usr();
        tree.remove("/usr/bin");
        let left: Vec<_> = tree.inside("/usr").map(|(path, _)| path).collect();
        assert_eq!(left, ["/usr/bin.old"]);
    }
}
