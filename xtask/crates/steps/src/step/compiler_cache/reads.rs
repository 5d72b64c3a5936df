//! Which files decide an object.
//!
//! The compiler lists those that it opened. That is not enough: a new header can hide one of them, or
//! answer a `__has_include`, and a list may leave out what only the GPU's pass included. But any such
//! file has a path that is made of names which the command or a directive spells out. So every file
//! of the work folder with such a path counts too, whether it was opened or not. Where macros put a
//! name together, that would not hold, and the object is not cached.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::mem;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dunnage_store::Digest;
use dunnage_store::disk::Stat;
use memchr::memmem;
use serde::{Deserialize, Serialize};

use super::call::Call;
use super::directives;
use super::launcher::Reason;
use super::layout::Layout;

/// A compiler takes `x.h.gch` in place of `x.h` without being asked.
const PRECOMPILED_ENDINGS: [&str; 2] = [".gch", ".pch"];
/// These folders of a step hold only programs.
const PROGRAM_FOLDERS: [&str; 2] = ["bin", "host"];
/// GCC takes this from the file's time.
const FILE_TIME_MACRO: &str = "__TIMESTAMP__";
const SEPARATORS: [char; 9] = [' ', ',', ':', '=', '"', '\'', '\\', '<', '>'];
const LONGEST_NAME: usize = 255;

#[derive(Serialize, Deserialize)]
pub(super) struct Reads {
    /// What the compiler listed outside the toolchain, in portable form.
    listed: Vec<String>,
    /// The names of files and folders that it may have looked for.
    names: BTreeSet<String>,
    /// Whether it may have looked in folders of any name.
    in_any_folder: bool,
}

impl Reads {
    /// `listed` is the compiler's list.
    pub fn of(listed: &[String], call: &Call) -> Result<Self, Reason> {
        let layout = call.layout;
        let is_for_gpu = call.is_for_gpu();
        let mut reads = Self {
            listed: Vec::new(),
            names: BTreeSet::new(),
            in_any_folder: call.compile.has_unpinned_sysroot(layout),
        };
        for word in call.words_with_paths() {
            if directives::has_assembler_include(word.as_bytes()) {
                return Err("an option has the assembler include a file".into());
            }
            if word.contains(FILE_TIME_MACRO) {
                return Err(format!("an option holds `{FILE_TIME_MACRO}`"));
            }
            reads.add_names_in_word(&word);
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
                reads.scan(&real, is_own, is_for_gpu)?;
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
                reads.scan(&file, true, is_for_gpu)?;
            }
        }
    }

    /// The digest of all that it names, as that is now. `None` if a file is gone.
    pub fn state(&self, layout: &Layout) -> Option<Digest> {
        let mut digests = BTreeMap::new();
        // To `#pragma once`, two names of one file are not the same as two copies.
        let mut first_names = BTreeMap::new();
        let portable = |file: PathBuf| (layout.portable(&file.to_string_lossy()), file);
        let files: BTreeMap<_, _> = self.files(layout).into_iter().map(portable).collect();
        for (name, file) in &files {
            let inode = identity(&fs::metadata(file).ok()?);
            let first_name = *first_names.entry(inode).or_insert(name);
            digests.insert(name, (Digest::of(fs::read(file).ok()?), first_name));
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

    fn scan(&mut self, file: &Path, is_own: bool, is_for_gpu: bool) -> Result<(), Reason> {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        if without_precompiled_ending(&name) != name {
            return Err(format!("`{name}` is a precompiled header"));
        }
        let text = fs::read(file).map_err(|error| format!("`{name}`: {error}"))?;
        if directives::has_assembler_include(&text) {
            return Err(format!("`{name}` has the assembler include a file"));
        }
        if is_own && memmem::find(&text, FILE_TIME_MACRO.as_bytes()).is_some() {
            return Err(format!("`{name}` holds `{FILE_TIME_MACRO}`"));
        }

        for directive in directives::in_text(&text) {
            let directive = directives::on_one_line(directive);
            // For the CPU alone, the list names what such an `#include` led to.
            let is_unlisted = || is_for_gpu && directives::includes_computed_name(&directive);
            if is_own && (directives::probes_computed_name(&directive) || is_unlisted()) {
                return Err(format!("`{name}` names a header by a macro"));
            }
            for path in directives::quoted(&directive) {
                self.add_names_in_path(path);
            }
        }
        Ok(())
    }

    /// A word may glue an option to a path, and hold several.
    fn add_names_in_word(&mut self, word: &str) {
        // A name may hold one separator while another parts the list, as in `CPATH='my code:more'`.
        let by_each = SEPARATORS.into_iter().flat_map(|it| word.split(it));
        for piece in word.split(SEPARATORS).chain(by_each).chain([word]) {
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
        let mut walk = Walk {
            reads: self,
            work: &layout.work,
            above: Vec::new(),
            started_at: BTreeSet::new(),
            files: Vec::new(),
        };
        walk.start_at(&layout.work);
        walk.files
    }

    fn has_name(&self, name: &str) -> bool {
        self.names.contains(name) || self.names.contains(without_precompiled_ending(name))
    }
}

/// A search for the files that some [`Reads`] name. It follows links.
struct Walk<'a> {
    reads: &'a Reads,
    work: &'a Path,
    /// The folders on the way here, since a link may lead back.
    above: Vec<(u64, u64)>,
    started_at: BTreeSet<PathBuf>,
    files: Vec<PathBuf>,
}

impl Walk<'_> {
    fn start_at(&mut self, folder: &Path) {
        if self.started_at.insert(folder.into()) {
            let above = mem::take(&mut self.above);
            self.descend(folder);
            self.above = above;
        }
    }

    fn descend(&mut self, folder: &Path) {
        for child in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = child.file_name();
            let name = name.to_string_lossy();
            let is_named = self.reads.has_name(&name);
            let holds_programs = folder == self.work && PROGRAM_FOLDERS.contains(&&*name);
            if holds_programs || !(is_named || self.reads.in_any_folder) {
                continue;
            }
            let at = child.path();
            // GCC also takes precompiled headers, of any name, from a folder `x.h.gch`.
            let is_precompiled = without_precompiled_ending(&name) != name;
            match fs::metadata(&at) {
                Ok(metadata) if is_named && (metadata.is_file() || is_precompiled) => {
                    self.files.push(at)
                }
                Ok(metadata) if metadata.is_dir() => self.enter(&at, identity(&metadata)),
                _ => {}
            }
        }
    }

    fn enter(&mut self, folder: &Path, identity: (u64, u64)) {
        // `LINK/..` leads to a folder whose own name may stand nowhere.
        if folder.is_symlink()
            && let Ok(real) = folder.canonicalize()
        {
            let work = self.work;
            for outer in real.ancestors().skip(1).filter(|it| it.starts_with(work)) {
                self.start_at(outer);
            }
        }
        if !self.above.contains(&identity) {
            self.above.push(identity);
            self.descend(folder);
            self.above.pop();
        }
    }
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn without_precompiled_ending(name: &str) -> &str {
    let mut endings = PRECOMPILED_ENDINGS.iter();
    endings
        .find_map(|ending| name.strip_suffix(ending))
        .unwrap_or(name)
}
