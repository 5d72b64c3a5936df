//! A file system as a value.

use std::collections::{BTreeMap, btree_map};
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use crate::{Content, path};

/// Linux gives up on a path after following this many links.
const MAX_LINKS: usize = 40;

/// A sorted map of [path](crate::path) to entry, with no times and no host data. The root has no entry.
///
/// `F` is what is known of each regular file: its [`Content`], or where to read it, or what is in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree<F = Content>(BTreeMap<String, Entry<F>>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<F = Content> {
    pub kind: Kind<F>,
    /// Permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    /// User and group.
    #[serde(default, skip_serializing_if = "is_root")]
    pub owner: (u64, u64),
    /// Extended attributes, such as `security.capability`, with their values in hexadecimal.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub xattrs: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind<F> {
    File(F),
    Folder,
    /// A symbolic link and its target. A hard link is a second [`Kind::File`].
    Link(String),
    /// A device or a pipe, described as `char 1:3`, `block 8:0` or `fifo`.
    Special(String),
}

fn is_root(owner: &(u64, u64)) -> bool {
    *owner == (0, 0)
}

impl<F> Entry<F> {
    pub fn new(kind: Kind<F>, mode: u32) -> Self {
        Self { kind, mode, owner: (0, 0), xattrs: BTreeMap::new() }
    }

    pub fn file(file: F, executable: bool) -> Self {
        Self::new(Kind::File(file), if executable { 0o755 } else { 0o644 })
    }

    pub fn folder() -> Self {
        Self::new(Kind::Folder, 0o755)
    }

    pub fn link(target: impl Into<String>) -> Self {
        Self::new(Kind::Link(target.into()), 0o777)
    }

    pub fn as_file(&self) -> Option<&F> {
        if let Kind::File(file) = &self.kind { Some(file) } else { None }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, Kind::Folder)
    }

    /// The same entry, with something else known of its file.
    pub fn try_map<G, E>(&self, convert: impl FnOnce(&F) -> Result<G, E>) -> Result<Entry<G>, E> {
        let kind = match &self.kind {
            Kind::File(file) => Kind::File(convert(file)?),
            Kind::Folder => Kind::Folder,
            Kind::Link(target) => Kind::Link(target.clone()),
            Kind::Special(what) => Kind::Special(what.clone()),
        };
        Ok(Entry { kind, mode: self.mode, owner: self.owner, xattrs: self.xattrs.clone() })
    }

    pub fn map<G>(&self, convert: impl FnOnce(&F) -> G) -> Entry<G> {
        let Ok(entry) = self.try_map(|file| Ok::<G, std::convert::Infallible>(convert(file)));
        entry
    }

    /// Drops what a host adds: only the executable bit is left of mode and owner.
    pub fn normalized(self) -> Self {
        match self.kind {
            Kind::File(file) => Self::file(file, self.mode & 0o100 != 0),
            Kind::Folder => Self::folder(),
            Kind::Link(target) => Self::link(target),
            special @ Kind::Special(_) => Self::new(special, 0o644),
        }
    }
}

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
        for folder in path::ancestors(&path) {
            if self.0.contains_key(folder) {
                break;
            }
            self.0.insert(folder.into(), Entry::folder());
        }
        self.0.insert(path, entry);
    }

    /// Removes an entry and everything inside it.
    pub fn remove(&mut self, path: &str) {
        self.0.extract_if(Self::range_inside(path), |_, _| true).for_each(drop);
        self.0.remove(path);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Entry<F>)> {
        self.0.iter().map(|(path, entry)| (path.as_str(), entry))
    }

    /// The regular files.
    pub fn files(&self) -> impl Iterator<Item = (&str, &F)> {
        self.iter().filter_map(|(path, entry)| Some((path, entry.as_file()?)))
    }

    /// Everything inside `folder`, at any depth.
    pub fn inside<'a>(&'a self, folder: &str) -> impl Iterator<Item = (&'a str, &'a Entry<F>)> + use<'a, F> {
        self.0.range(Self::range_inside(folder)).map(|(path, entry)| (path.as_str(), entry))
    }

    fn range_inside(folder: &str) -> (Bound<String>, Bound<String>) {
        // `0` is the character after `/`.
        let folder = folder.trim_end_matches('/');
        (Bound::Excluded(format!("{folder}/")), Bound::Excluded(format!("{folder}0")))
    }

    /// Where `path` leads, following links as the kernel would with this tree as the root. What it leads to need not
    /// exist. `None` is a loop of links.
    pub fn locate(&self, path: &str) -> Option<String> {
        let mut pending: Vec<&str> = path::names(path).rev().collect();
        let (mut reached, mut links) = (String::new(), 0);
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
                reached.truncate(if target.starts_with('/') { 0 } else { folder_length });
                pending.extend(path::names(target).rev());
            }
        }
        Some(if reached.is_empty() { "/".into() } else { reached })
    }

    /// The real path and the entry that `path` leads to, through links.
    pub fn resolve(&self, path: &str) -> Option<(&str, &Entry<F>)> {
        self.0.get_key_value(&self.locate(path)?).map(|(path, entry)| (path.as_str(), entry))
    }

    /// Every entry [normalized](Entry::normalized).
    pub fn normalized(self) -> Self {
        self.into_iter().map(|(path, entry)| (path, entry.normalized())).collect()
    }

    /// The same tree, with something else known of each file.
    pub fn map<G>(&self, mut convert: impl FnMut(&F) -> G) -> Tree<G> {
        self.iter().map(|(path, entry)| (path.to_owned(), entry.map(&mut convert))).collect()
    }

    /// [`Tree::map`] on every core, for conversions that read the file.
    pub fn par_try_map<G: Send, E: Send>(&self, convert: impl Fn(&str, &F) -> Result<G, E> + Sync) -> Result<Tree<G>, E>
    where
        F: Sync,
    {
        use rayon::prelude::*;
        let converted = self.0.par_iter().map(|(path, entry)| Ok((path.clone(), entry.try_map(|f| convert(path, f))?)));
        converted.collect::<Result<_, E>>().map(Tree)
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
    fn removing_a_folder_spares_its_siblings() {
        let mut tree = merged_usr();
        tree.remove("/usr/bin");
        assert_eq!(tree.inside("/usr").map(|(path, _)| path).collect::<Vec<_>>(), ["/usr/bin.old"]);
    }
}
