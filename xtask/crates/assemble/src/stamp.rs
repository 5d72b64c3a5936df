//! The version that an image says it is, and whether git can account for the tree behind it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use dunnage_steps::process::{git, output};
use dunnage_store::{Result, bad_input, refused, text};

const DESCRIBE: [&str; 7] = [
    "describe",
    "--tags",
    "--first-parent",
    "--abbrev=7",
    "--long",
    "--dirty",
    "--always",
];

/// The version outside a checkout.
pub const UNKNOWN: &str = "0.0.0";

#[derive(Clone, Debug)]
pub struct Stamp {
    pub version: String,
    /// It is what `git describe` says, and not what the user named.
    pub is_from_git: bool,
}

impl Stamp {
    /// `given` (the `VERSION` variable), or what git says of `folder`, or `0.0.0`.
    pub fn new(folder: &Path, given: Option<&str>) -> Result<Self> {
        let given = given.map(str::trim).filter(|given| !given.is_empty());
        let is_from_git = given.is_none() && is_checkout(folder);
        let version = match given {
            Some(given) => given.to_owned(),
            None if is_from_git => describe(folder)?,
            None => UNKNOWN.into(),
        };

        if !version.chars().all(is_plain) {
            let error = bad_input!("VERSION={version} cannot be a version");
            return Err(error.hint("use letters, digits and . _ - + /"));
        }
        Ok(Self {
            version: without_v(&version).into(),
            is_from_git,
        })
    }

    /// Refuses a tree that is not exactly a tagged commit, and a stamp that is not of that tag.
    pub fn require_release(&self, folder: &Path) -> Result<()> {
        if !is_checkout(folder) {
            let folder = folder.display();
            return Err(refused!(
                "a release is built from a git checkout, and {folder} is none"
            ));
        }

        let changed = output(git(folder).args(["status", "--porcelain", "--untracked-files=no"]))?;
        if !changed.is_empty() {
            let error = refused!("the tree is dirty:{}", text::listing(changed.lines()));
            return Err(error.hint("commit or stash the changes"));
        }

        let described = describe(folder)?;
        let tags = output(git(folder).args(["tag", "--points-at", "HEAD"]))?;
        if tags.is_empty() {
            let error = refused!("HEAD has no tag, so it would be stamped {described}");
            return Err(error.hint("tag the release first"));
        }

        let mut names_of_head = tags.lines().chain([&*described]);
        if !names_of_head.any(|name| without_v(name) == self.version) {
            let tags = tags.replace('\n', ", ");
            let error = refused!("VERSION is {}, but HEAD is tagged {tags}", self.version);
            return Err(error.hint("unset VERSION"));
        }
        Ok(())
    }
}

/// `v1.2` and `1.2` are one version.
pub fn without_v(version: &str) -> &str {
    match version.strip_prefix('v') {
        Some(rest) if rest.starts_with(|c: char| c.is_ascii_digit()) => rest,
        _ => version,
    }
}

/// Whether any number of different trees get this version.
pub fn is_shared(version: &str) -> bool {
    without_v(version) == UNKNOWN || version.ends_with("-dirty")
}

/// A version goes into linker flags and scripts, so it holds nothing that needs quoting.
fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-+/".contains(c)
}

fn describe(folder: &Path) -> Result<String> {
    let described = output(git(folder).args(DESCRIBE))?;
    Ok(described.replace(|c| !is_plain(c), "_"))
}

/// A repository with no commit yet is no checkout. One that git refuses to read is, so that the
/// refusal is reported.
fn is_checkout(folder: &Path) -> bool {
    const NO_SUCH_COMMIT: i32 = 1;

    if !folder.ancestors().any(|above| above.join(".git").exists()) {
        return false;
    }
    let head = git(folder)
        .args(["rev-parse", "--verify", "--quiet", "HEAD"])
        .output();
    head.is_ok_and(|head| head.status.code() != Some(NO_SUCH_COMMIT))
}

/// Refuses a release with an input that git neither tracks nor ignores: its tag would not say what
/// was built.
pub fn require_tracked(folder: &Path, inputs: impl Iterator<Item = PathBuf>) -> Result<()> {
    Untracked::in_folder(folder)?.require_none_of(inputs)
}

/// What git neither tracks nor ignores, by its path on the host, with git's name for it.
#[derive(Default)]
pub(crate) struct Untracked(HashMap<PathBuf, String>);

impl Untracked {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let listed =
            output(git(folder).args(["ls-files", "--others", "--exclude-standard", "-z"]))?;
        let names = listed.split('\0').filter(|name| !name.is_empty());
        Ok(Self(
            names.map(|name| (folder.join(name), name.into())).collect(),
        ))
    }

    pub fn require_none_of(&self, inputs: impl Iterator<Item = PathBuf>) -> Result<()> {
        let untracked = self.among(inputs);
        if untracked.is_empty() {
            return Ok(());
        }
        let files = text::listing(untracked);
        Err(refused!(
            "the tree is dirty: git does not track these inputs:{files}"
        ))
    }

    /// Those of the `inputs`, and of the folders above them, that are untracked.
    pub fn among(&self, inputs: impl Iterator<Item = PathBuf>) -> BTreeSet<&str> {
        let mut found = BTreeSet::new();
        if self.0.is_empty() {
            return found;
        }

        let mut real_parents = HashMap::new();
        let mut looked_at = HashSet::new();
        for input in inputs {
            let (Some(parent), Some(name)) = (input.parent(), input.file_name()) else {
                continue;
            };
            // git knows a file only by its real path, and the input may lie behind a link.
            let real_parent = real_parents
                .entry(parent.to_owned())
                .or_insert_with(|| parent.canonicalize().unwrap_or_else(|_| parent.into()));
            let real = real_parent.join(name);

            let mut paths = vec![&*real];
            if looked_at.insert(parent.to_owned()) {
                paths.extend(parent.ancestors().chain(real_parent.ancestors()));
            }
            for path in paths {
                found.extend(self.0.get(path).map(String::as_str));
            }
        }
        found
    }
}
