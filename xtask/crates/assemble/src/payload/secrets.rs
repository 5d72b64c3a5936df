//! What must not ship: git's own files, the signing key, and private keys that nobody named.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dunnage_inspect::{Facts, Scanner};
use dunnage_oci::layer::{Change, Changes};
use dunnage_steps::step::Step;
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Content, Error, FileScanner, Result, Scanned, Tree, bad_input, path, text};

use super::{PayloadFile, Taken};
use crate::LayerChanges;
use crate::stack::put_entries;

const GIT: &str = ".git";
/// A key with a long chain of certificates fits in this.
const MAX_KEY_FILE: u64 = 64 << 10;

pub(super) fn is_in_git(name: &str) -> bool {
    name.contains("/.git") && path::names(name).any(|name| name == GIT)
}

pub(super) fn git_never_ships(name: &str) -> Error {
    let name = name.trim_start_matches('/');
    bad_input!("`{name}` is part of a {GIT} folder, which never ships")
        .hint("it holds every commit, and often a login; for a version, use {version}")
}

/// Refuses a path of the project that is in a `.git` folder, or leads into one.
pub(super) fn require_not_in_git(name: &str, root: &Path) -> Result<()> {
    let real = disk::host_path(root, name).canonicalize();
    if is_in_git(name) || real.is_ok_and(|real| leads_into_git(&real, root)) {
        return Err(git_never_ships(name));
    }
    Ok(())
}

fn leads_into_git(real: &Path, root: &Path) -> bool {
    let inner = real.strip_prefix(root).unwrap_or(real);
    inner.iter().any(|name| name == GIT)
}

/// A step could pack what it reads in any form, so it must not read git's files at all.
pub(super) fn require_no_git_inputs(step: &Arc<Step>, root: &Path) -> Result<()> {
    for step in step.with_used() {
        for (name, entry) in step.files.iter() {
            let checked = match entry.as_file() {
                Some(file) if leads_into_git(&file.path, root) => Err(git_never_ships(name)),
                None if entry.is_folder() => require_not_in_git(name, root),
                _ => Ok(()),
            };
            checked.map_err(|error| error.within(&step.label))?;
        }
    }
    Ok(())
}

/// The private key that `--key` names.
#[derive(Clone)]
pub struct KeyFile {
    pub path: PathBuf,
    pub content: Content,
}

impl KeyFile {
    /// `None` for a pipe, which no recipe can take.
    pub fn at(path: &Path) -> Option<Self> {
        let path = path.canonicalize().ok()?;
        let content = HostFile::at(path.clone()).ok()?.hash().ok()?;
        Some(Self { path, content })
    }

    /// Refuses the key and every copy of it. Only a file of the same size is read.
    pub(crate) fn require_other(&self, name: &str, file: &HostFile) -> Result<()> {
        if file.stat.size != self.content.size || file.hash()? != self.content {
            return Ok(());
        }
        let error = bad_input!("`{name}` is the signing key, which never ships");
        Err(error.hint(
            "keep it outside the project, or leave it out with `exclude` or a `!` in `inputs`",
        ))
    }
}

/// Looks for private keys in the one pass that writes a layer, so no file is read twice.
pub(crate) struct KeyScanner {
    scanner: Scanner,
    has_name_of_key: bool,
    /// `None` for a file that is too large to be a key.
    bytes: Option<Vec<u8>>,
}

impl FileScanner for KeyScanner {
    /// With whether the file is a private key.
    type Facts = (Facts, bool);
    const VERSION: &'static str = "keys-1";

    fn begin(path: &str, size: u64) -> Self {
        Self {
            scanner: Scanner::begin(path, size),
            has_name_of_key: path.ends_with(".pem") || path.ends_with(".key"),
            bytes: (size <= MAX_KEY_FILE).then(Vec::new),
        }
    }

    fn feed(&mut self, bytes: &[u8]) {
        self.scanner.feed(bytes);
        if let Some(kept) = &mut self.bytes {
            kept.extend_from_slice(bytes);
        }
    }

    fn finish(self) -> Self::Facts {
        let bytes = self.bytes.unwrap_or_default();
        let may_be_key = self.has_name_of_key || begins_like_a_key_file(&bytes);
        let is_key = may_be_key && holds_private_key(&String::from_utf8_lossy(&bytes));
        (self.scanner.finish(), is_key)
    }
}

/// PEM, what OpenSSL prints before it, or a cloud account's JSON. Programs and manuals that merely
/// quote a key begin otherwise.
fn begins_like_a_key_file(bytes: &[u8]) -> bool {
    const BEGINNINGS: [&str; 4] = ["-----BEGIN ", "Bag Attributes", "Certificate:", "{"];

    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let bytes = bytes.trim_ascii_start();
    BEGINNINGS
        .iter()
        .any(|beginning| bytes.starts_with(beginning.as_bytes()))
}

/// Whether a block of PEM is labelled as a private key, and has more in it than a placeholder.
fn holds_private_key(text: &str) -> bool {
    const SHORTEST_KEY: usize = 60;

    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=".contains(c);
    text.split("-----BEGIN ").skip(1).any(|block| {
        let (label, rest) = block.split_once("-----").unwrap_or_default();
        let (body, _) = rest.split_once("-----END ").unwrap_or_default();
        let mut runs = body.split(|c| !is_base64(c));
        label.contains("PRIVATE KEY") && runs.any(|run| run.len() >= SHORTEST_KEY)
    })
}

/// The `changes` of the layer that was written from `tree`, unless a private key slipped into it.
pub(crate) fn require_keys_are_named(
    tree: &Tree<PayloadFile>,
    changes: Changes<(Facts, bool)>,
) -> Result<LayerChanges> {
    let mut unnamed = Vec::new();
    for (name, entry) in put_entries(&changes) {
        let is_key = entry.as_file().is_some_and(|file| file.facts.1);
        let source = || tree.get(name)?.as_file();
        if is_key && source().is_some_and(|file| file.taken == Taken::WithItsFolder) {
            unnamed.push(name);
        }
    }
    if !unnamed.is_empty() {
        let names = text::listing(unnamed);
        let error = bad_input!("it would ship private keys that no rule names:{names}");
        return Err(error.hint("`exclude` each, or name it in the `from` of a rule of its own"));
    }

    let without_mark = |file: &Scanned<(Facts, bool)>| Scanned {
        content: file.content,
        facts: file.facts.0.clone(),
    };
    let mut plain = Vec::with_capacity(changes.len());
    for (name, change) in changes {
        // A layer that dunnage writes only ever puts.
        if let Change::Put(entry) = change {
            plain.push((name, Change::Put(entry.map(without_mark))));
        }
    }
    Ok(plain)
}
