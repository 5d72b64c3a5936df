//! The build contexts that carry a command's read-only files to a builder.
//!
//! BuildKit keeps each context under its name, and does not fetch a file again if its size, time and
//! mode are the same. Those prove nothing, so each context here is named after what it holds.

use std::fs;
use std::path::{Path, PathBuf};

use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Context, Digest, Entry, Kind, Result, Tree, path};

pub(super) struct NamedContext {
    pub name: String,
    pub folder: PathBuf,
}

impl NamedContext {
    /// `folder` as it lies. `digest` must change whenever anything in it does.
    pub fn of_folder(folder: &Path, digest: Digest) -> Self {
        Self {
            name: format!("folder-{}", digest.hex()),
            folder: folder.into(),
        }
    }

    /// A root file system in `scratch`, with copies of `paths` and of every link on the way to them.
    /// Of the `mounted` folders it holds only the way.
    pub fn of_copies(paths: &[PathBuf], mounted: &[&Path], scratch: &Path) -> Result<Self> {
        let mut tree = Tree::new();
        for at in paths {
            // A grant may name what this host lacks.
            let Ok(real) = at.canonicalize() else {
                continue;
            };
            add_way_to(&mut tree, at)?;
            if !mounted.iter().any(|folder| real.starts_with(folder)) {
                add_contents(&mut tree, &real)?;
            }
        }

        let contents = tree.par_try_map(|_, file| file.hash())?;
        let name = format!("root-{}", Digest::of_value(&contents).hex());
        let folder = scratch.join(&name);
        disk::remove_folder(&folder)?;
        disk::make_folder(&folder)?;
        disk::lay_out(&tree, &folder, |file, at| {
            disk::copy_with_time(&file.path, at)?;
            let after = HostFile::at(file.path.clone())?.stat;
            Ok(file.must_be_unchanged(after, after.size)?)
        })?;
        Ok(Self { name, folder })
    }
}

/// The name of an absolute path in a tree of the whole file system.
pub(super) fn name_of(at: &Path) -> String {
    path::from_bytes(at.as_os_str().as_encoded_bytes())
}

/// Adds the folders and links that the kernel passes when it opens `to`.
fn add_way_to(tree: &mut Tree<HostFile>, to: &Path) -> Result<()> {
    for passed in to.ancestors() {
        let (Some(parent), Some(name)) = (passed.parent(), passed.file_name()) else {
            continue;
        };
        let parent = parent.canonicalize().or_failed(passed.display())?;
        let at = parent.join(name);
        let entry = disk::entry(&at)?.normalized();
        match entry.kind {
            Kind::Folder => tree.insert(name_of(&at), Entry::folder()),
            Kind::Link(_) if tree.get(&name_of(&at)).is_none() => {
                tree.insert(name_of(&at), entry);
                let target = fs::read_link(&at).or_failed(at.display())?;
                add_way_to(tree, &parent.join(target))?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// Adds a file, or all that is in a folder.
fn add_contents(tree: &mut Tree<HostFile>, real: &Path) -> Result<()> {
    let root = name_of(real);
    let mut entries = vec![(root.clone(), disk::entry(real)?)];
    if real.is_dir() {
        for (name, entry) in disk::walk(real, &|_| true)? {
            entries.push((path::join(&root, &name), entry));
        }
    }
    for (name, entry) in entries {
        if !matches!(entry.kind, Kind::Special(_)) {
            tree.insert(name, entry.normalized());
        }
    }
    Ok(())
}
