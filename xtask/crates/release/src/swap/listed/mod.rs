//! The native inputs of an image that another tool built: the files that a recipe's patterns name,
//! and whatever the links among them lead to.

mod list;
mod snapshot;
mod walk;

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use dunnage_steps::files::{Inputs, changed_inputs};
use dunnage_steps::process::{git, output};
use dunnage_store::disk::HostFile;
use dunnage_store::{Context, Digest, Result, Store, bad_input, path, progress, text};

use list::NativeList;
use snapshot::Snapshot;
use walk::{Reached, walk};

/// The patterns of `[adopt]`, in a project.
pub(super) struct Listing<'a> {
    pub root: &'a Path,
    pub patterns: &'a [String],
    pub store: &'a Store,
}

/// What the patterns reach, at a commit or in the work tree.
struct Found {
    snapshot: Snapshot,
    /// The project's folder, from the top of the repository.
    project: PathBuf,
    list: NativeList,
    reached: Reached,
}

impl Listing<'_> {
    /// The commit's full hash, and its native inputs.
    pub fn at_commit(&self, revision: &str) -> Result<(String, Inputs)> {
        let commit = self.full_hash(revision)?;
        let found = self.find(Some(&commit))?;
        for pattern in self.patterns.iter().filter(|it| !it.starts_with('!')) {
            if !found.has_match_for(pattern)? {
                let error =
                    bad_input!("the native pattern `{pattern}` matches nothing in {revision}");
                return Err(error.hint("a misspelt pattern would guard nothing"));
            }
        }

        note_files(
            "links lead to files that git does not keep, so these count as they are now",
            found.names_on_disk(),
        );
        Ok((commit, found.inputs()?))
    }

    /// The inputs that differ in the work tree, committed or not.
    pub fn changed_since(&self, gated: &Inputs) -> Result<BTreeSet<String>> {
        Ok(changed(gated, &self.find(None)?.inputs()?))
    }

    /// The same for a gate of the first release, which recorded a link as its text alone. What the
    /// links led to is read from its commit.
    pub fn changed_since_old_gate(&self, commit: &str, gated: &Inputs) -> Result<BTreeSet<String>> {
        let found = self.find(None)?;
        let mut now = found.inputs()?;

        if self.full_hash(commit).is_ok() {
            note_files(
                "the gate did not record what links lead to, and git does not keep these, \
                 so they are not checked",
                found.names_on_disk(),
            );
            let mut then = self.find(Some(commit))?.inputs()?;
            then.extend(gated.clone());
            return Ok(changed(&then, &now));
        }

        let mut unchecked = found.names_not_listed();
        unchecked.retain(|name| !gated.contains_key(name));
        now.retain(|name, _| !unchecked.contains(name));
        let reason = format!(
            "the gate did not record what links lead to, and its commit {commit} is not here, \
             so these are not checked"
        );
        note_files(&reason, unchecked);
        Ok(changed(gated, &now))
    }

    fn full_hash(&self, revision: &str) -> Result<String> {
        let mut parse = git(self.root);
        parse.args(["rev-parse", "--verify", "--end-of-options"]);
        output(parse.arg(format!("{revision}^{{commit}}")))
            .map_err(|error| bad_input!("`{revision}` is not a commit here: {error}"))
    }

    fn find(&self, commit: Option<&str>) -> Result<Found> {
        let snapshot = Snapshot::take(self.root, commit, self.store)?;
        let root = self.root.canonicalize().or_bad_input(self.root.display())?;
        let project = relative(&snapshot.top, &root);
        let list = NativeList::new(&project, self.patterns)?;
        Ok(Found {
            reached: walk(&snapshot, &list)?,
            snapshot,
            project,
            list,
        })
    }
}

impl Found {
    fn inputs(&self) -> Result<Inputs> {
        let mut inputs = Inputs::new();
        for (file, object) in self.snapshot.objects(&self.reached.in_git)? {
            inputs.insert(self.name_in_git(&file), Digest::of(object));
        }
        for (name, file) in &self.reached.on_disk {
            let content = HostFile::at(file.clone())?.hash()?;
            inputs.insert(self.name_on_disk(name), content.digest);
        }
        Ok(inputs)
    }

    fn name_in_git(&self, file: &Path) -> String {
        as_text(&relative(&self.snapshot.top.join(&self.project), file))
    }

    /// Such a file goes by the link's name, since where it lies depends on the machine.
    fn name_on_disk(&self, name: &Path) -> String {
        format!("{} (not in git)", as_text(&relative(&self.project, name)))
    }

    fn names_on_disk(&self) -> BTreeSet<String> {
        let names = self.reached.on_disk.keys();
        names.map(|name| self.name_on_disk(name)).collect()
    }

    /// The inputs that no pattern names where they lie.
    fn names_not_listed(&self) -> BTreeSet<String> {
        let mut names = self.names_on_disk();
        for file in &self.reached.in_git {
            if !self.list.has(&relative(&self.snapshot.top, file)) {
                names.insert(self.name_in_git(file));
            }
        }
        names
    }

    fn has_match_for(&self, pattern: &str) -> Result<bool> {
        let alone = NativeList::new(&self.project, &[pattern.into()])?;
        if self.reached.names.iter().any(|name| alone.has(name)) {
            return Ok(true);
        }
        // All of its matches may be excluded.
        let mut paths = self.snapshot.paths();
        Ok(paths.any(|at| alone.has(&relative(&self.snapshot.top, at))))
    }
}

fn changed(gated: &Inputs, now: &Inputs) -> BTreeSet<String> {
    changed_inputs(gated, now).map(Into::into).collect()
}

fn note_files(reason: &str, names: BTreeSet<String>) {
    if !names.is_empty() {
        progress::note(format!("note: {reason}:{}", text::listing(names)));
    }
}

/// The way from `folder` to `file`.
fn relative(folder: &Path, file: &Path) -> PathBuf {
    let mut way = PathBuf::new();
    for above in folder.ancestors() {
        if let Ok(rest) = file.strip_prefix(above) {
            way.extend(rest);
            break;
        }
        way.push("..");
    }
    way
}

fn as_text(name: &Path) -> String {
    path::from_bytes(name.as_os_str().as_bytes())
}
