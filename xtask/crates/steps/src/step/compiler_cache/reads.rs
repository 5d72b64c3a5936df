//! Which files decide an object.
//!
//! The compiler lists those that it opened. That is not enough: a new header can hide one of them, or
//! answer a `__has_include`, and a list may leave out what only the GPU's pass included. But any such
//! file has a path that is made of names which the command or a directive spells out. So every file
//! of the work folder with such a path counts too, whether it was opened or not.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dunnage_store::Digest;
use dunnage_store::disk::Stat;
use memchr::memmem;
use serde::{Deserialize, Serialize};

use super::launcher::Reason;
use super::layout::Layout;

/// The assembler reads files that no list names, and GCC takes `__TIMESTAMP__` from a file's time.
const UNTRACKED_WORDS: [&str; 3] = [".incbin", ".include ", "__TIMESTAMP__"];
/// A compiler takes `x.h.gch` in place of `x.h` without being asked.
const PRECOMPILED_ENDINGS: [&str; 2] = [".gch", ".pch"];
/// These folders of a step hold only programs.
const PROGRAM_FOLDERS: [&str; 2] = ["bin", "host"];
const LONGEST_NAME: usize = 255;

#[derive(Serialize, Deserialize)]
pub(super) struct Reads {
    /// What the compiler listed outside the toolchain, in portable form. The source is the first.
    pub listed: Vec<String>,
    /// The names of files and folders that it may have looked for.
    names: BTreeSet<String>,
}

impl Reads {
    /// `listed` is the compiler's list, and `words` are all of the command that may hold a path.
    pub fn of(listed: &[String], words: &[String], layout: &Layout) -> Result<Self, Reason> {
        let mut reads = Self {
            listed: Vec::new(),
            names: BTreeSet::new(),
        };
        for word in words {
            reads.add_names_in_word(word);
        }

        let mut scanned = BTreeSet::new();
        for file in listed {
            let real = Path::new(file).canonicalize();
            let real = real.map_err(|error| format!("it lists `{file}`: {error}"))?;
            let portable = layout.portable(file);
            reads.add_names_in_path(&portable);
            let is_own = !real.starts_with(&layout.toolchain);
            if is_own && !reads.listed.contains(&portable) {
                reads.listed.push(portable);
            }
            if scanned.insert(real.clone()) {
                reads.scan(&real, is_own)?;
            }
        }

        // A file that was not opened may name others.
        loop {
            let mut named = reads.named_files(layout);
            named.retain(|file| scanned.insert(file.clone()));
            if named.is_empty() {
                return Ok(reads);
            }
            for file in named {
                reads.scan(&file, true)?;
            }
        }
    }

    /// The digest of all that it names, as that is now. `None` if a file is gone.
    pub fn state(&self, layout: &Layout) -> Option<Digest> {
        let mut digests = BTreeMap::new();
        for file in self.files(layout) {
            let name = layout.portable(&file.to_string_lossy());
            digests.insert(name, Digest::of(fs::read(file).ok()?));
        }
        Some(Digest::of_value(&digests))
    }

    /// Whether a file was written after `time`, so that the compiler may have read something else.
    pub fn has_changed_since(&self, time: i64, layout: &Layout) -> bool {
        let is_older = |file: &PathBuf| {
            fs::metadata(file).is_ok_and(|metadata| Stat::from(&metadata).changed <= time)
        };
        !self.files(layout).iter().all(is_older)
    }

    fn files(&self, layout: &Layout) -> BTreeSet<PathBuf> {
        let listed = self.listed.iter().map(|file| layout.local(file).into());
        listed.chain(self.named_files(layout)).collect()
    }

    fn scan(&mut self, file: &Path, is_own: bool) -> Result<(), Reason> {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        if without_precompiled_ending(&name) != name {
            return Err(format!("`{name}` is a precompiled header"));
        }
        let text = fs::read(file).map_err(|error| format!("`{name}`: {error}"))?;
        let is_there = |word: &&&str| memmem::find(&text, word.as_bytes()).is_some();
        if is_own && let Some(word) = UNTRACKED_WORDS.iter().find(is_there) {
            return Err(format!("`{name}` holds `{}`", word.trim_end()));
        }

        for directive in directives(&text) {
            for path in quoted(&String::from_utf8_lossy(directive)) {
                self.add_names_in_path(path);
            }
        }
        Ok(())
    }

    /// A word may glue an option to a path, and hold several.
    fn add_names_in_word(&mut self, word: &str) {
        let pieces = word.split([' ', ',', ':', '=', '"', '\'', '\\', '<', '>']);
        for piece in pieces.chain([word]) {
            self.add_names_in_path(piece);
            if let Some(path) = super::arguments::glued_path(piece) {
                self.add_names_in_path(path);
            }
        }
    }

    fn add_names_in_path(&mut self, path: &str) {
        for name in path.split('/') {
            if name.len() <= LONGEST_NAME && !self.names.contains(name) {
                self.names.insert(name.into());
            }
        }
    }

    /// The files of the work folder whose paths are made of `names` alone.
    fn named_files(&self, layout: &Layout) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for (child, metadata) in self.named_children(&layout.work) {
            let holds_programs = PROGRAM_FOLDERS.iter().any(|name| child.ends_with(name));
            if !holds_programs {
                self.descend(child, &metadata, &mut Vec::new(), &mut files);
            }
        }
        files
    }

    /// Links are followed. `above` has the folders on the way here, since a link may lead back.
    fn descend(
        &self,
        at: PathBuf,
        metadata: &Metadata,
        above: &mut Vec<(u64, u64)>,
        files: &mut Vec<PathBuf>,
    ) {
        let identity = (metadata.dev(), metadata.ino());
        if metadata.is_file() {
            files.push(at);
        } else if metadata.is_dir() && !above.contains(&identity) {
            above.push(identity);
            for (child, metadata) in self.named_children(&at) {
                self.descend(child, &metadata, above, files);
            }
            above.pop();
        }
    }

    fn named_children(&self, folder: &Path) -> Vec<(PathBuf, Metadata)> {
        let mut named = Vec::new();
        for child in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = child.file_name();
            let name = name.to_string_lossy();
            let is_named = self.names.contains(&*name)
                || self.names.contains(without_precompiled_ending(&name));
            if is_named && let Ok(metadata) = fs::metadata(child.path()) {
                named.push((child.path(), metadata));
            }
        }
        named
    }
}

fn without_precompiled_ending(name: &str) -> &str {
    let mut endings = PRECOMPILED_ENDINGS.iter();
    endings
        .find_map(|ending| name.strip_suffix(ending))
        .unwrap_or(name)
}

/// From each `#` to the end of its line, with the lines that continue it. Taking too much is safe.
fn directives(mut text: &[u8]) -> Vec<&[u8]> {
    let mut directives = Vec::new();
    while let Some(start) = memchr::memchr(b'#', text) {
        let rest = &text[start..];
        let is_continued = |end: usize| rest[..end].trim_ascii_end().ends_with(b"\\");
        let end = memchr::memchr_iter(b'\n', rest).find(|end| !is_continued(*end));
        let (directive, after) = rest.split_at(end.unwrap_or(rest.len()));
        directives.push(directive);
        text = after;
    }
    directives
}

/// What stands between quotes or angle brackets.
fn quoted(directive: &str) -> impl Iterator<Item = &str> {
    let in_quotes = directive.split('"').skip(1).step_by(2);
    let after_brackets = directive.split('<').skip(1);
    in_quotes.chain(after_brackets.filter_map(|rest| Some(rest.split_once('>')?.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_spell_a_header_is_found() {
        let text = "#include <a/b.h>\r\n  # include \"c d.h\"\nputs(\"no\");\n\
            #if X < 2 && \\\r\n  HAS_INCLUDE(<e.h>)\n/* */ #define F \"f.h\"";
        let found: Vec<_> = directives(text.as_bytes())
            .into_iter()
            .flat_map(|directive| quoted(str::from_utf8(directive).unwrap()))
            .collect();
        assert_eq!(found, ["a/b.h", "c d.h", "e.h", "f.h"]);
    }
}
