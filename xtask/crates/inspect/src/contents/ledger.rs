//! One line for each file that a layer stores: where it is, whose it is, and whether it could go.

use dunnage_store::{Scanned, Tree};

use super::waste::{self, Waste};
use crate::{CheckOptions, Facts, Packages, Target};

/// A regular file in a layer. A hard link stores nothing, and so is not one.
#[derive(Clone, Copy)]
pub struct StoredFile<'a> {
    /// Counted from 0, lowest first.
    pub layer: usize,
    pub path: &'a str,
    pub scanned: &'a Scanned<Facts>,
}

/// Accounts for every byte of an image's files, once.
pub struct Ledger<'a> {
    pub(crate) lines: Vec<Line<'a>>,
    pub(crate) packages: Packages<'a>,
    pub(crate) targets: Vec<Target>,
}

pub(crate) struct Line<'a> {
    /// Of a file with hard links, the path with the best claim to it.
    pub file: StoredFile<'a>,
    /// Its position in [`Packages::all`].
    pub package: Option<usize>,
    pub waste: Option<Waste>,
}

impl Line<'_> {
    pub fn size(&self) -> u64 {
        self.file.scanned.content.size
    }

    pub fn facts(&self) -> &Facts {
        &self.file.scanned.facts
    }

    pub fn is_hidden(&self) -> bool {
        self.waste == Some(Waste::HIDDEN)
    }

    /// How strongly its path stands for the file.
    fn claim(&self) -> impl Ord {
        let is_needed = self.waste.is_none();
        (!self.is_hidden(), is_needed, self.package.is_some())
    }
}

impl<'a> Ledger<'a> {
    /// `tree` is what a container sees, with each file as its position in `stored`.
    pub fn of(tree: &'a Tree<usize>, stored: &[StoredFile<'a>], options: &CheckOptions) -> Self {
        let facts = |position: &usize| &stored[*position].scanned.facts;
        let packages = Packages::of(tree, facts);
        let places = waste::Places::of(tree, facts, options);

        // A file is hidden until a path turns out to lead to it.
        let hidden = |file: &StoredFile<'a>| Line {
            file: *file,
            package: None,
            waste: Some(Waste::HIDDEN),
        };
        let mut lines: Vec<_> = stored.iter().map(hidden).collect();
        for (path, &position) in tree.files() {
            let seen = Line {
                file: StoredFile {
                    path,
                    ..stored[position]
                },
                package: packages.position_of_owner(path),
                waste: places.waste_at(path),
            };
            // uv and conda link installed files to their caches. Those cost nothing in the cache.
            if seen.claim() > lines[position].claim() {
                lines[position] = seen;
            }
        }

        let targets = options.targets_and_overrides();
        waste::mark_second_cuda(&mut lines, &targets);
        waste::mark_identical(&mut lines);
        Self {
            lines,
            packages,
            targets,
        }
    }
}
