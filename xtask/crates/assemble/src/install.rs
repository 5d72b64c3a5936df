//! An image's payloads as a native install: front and libraries as one unit, without the base.

use std::path::{Path, PathBuf};

use dunnage_inspect::{Facts, Scanner};
use dunnage_oci::layer::{self, Changes, Compression};
use dunnage_oci::{Cache, Opened};
use dunnage_store::{Content, Result, Store, Tree, bad_input, disk, path, progress, refused, text};

use crate::evidence::Description;

pub struct Install<'a> {
    opened: &'a Opened,
    changes: Vec<Changes<Facts>>,
    pub tree: Tree,
}

/// The compression that the name of an archive asks for.
pub fn archive_compression(file: &Path) -> Result<Compression> {
    match file.to_string_lossy() {
        name if name.ends_with(".tgz") || name.ends_with(".tar.gz") => Ok(Compression::Gzip),
        name if name.ends_with(".tar.zst") => Ok(Compression::Zstd),
        name => Err(bad_input!("`{name}` must end in .tar.zst, .tgz or .tar.gz")),
    }
}

pub fn checksum_file(archive: &Path) -> PathBuf {
    archive.with_added_extension("sha256")
}

impl<'a> Install<'a> {
    /// What lies under `root`, or else under the recipe's `install_root`. An image of another builder is taken whole.
    pub fn of(
        opened: &'a Opened,
        description: Option<&Description>,
        root: Option<&str>,
        store: &Store,
    ) -> Result<Self> {
        let root = path::normalize(
            root.or(description.and_then(|built| built.install_root.as_deref()))
                .unwrap_or("/"),
        )?;
        let ours = description.and_then(|built| built.check.payload.as_ref());
        let (changes, mut tree) = (
            opened.all_changes::<Scanner>(Cache::Use(store))?,
            Tree::new(),
        );
        for (name, entry) in layer::flatten(&changes)?
            .inside(&root)
            .filter(|(name, _)| ours.is_none_or(|ours| ours.contains(*name)))
        {
            tree.insert(
                path::strip(name, &root).unwrap_or(name).into(),
                entry.map(|file| file.content).normalized(),
            );
        }
        if tree.is_empty() {
            return Err(bad_input!("the image has nothing under {root}"));
        }
        Ok(Self {
            opened,
            changes,
            tree,
        })
    }

    /// Fills the empty `folder`, and reads it back to be sure.
    pub fn unpack(&self, folder: &Path) -> Result<()> {
        disk::require_space(
            folder,
            self.tree.files().map(|(_, content)| content.size).sum(),
        )?;
        layer::unpack(self.opened, &self.changes, &self.tree, folder)?;
        self.verify(folder)
    }

    /// Fails, naming the entries that differ, unless `folder` holds exactly this install.
    pub fn verify(&self, folder: &Path) -> Result<()> {
        let _spinner = progress::waiting(&format!("hashing {}", folder.display()));
        let found = disk::walk(folder, &|_| true)?
            .par_try_map(|_, file| file.hash())?
            .normalized();
        let differences = self.tree.differences(&found, |content| *content);
        match &differences
            .map(|(name, how)| format!("{name}: {how}"))
            .collect::<Vec<_>>()[..]
        {
            [] => Ok(()),
            names => Err(refused!(
                "{} differs from the image:{}",
                folder.display(),
                text::listing(names)
            )),
        }
    }

    /// Writes the archive, and beside it a file for `sha256sum -c`.
    pub fn write_archive(&self, file: &Path, store: &Store) -> Result<Content> {
        let folder = store.scratch()?;
        self.unpack(folder.path())?;
        let files = disk::walk(folder.path(), &|_| true)?.normalized();
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let archive = layer::write::<()>(store, &files, archive_compression(file)?, &name)?
            .0
            .blob
            .content();
        disk::replace_with(file, |to| store.copy_blob(archive, to))?;
        disk::replace(
            &checksum_file(file),
            format!("{}  {name}\n", archive.digest.hex()).as_bytes(),
        )?;
        Ok(archive)
    }
}
