//! An image's payloads as a native install: front and libraries as one unit, without the base.

mod archive;
mod scope;

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use dunnage_inspect::Scanner;
use dunnage_oci::{Cache, Opened, layer};
use dunnage_store::{
    Context, Entry, Kind, Result, Store, Tree, bad_input, disk, path, progress, refused, text,
};

use crate::accounts::USERS_LAYER;
use crate::evidence::Description;
use crate::stack::put_entries;
use crate::{FileSystem, LayerChanges};
pub use archive::ArchiveFile;
pub use scope::InstallScope;

const SETUID_AND_SETGID: u32 = 0o6000;
const ONLY_OWNER: u32 = 0o700;

pub struct Install<'a> {
    opened: &'a Opened,
    changes: Vec<LayerChanges>,
    scope: &'a InstallScope,
    /// What the image has and the install lacks, without anyone having said so.
    losses: Vec<String>,
    pub tree: Tree,
}

impl<'a> Install<'a> {
    /// An image of another builder has no `description`, and all its layers count.
    pub fn of(
        opened: &'a Opened,
        description: Option<&Description>,
        scope: &'a InstallScope,
        store: &Store,
    ) -> Result<Self> {
        let changes = opened.all_changes::<Scanner>(Cache::Use(store))?;
        let files = layer::flatten(&changes)?;
        let names = match description {
            Some(built) => names_of_payloads(opened, &changes, &files, built),
            None => files.iter().map(|(name, _)| name).collect(),
        };

        let mut tree = Tree::new();
        let mut losses = Vec::new();
        for (name, entry) in files.iter().filter(|(name, _)| names.contains(name)) {
            if scope.omits(name) {
                continue;
            }
            if let Some(loss) = scope.loss_of(name, entry) {
                losses.push(format!("{name}: {loss}"));
            }
            let inner = path::strip(name, &scope.root).unwrap_or_default();
            if !inner.is_empty() && !matches!(entry.kind, Kind::Special(_)) {
                tree.insert(inner.into(), installed(entry.map(|file| file.content)));
            }
        }
        if tree.is_empty() {
            return Err(bad_input!("the image has nothing under {}", scope.root));
        }
        Ok(Self {
            opened,
            changes,
            scope,
            losses,
            tree,
        })
    }

    /// Fails if the install would lack something that the user has not agreed to do without.
    pub fn require_nothing_lost(&self) -> Result<()> {
        self.scope.require_none(&self.losses)
    }

    /// Fills the empty `folder`, and reads it back to be sure. Only its owner can enter it.
    pub fn unpack(&self, folder: &Path) -> Result<()> {
        self.unpack_with_plain_modes(folder)?;

        // A folder's mode may forbid changes inside it, so what is inside comes first.
        let entries: Vec<_> = self.tree.iter().collect();
        for (name, entry) in entries.into_iter().rev() {
            if entry.mode != entry.clone().normalized().mode {
                set_mode(&disk::host_path(folder, name), entry.mode)?;
            }
        }
        Ok(())
    }

    fn unpack_with_plain_modes(&self, folder: &Path) -> Result<()> {
        let size = self.tree.files().map(|(_, content)| content.size).sum();
        disk::require_space(folder, size)?;
        set_mode(folder, ONLY_OWNER)?;
        layer::unpack(self.opened, &self.changes, &self.tree, folder)?;

        let expected = self.tree.clone().normalized();
        require_same(&expected, &read_back(folder)?.normalized(), folder)
    }

    /// Fails, naming the entries that differ, unless `folder` holds this install.
    pub fn verify(&self, folder: &Path) -> Result<()> {
        let found = read_back(folder)?;
        let verdict = require_same(&self.tree, &found, folder);
        if verdict.is_err() && self.is_without_modes(&found) {
            progress::note(format!(
                "note: {} has only the executable bits of the image's modes; \
                 remove it and deploy again to get them all",
                folder.display()
            ));
            return Ok(());
        }
        verdict
    }

    /// The first release kept only executable bits, and on a base no empty folders.
    fn is_without_modes(&self, found: &Tree) -> bool {
        let plain = self.tree.clone().normalized();
        plain.beside(found).all(|(_, [expected, found])| {
            expected == found || found.is_none() && expected.is_some_and(Entry::is_folder)
        })
    }
}

/// What the recipe's payloads put into the image, with the folders above it. The base and the
/// recipe's users are for containers only.
fn names_of_payloads<'a>(
    opened: &Opened,
    changes: &'a [LayerChanges],
    files: &FileSystem,
    built: &Description,
) -> BTreeSet<&'a str> {
    let listed = built.check.payload.as_ref();
    let mut names = BTreeSet::new();
    for (payload, changes) in opened.image.payloads().into_iter().zip(changes) {
        for (name, entry) in put_entries(changes) {
            let is_ours = match (entry.is_folder(), listed) {
                (false, Some(listed)) => listed.contains(name),
                (false, None) => true,
                (true, _) => payload.is_some() && files.inside(name).next().is_none(),
            };
            if is_ours && payload != Some(USERS_LAYER) {
                names.insert(name.as_str());
                names.extend(path::ancestors(name));
            }
        }
    }
    names
}

/// The entry with its mode, and with no owner or attributes.
fn installed<F>(entry: Entry<F>) -> Entry<F> {
    match entry.kind {
        Kind::Link(target) => Entry::link(target),
        // It would otherwise run as whoever installs it, who is often root.
        kind @ Kind::File(_) if entry.owner != (0, 0) => {
            Entry::new(kind, entry.mode & !SETUID_AND_SETGID)
        }
        kind => Entry::new(kind, entry.mode),
    }
}

fn read_back(folder: &Path) -> Result<Tree> {
    let _spinner = progress::waiting(&format!("hashing {}", folder.display()));
    let found = disk::walk(folder, &|_| true)?.par_try_map(|_, file| file.hash())?;
    let without_owner = |(name, mut entry): (String, Entry)| {
        entry.owner = (0, 0);
        (name, installed(entry))
    };
    Ok(found.into_iter().map(without_owner).collect())
}

fn require_same(expected: &Tree, found: &Tree, folder: &Path) -> Result<()> {
    let differences: Vec<_> = expected
        .differences(found, |content| *content)
        .map(|(name, how)| format!("{name}: {how}"))
        .collect();
    if differences.is_empty() {
        return Ok(());
    }
    Err(refused!(
        "{} differs from the image:{}",
        folder.display(),
        text::listing(differences)
    ))
}

fn set_mode(at: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(at, Permissions::from_mode(mode)).or_failed(at.display())
}
