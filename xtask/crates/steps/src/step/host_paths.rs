//! `host_paths`: folders and files of the host that a step may read.

use std::env;
use std::path::{Path, PathBuf};

use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Context, Digest, Entry, Kind, Result, Store, Tree, bad_input};

use crate::files::{Inputs, ProjectFiles, inputs_of};

pub(super) struct HostPath {
    written: String,
    /// `written`, with `~` spelt out.
    at: PathBuf,
    /// Where it leads on this host.
    pub real: PathBuf,
    pub tree: Tree<HostFile>,
}

impl HostPath {
    pub fn read(written: &str, store: &Store) -> Result<Self> {
        let subject = format!("`{written}` in `host_paths`");
        let at = match (written.strip_prefix("~/"), env::home_dir()) {
            (Some(inside), Some(home)) => home.join(inside),
            _ => written.into(),
        };
        let real = at.canonicalize().or_bad_input(&subject)?;
        if store.root().starts_with(&real) || real.starts_with(store.root()) {
            let error = bad_input!("{subject} overlaps the store, which changes with every build");
            return Err(error.hint("name only the folders that the step reads"));
        }
        if !real.is_file() && !real.is_dir() {
            return Err(bad_input!("{subject} is neither a file nor a folder"));
        }
        Ok(Self {
            written: written.into(),
            tree: tree_at(&real)?,
            at,
            real,
        })
    }

    /// It is one input, named as the recipe writes it. Gates are published, and must not list what
    /// a folder of the host holds.
    pub fn as_input(&self, files: &ProjectFiles) -> Result<(String, Digest)> {
        let contents: Inputs = inputs_of(&files.contents(&self.tree)?).collect();
        let name = format!("(host path {})", self.written);
        Ok((name, Digest::of_value(&contents)))
    }

    /// The path itself, and the files elsewhere that its links lead to.
    pub fn readable(&self) -> impl Iterator<Item = &PathBuf> {
        let files = self.tree.files().map(|(_, file)| &file.path);
        let elsewhere = files.filter(|file| !file.starts_with(&self.real));
        elsewhere.chain([&self.real])
    }

    /// The paths by which a step comes to all that is [`HostPath::readable`].
    pub fn ways_in(&self) -> impl Iterator<Item = PathBuf> {
        let files = self.tree.files();
        let elsewhere = files.filter(|(_, file)| !file.path.starts_with(&self.real));
        let links = elsewhere.map(|(name, _)| disk::host_path(&self.real, name));
        links.chain([self.at.clone()])
    }

    /// Changes whenever anything in it does.
    pub fn fingerprint(&self) -> Digest {
        Digest::of_value(&self.tree.map(|file| file.stat))
    }

    /// A step reads the host's own files and not copies, so they may change under it.
    pub fn is_unchanged(&self) -> bool {
        tree_at(&self.real).is_ok_and(|now| now == self.tree)
    }
}

fn tree_at(root: &Path) -> Result<Tree<HostFile>> {
    let mut tree = Tree::new();
    if root.is_file() {
        tree.insert("/file".into(), disk::entry(root)?.normalized());
        return Ok(tree);
    }
    for (name, entry) in disk::walk(root, &|_| true)? {
        let entry = match entry.kind {
            Kind::Link(_) => behind_link(root, &name)?.unwrap_or(entry),
            _ => entry,
        };
        tree.insert(name, entry.normalized());
    }
    Ok(tree)
}

/// The file that a link leads to, or else a link straight to where it ends. A folder outside `root`
/// is not taken in: the step is refused it, unless `host_paths` names that too.
fn behind_link(root: &Path, link: &str) -> Result<Option<Entry<HostFile>>> {
    let Ok(real) = disk::host_path(root, link).canonicalize() else {
        return Ok(None);
    };
    if real.is_file() {
        return disk::entry(&real).map(Some);
    }
    let end = real.strip_prefix(root).unwrap_or(&real);
    Ok(Some(Entry::link(end.to_string_lossy())))
}
