//! The version that an image says it is.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use dunnage_store::{Result, bad_input, refused, text};

use dunnage_steps::process::{git, output};

const DESCRIBE: [&str; 7] = [
    "describe",
    "--tags",
    "--first-parent",
    "--abbrev=7",
    "--long",
    "--dirty",
    "--always",
];

/// The stamp outside a checkout.
pub const UNKNOWN: &str = "0.0.0";

/// A stamp goes into linker flags and scripts.
fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-+/".contains(c)
}

fn is_checkout(folder: &Path) -> bool {
    folder.ancestors().any(|folder| folder.join(".git").exists())
        // A repository with no commit yet has no version either, but one that git refuses to read is an error.
        && git(folder).args(["rev-parse", "--verify", "--quiet", "HEAD"]).output().is_ok_and(|found| found.status.code() != Some(1))
}

/// `given` (the `VERSION` variable), or what git says of `folder`, or `0.0.0`.
pub fn version(folder: &Path, given: Option<&str>) -> Result<String> {
    let version = match given.map(str::trim).filter(|given| !given.is_empty()) {
        Some(given) => given.to_owned(),
        None if is_checkout(folder) => {
            output(git(folder).args(DESCRIBE))?.replace(|c| !is_plain(c), "_")
        }
        None => UNKNOWN.into(),
    };
    if !version.chars().all(is_plain) {
        return Err(bad_input!("VERSION={version} cannot be a version")
            .hint("use letters, digits and . _ - + /"));
    }
    let numbered = version
        .strip_prefix('v')
        .filter(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    Ok(numbered.unwrap_or(&version).into())
}

/// Refuses a tree that is not exactly a tagged commit, and a `stamp` that is not of that tag.
pub fn require_release(folder: &Path, stamp: &str) -> Result<()> {
    if !is_checkout(folder) {
        return Err(refused!(
            "a release is built from a git checkout, and {} is none",
            folder.display()
        ));
    }
    let changed = output(git(folder).args(["status", "--porcelain", "--untracked-files=no"]))?;
    if !changed.is_empty() {
        return Err(
            refused!("the tree is dirty:{}", text::listing(changed.lines()))
                .hint("commit or stash the changes"),
        );
    }
    let tags = output(git(folder).args(["tag", "--points-at", "HEAD"]))?;
    if tags.is_empty() {
        let described = output(git(folder).args(DESCRIBE))?;
        return Err(
            refused!("HEAD has no tag, so it would be stamped {described}")
                .hint("tag the release first"),
        );
    }
    if ![None]
        .into_iter()
        .chain(tags.lines().map(Some))
        .any(|tag| version(folder, tag).is_ok_and(|own| own == stamp))
    {
        return Err(refused!(
            "VERSION is {stamp}, but HEAD is tagged {}",
            tags.replace('\n', ", ")
        )
        .hint("unset VERSION"));
    }
    Ok(())
}

/// Refuses a release with an input that git neither tracks nor ignores: the tag would not say what was built.
pub fn require_tracked(folder: &Path, inputs: &HashSet<PathBuf>) -> Result<()> {
    let untracked = output(git(folder).args(["ls-files", "--others", "--exclude-standard", "-z"]))?;
    match untracked
        .split('\0')
        .filter(|file| {
            folder
                .join(file)
                .canonicalize()
                .is_ok_and(|real| inputs.contains(&real))
        })
        .collect::<Vec<_>>()[..]
    {
        [] => Ok(()),
        ref files => Err(refused!(
            "the tree is dirty: git does not track these inputs:{}",
            text::listing(files)
        )),
    }
}
