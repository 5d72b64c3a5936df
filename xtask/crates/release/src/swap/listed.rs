//! The native inputs of an image that another tool built: files in git that a recipe's patterns name.
//!
//! Both sides are read through an index of their own, so that git applies its filters and the user's index is not touched.

use std::path::Path;
use std::process::Command;

use dunnage_store::{Context, Digest, Result, Store, bad_input, disk};

use dunnage_steps::files::Inputs;
use dunnage_steps::process::{git, output, output_with};

struct Index<'a> {
    root: &'a Path,
    folder: tempfile::TempDir,
    pathspecs: Vec<String>,
}

fn pathspecs(pattern: &str) -> [String; 2] {
    let (magic, pattern) = pattern
        .strip_prefix('!')
        .map_or(("glob", pattern), |excluded| ("glob,exclude", excluded));
    let pattern = pattern.trim_start_matches("./").trim_matches('/');
    [
        format!(":({magic}){pattern}"),
        format!(":({magic}){pattern}/**"),
    ]
}

impl<'a> Index<'a> {
    fn new(root: &'a Path, patterns: &[String], store: &Store) -> Result<Self> {
        Ok(Self {
            root,
            folder: store.scratch()?,
            pathspecs: patterns
                .iter()
                .flat_map(|pattern| pathspecs(pattern))
                .collect(),
        })
    }

    fn git(&self) -> Command {
        let mut git = git(self.root);
        git.env("GIT_INDEX_FILE", self.folder.path().join("index"));
        git
    }

    /// The mode, object ID and path of each file that `pathspecs` match.
    fn entries(&self, pathspecs: &[String]) -> Result<Vec<(String, String)>> {
        let listed = output(
            self.git()
                .args(["ls-files", "--stage", "-z", "--"])
                .args(pathspecs),
        )?;
        Ok(listed
            .split('\0')
            .filter_map(|line| line.split_once('\t'))
            .map(|(object, name)| (name.into(), object.into()))
            .collect())
    }
}

/// The commit's full hash, and its native inputs.
pub(super) fn at_commit(
    root: &Path,
    revision: &str,
    patterns: &[String],
    store: &Store,
) -> Result<(String, Inputs)> {
    let commit = output(git(root).args([
        "rev-parse",
        "--verify",
        "--end-of-options",
        &format!("{revision}^{{commit}}"),
    ]));
    let commit =
        commit.map_err(|error| bad_input!("`{revision}` is not a commit here: {error}"))?;
    let index = Index::new(root, patterns, store)?;
    output(index.git().args(["read-tree", &commit]))?;
    for pattern in patterns.iter().filter(|pattern| !pattern.starts_with('!')) {
        if index.entries(&pathspecs(pattern))?.is_empty() {
            return Err(
                bad_input!("the native pattern `{pattern}` matches nothing in {revision}")
                    .hint("a misspelt pattern would guard nothing"),
            );
        }
    }
    Ok((
        commit,
        index
            .entries(&index.pathspecs)?
            .into_iter()
            .map(|(name, object)| (name, Digest::of(object)))
            .collect(),
    ))
}

/// The native inputs as they are on disk, committed or not.
pub(super) fn in_work_tree(root: &Path, patterns: &[String], store: &Store) -> Result<Inputs> {
    let index = Index::new(root, patterns, store)?;
    // A fresh index has no times to go by, so every file is hashed.
    output(index.git().args(["read-tree", "HEAD"]))?;
    let mut list = git(root);
    let mut names = output_with(
        list.args([
            "ls-files",
            "--cached",
            "--others",
            "--exclude-standard",
            "-z",
            "--",
        ])
        .args(&index.pathspecs),
        b"",
    )?;
    names.extend(
        index
            .entries(&index.pathspecs)?
            .into_iter()
            .flat_map(|(name, _)| name.into_bytes().into_iter().chain([0])),
    );
    output_with(
        index.git().args([
            "update-index",
            "--add",
            "--remove",
            "--replace",
            "--info-only",
            "-z",
            "--stdin",
        ]),
        &names,
    )?;
    let mut inputs = Inputs::new();
    for (name, mut object) in index.entries(&index.pathspecs)? {
        let submodule = disk::host_path(root, &name);
        if object.starts_with("160000")
            && submodule.join(".git").try_exists().or_bad_input(&name)?
        {
            object += &output(git(&submodule).args(["status", "--porcelain"]))?;
        }
        inputs.insert(name, Digest::of(object));
    }
    Ok(inputs)
}
