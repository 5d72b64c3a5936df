//! What git ignores. git itself is asked, so every one of its rules counts.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use dunnage_recipe::{Files, Ignored};
use dunnage_steps::files::ProjectFiles;
use dunnage_steps::process::{git, output_with};
use dunnage_store::{Context, Result, Tree, bad_input, disk, path, text};

use super::Placed;

/// With `--directory`, git does not enter a folder that it ignores.
const LIST_IGNORED: [&str; 6] = [
    "ls-files",
    "--others",
    "--ignored",
    "--exclude-standard",
    "--directory",
    "-z",
];

/// Asks each repository once.
#[derive(Default)]
pub struct GitIgnore {
    by_repository: Mutex<HashMap<PathBuf, Result<Arc<[PathBuf]>>>>,
}

/// Ignored files and folders, by their paths in the project.
#[derive(Default)]
pub(super) struct IgnoredNames(HashSet<String>);

impl IgnoredNames {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, name: &str) -> bool {
        let mut upwards = [name, "/"].into_iter().chain(path::ancestors(name));
        upwards.any(|name| self.0.contains(name))
    }
}

impl GitIgnore {
    /// Gets the answer for `folder` ready, so that git can work while the folder is being read.
    pub(super) fn prepare(&self, folder: &Path) {
        if let Ok(real) = folder.canonicalize()
            && let Some(repository) = repository_of(&real)
        {
            // An error is kept for whoever asks next.
            let _ = self.listing(repository);
        }
    }

    /// What is ignored inside the project's `folder`, and in the repositories that `tree` has there.
    pub(super) fn inside<F>(
        &self,
        root: &Path,
        folder: &str,
        tree: &Tree<F>,
    ) -> Result<IgnoredNames> {
        let mut names = IgnoredNames::default();
        self.add(root, folder, &mut names)?;
        for (name, entry) in tree.inside(folder) {
            if entry.is_folder() && is_repository(&disk::host_path(root, name)) {
                self.add(root, name, &mut names)?;
            }
        }
        Ok(names)
    }

    fn add(&self, root: &Path, folder: &str, names: &mut IgnoredNames) -> Result<()> {
        let real = real_path(root, folder)?;
        let Some(repository) = repository_of(&real) else {
            return Ok(());
        };
        for ignored in self.listing(repository)?.iter() {
            if real.starts_with(ignored) {
                names.0.insert(folder.into());
            } else if let Ok(inner) = ignored.strip_prefix(&real) {
                let inner = path::from_bytes(inner.as_os_str().as_bytes());
                names.0.insert(path::join(folder, &inner));
            }
        }
        Ok(())
    }

    fn listing(&self, repository: &Path) -> Result<Arc<[PathBuf]>> {
        let mut known = self.by_repository.lock().expect("not poisoned");
        let listing = known.entry(repository.into());
        listing.or_insert_with(|| list_ignored(repository)).clone()
    }

    /// Whether a rule of git matches this very file, folder or pattern. Whoever names such a thing
    /// means to take what git ignores.
    pub(super) fn ignores_itself(&self, files: &ProjectFiles, named: &str) -> Result<bool> {
        let fixed = files.selector(named)?.fixed;
        let whole = path::normalize(named)?;
        let pattern = path::strip(&whole, &fixed).unwrap_or_default();

        let real = real_path(files.project.root(), &fixed)?;
        let Some(repository) = repository_of(&real) else {
            return Ok(false);
        };
        let mut asked = PathBuf::from(".");
        asked.extend(real.strip_prefix(repository).unwrap_or(&real));
        asked.extend(path::names(pattern));
        if asked == Path::new(".") {
            return Ok(false);
        }

        let mut check = git(repository);
        check.args(["check-ignore", "--no-index", "--quiet", "--"]);
        let answer = check.arg(asked).output().or_failed("cannot run git")?;
        Ok(answer.status.success())
    }
}

fn list_ignored(repository: &Path) -> Result<Arc<[PathBuf]>> {
    let listed = output_with(git(repository).args(LIST_IGNORED), b"").map_err(|error| {
        let error = error.within("cannot learn what git ignores");
        error.hint("with `ignored = \"take\"` in the rule, git is not asked")
    })?;
    let names = listed.split(|byte| *byte == 0);
    let names = names.filter(|name| !name.is_empty());
    Ok(names
        .map(|name| repository.join(OsStr::from_bytes(name)))
        .collect())
}

fn real_path(root: &Path, name: &str) -> Result<PathBuf> {
    disk::host_path(root, name)
        .canonicalize()
        .or_bad_input(name)
}

fn is_repository(folder: &Path) -> bool {
    let git = folder.join(".git");
    // In a submodule or a work tree it is a file.
    git.metadata()
        .is_ok_and(|meta| meta.is_file() || git.join("HEAD").exists())
}

fn repository_of(real: &Path) -> Option<&Path> {
    real.ancestors().find(|folder| is_repository(folder))
}

/// Does what the rule says about the items that are ignored. If it says nothing, they are an error.
pub(super) fn settle<F>(
    rule: &Files,
    placed: &mut Vec<Placed<F>>,
    is_ignored: impl Fn(&Placed<F>) -> bool,
) -> Result<()> {
    match rule.ignored {
        Some(Ignored::Take) => Ok(()),
        Some(Ignored::Leave) => {
            placed.retain(|item| !is_ignored(item));
            if placed.is_empty() {
                return Err(bad_input!("git ignores all that it would take"));
            }
            Ok(())
        }
        None => {
            let names: Vec<_> = placed
                .iter()
                .filter(|item| !item.entry.is_folder() && is_ignored(item))
                .map(|item| item.from.trim_start_matches('/'))
                .collect();
            if names.is_empty() {
                return Ok(());
            }
            let names = text::listing(names);
            let error = bad_input!("it would ship files that git ignores:{names}");
            Err(error.hint("add `ignored = \"leave\"` or `ignored = \"take\"` to the rule"))
        }
    }
}
