//! Finds what a build could read under the native names, following links as the kernel would.
//!
//! A *name* is the path that the build would open, from the top of the repository. Past a link it
//! differs from where the file is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use dunnage_store::{Result, bad_input};

use super::list::NativeList;
use super::snapshot::{Keeper, Node, Snapshot};

/// Linux gives up on a path after following this many links.
const MAX_LINKS: usize = 40;
/// Folders that link to each other give the same files ever more names.
const MAX_LINKED_FOLDERS: usize = 100_000;

#[derive(Default)]
pub(super) struct Reached {
    /// Where the files, links and submodules that git keeps are.
    pub in_git: BTreeSet<PathBuf>,
    /// Where each of the other files is, by its name.
    pub on_disk: BTreeMap<PathBuf, PathBuf>,
    /// Every native name that was met.
    pub names: BTreeSet<PathBuf>,
}

struct Walk<'a> {
    snapshot: &'a Snapshot,
    list: &'a NativeList,
    /// The links and submodules that the present name passes through.
    passed: Vec<PathBuf>,
    /// The folders that it passes through.
    open_folders: Vec<PathBuf>,
    linked_folders: usize,
    reached: Reached,
}

pub(super) fn walk(snapshot: &Snapshot, list: &NativeList) -> Result<Reached> {
    let mut walk = Walk {
        snapshot,
        list,
        passed: Vec::new(),
        open_folders: Vec::new(),
        linked_folders: 0,
        reached: Reached::default(),
    };
    walk.enter(Path::new(""), &snapshot.top)?;
    Ok(walk.reached)
}

impl Walk<'_> {
    fn visit(&mut self, name: &Path, at: &Path) -> Result<()> {
        let is_native = self.list.has(name);
        let may_hold_native = self.list.may_have_inside(name);
        if !is_native && !may_hold_native {
            return Ok(());
        }

        match self.snapshot.node(at)? {
            Some(Node::File) if is_native => self.take_file(name, at),
            Some(Node::Link(_)) => self.visit_link(name, at, is_native),
            Some(Node::Folder) => self.enter(name, at),
            Some(Node::Submodule) => {
                self.take(name, at)?;
                // Its commit covers its files, but not what its links lead to.
                self.enter(name, at)
            }
            Some(Node::File) | None => Ok(()),
        }
    }

    fn visit_link(&mut self, name: &Path, link: &Path, is_native: bool) -> Result<()> {
        let passed_before = self.passed.len();
        let end = self.follow(link)?;

        // Git cannot say which files a submodule holds, so any part of one may be native.
        let mut enters_submodule = false;
        for step in &self.passed[passed_before..] {
            enters_submodule |= matches!(self.snapshot.node(step)?, Some(Node::Submodule));
        }
        if is_native || enters_submodule {
            self.take(name, link)?;
        }
        if let Some(end) = end {
            self.visit(name, &end)?;
        }
        self.passed.truncate(passed_before);
        Ok(())
    }

    /// Where a link ends, unless it dangles or loops. What it passes is added to `passed`.
    fn follow(&mut self, link: &Path) -> Result<Option<PathBuf>> {
        let mut at = PathBuf::new();
        let mut ahead = link.to_owned();
        let mut links = 0;
        loop {
            let mut components = ahead.components();
            let Some(next) = components.next() else {
                return Ok(Some(at));
            };
            let mut rest = components.as_path().to_owned();

            match next {
                Component::CurDir => {}
                Component::ParentDir => _ = at.pop(),
                _ => at.push(next),
            }
            match self.snapshot.node(&at)? {
                None => return Ok(None),
                Some(Node::Link(_)) if links == MAX_LINKS => return Ok(None),
                Some(Node::Link(target)) => {
                    links += 1;
                    self.passed.push(at.clone());
                    at.pop();
                    rest = target.join(rest);
                }
                Some(Node::Submodule) => self.passed.push(at.clone()),
                Some(Node::File | Node::Folder) => {}
            }
            ahead = rest;
        }
    }

    fn enter(&mut self, name: &Path, folder: &Path) -> Result<()> {
        // A link may lead back to a folder above it, and that folder's other files are then native
        // under a new name. Going round a second time would add no file.
        let times_open = self.open_folders.iter().filter(|it| *it == folder).count();
        if times_open == 2 {
            return Ok(());
        }
        if !self.passed.is_empty() {
            self.linked_folders += 1;
        }
        if self.linked_folders > MAX_LINKED_FOLDERS {
            let error = bad_input!(
                "the native links lead to over {MAX_LINKED_FOLDERS} folders, as in {}",
                name.display()
            );
            return Err(error.hint("exclude the link under [adopt], and list what it is there for"));
        }

        self.open_folders.push(folder.into());
        for child in self.snapshot.inside(folder)? {
            self.visit(&name.join(child.file_name().unwrap_or_default()), &child)?;
        }
        self.open_folders.pop();
        Ok(())
    }

    fn take_file(&mut self, name: &Path, file: &Path) -> Result<()> {
        if self.snapshot.keeper(file)? == Keeper::Disk {
            self.reached.on_disk.insert(name.into(), file.into());
        }
        self.take(name, file)
    }

    /// Counts `at`, and all that its name passes through, as far as git keeps them.
    fn take(&mut self, name: &Path, at: &Path) -> Result<()> {
        self.reached.names.insert(name.into());
        for step in self.passed.iter().map(PathBuf::as_path).chain([at]) {
            if self.snapshot.keeper(step)? == Keeper::Git {
                self.reached.in_git.insert(step.into());
            }
        }
        Ok(())
    }
}
