//! The files of a repository, at a commit or in the work tree. What git has no record of is looked
//! up on disk. Paths are those of the host.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_steps::process::{git, output, output_with};
use dunnage_store::{Context, Result, Store};

const LINK_MODE: &str = "120000";
const SUBMODULE_MODE: &str = "160000";
/// Prints `MODE ID STAGE`, a tab and the path, for each entry of an index.
const LIST_INDEX: [&str; 3] = ["ls-files", "--stage", "-z"];

/// `MODE ID STAGE` by path. Gates hold hashes of this text, so its form must not change.
pub(super) type Objects = BTreeMap<PathBuf, String>;

pub(super) enum Node {
    File,
    Link(PathBuf),
    Folder,
    Submodule,
}

/// What says whether a path has changed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keeper {
    Git,
    /// The commit and the status of the submodule that holds it.
    Submodule,
    /// Git ignores it, or it is outside the repository.
    Disk,
}

pub(super) struct Snapshot {
    pub top: PathBuf,
    /// Holds an index of our own, so that git applies its filters and the user's is not touched.
    scratch: tempfile::TempDir,
    /// With none, this is the work tree.
    committed: Option<Objects>,
    /// What git knows to be in each folder.
    children: BTreeMap<PathBuf, BTreeSet<PathBuf>>,
    /// The work tree's files that git does not ignore.
    unignored: BTreeSet<PathBuf>,
}

impl Snapshot {
    /// Of the repository that holds `folder`. With no `commit`, of its work tree.
    pub fn take(folder: &Path, commit: Option<&str>, store: &Store) -> Result<Self> {
        let top = output(git(folder).args(["rev-parse", "--show-toplevel"]))?;
        let mut snapshot = Self {
            top: fs::canonicalize(&top).or_bad_input(&top)?,
            scratch: store.scratch()?,
            committed: None,
            children: BTreeMap::new(),
            unignored: BTreeSet::new(),
        };
        snapshot.unignored = snapshot.list_unignored()?;

        let tree = commit.unwrap_or("HEAD");
        output(snapshot.git_on_own_index().args(["read-tree", tree]))?;
        let objects = snapshot.list_own_index()?;
        let mut files: Vec<_> = objects.keys().cloned().collect();
        match commit {
            Some(_) => snapshot.committed = Some(objects),
            None => files.extend(snapshot.unignored.iter().cloned()),
        }
        for file in &files {
            snapshot.add(file);
        }
        Ok(snapshot)
    }

    fn add(&mut self, file: &Path) {
        for (child, folder) in file.ancestors().zip(file.ancestors().skip(1)) {
            let siblings = self.children.entry(folder.into()).or_default();
            let is_new = siblings.insert(child.into());
            if !is_new || folder == self.top {
                return;
            }
        }
    }

    fn git_on_own_index(&self) -> Command {
        let mut git = git(&self.top);
        git.env("GIT_INDEX_FILE", self.scratch.path().join("index"));
        git
    }

    fn list_own_index(&self) -> Result<Objects> {
        let listed = output_with(self.git_on_own_index().args(LIST_INDEX), b"")?;
        let mut objects = Objects::new();
        for line in listed.split(|byte| *byte == 0) {
            if let Some(tab) = line.iter().position(|byte| *byte == b'\t') {
                let file = self.top.join(OsStr::from_bytes(&line[tab + 1..]));
                objects.insert(file, String::from_utf8_lossy(&line[..tab]).into());
            }
        }
        Ok(objects)
    }

    fn list_unignored(&self) -> Result<BTreeSet<PathBuf>> {
        let mut list = git(&self.top);
        list.args([
            "ls-files",
            "--cached",
            "--others",
            "--exclude-standard",
            "-z",
        ]);
        let listed = output_with(&mut list, b"")?;

        let mut files = BTreeSet::new();
        for name in listed.split(|byte| *byte == 0).filter(|it| !it.is_empty()) {
            // A repository inside this one is listed with a slash.
            let name = name.strip_suffix(b"/").unwrap_or(name);
            files.insert(self.top.join(OsStr::from_bytes(name)));
        }
        Ok(files)
    }

    /// Every file, link, folder and submodule that git knows.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.children.values().flatten()
    }

    fn is_in_git(&self, at: &Path) -> bool {
        let siblings = at.parent().and_then(|folder| self.children.get(folder));
        at == self.top || siblings.is_some_and(|siblings| siblings.contains(at))
    }

    pub fn keeper(&self, at: &Path) -> Result<Keeper> {
        if self.is_in_git(at) {
            return Ok(Keeper::Git);
        }
        if let Some(nearest) = at.ancestors().find(|above| self.is_in_git(above))
            && let Some(Node::Submodule) = self.node(nearest)?
        {
            return Ok(Keeper::Submodule);
        }
        Ok(Keeper::Disk)
    }

    /// What is at a path that passes through no link.
    pub fn node(&self, at: &Path) -> Result<Option<Node>> {
        if !self.is_in_git(at) {
            let is_newer_than_commit = self.unignored.contains(at);
            return if is_newer_than_commit {
                Ok(None)
            } else {
                on_disk(at)
            };
        }
        if let Some(committed) = &self.committed {
            return self.committed_node(committed.get(at)).map(Some);
        }

        match on_disk(at)? {
            // A submodule that is not checked out is an empty folder.
            Some(Node::Folder) if at != self.top && !self.children.contains_key(at) => {
                let is_submodule = at.join(".git").exists() || read_folder(at)?.is_empty();
                Ok(is_submodule.then_some(Node::Submodule))
            }
            other => Ok(other),
        }
    }

    fn committed_node(&self, object: Option<&String>) -> Result<Node> {
        let Some(object) = object else {
            return Ok(Node::Folder);
        };
        let fields: Vec<_> = object.split(' ').collect();
        match fields[..] {
            [SUBMODULE_MODE, ..] => Ok(Node::Submodule),
            [LINK_MODE, id, ..] => {
                let target = output_with(git(&self.top).args(["cat-file", "blob", id]), b"")?;
                Ok(Node::Link(OsStr::from_bytes(&target).into()))
            }
            _ => Ok(Node::File),
        }
    }

    pub fn inside(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        match self.children.get(folder) {
            Some(children) => Ok(children.iter().cloned().collect()),
            // A commit's submodule need not be on disk.
            None if folder == self.top || !folder.is_dir() => Ok(Vec::new()),
            None => read_folder(folder),
        }
    }

    /// The objects of files that git keeps.
    pub fn objects(&self, files: &BTreeSet<PathBuf>) -> Result<Objects> {
        let mut objects = match &self.committed {
            Some(committed) => committed.clone(),
            None => self.hash(files)?,
        };
        objects.retain(|file, _| files.contains(file));
        Ok(objects)
    }

    /// A fresh index has no times to go by, so every one of the files is read.
    fn hash(&self, files: &BTreeSet<PathBuf>) -> Result<Objects> {
        let mut names = Vec::new();
        for file in files {
            names.extend(file.as_os_str().as_bytes());
            names.push(0);
        }
        let mut update = self.git_on_own_index();
        update.args(["update-index", "--add", "--remove", "--replace"]);
        output_with(update.args(["--info-only", "-z", "--stdin"]), &names)?;

        let mut objects = self.list_own_index()?;
        for (file, object) in &mut objects {
            let is_submodule = object.starts_with(SUBMODULE_MODE);
            if is_submodule && files.contains(file) && file.join(".git").exists() {
                *object += &uncommitted_changes(file)?;
            }
        }
        Ok(objects)
    }
}

/// The options overrule settings that would hide some.
fn uncommitted_changes(submodule: &Path) -> Result<String> {
    let mut status = git(submodule);
    status.args(["status", "--porcelain"]);
    output(status.args(["--untracked-files=normal", "--ignore-submodules=none"]))
}

/// A device or a pipe counts as nothing.
fn on_disk(at: &Path) -> Result<Option<Node>> {
    let metadata = match at.symlink_metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        other => other.or_bad_input(at.display())?,
    };
    if metadata.is_symlink() {
        Ok(Some(Node::Link(at.read_link().or_bad_input(at.display())?)))
    } else if metadata.is_dir() {
        Ok(Some(Node::Folder))
    } else {
        Ok(metadata.is_file().then_some(Node::File))
    }
}

fn read_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut children = Vec::new();
    for child in fs::read_dir(folder).or_bad_input(folder.display())? {
        let child = child.or_bad_input(folder.display())?;
        if child.file_name() != ".git" {
            children.push(child.path());
        }
    }
    Ok(children)
}
