//! What `diff` found, for programs and for people.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::document::{Document, Item, Style, counted, some_of};
use crate::facts::is_default;

/// Each pair is old, then new.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diff {
    pub entries: [usize; 2],
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub changed: Vec<Changed>,
    pub sonames: Vec<Change>,
    pub links: Vec<Change>,
    pub glibc_floor: [Option<String>; 2],
    pub gpu_coverage: Vec<Change>,
    /// How many files of rocBLAS and hipBLASLt data there are for each processor.
    pub kernels: BTreeMap<String, [usize; 2]>,
    pub config: Vec<Change>,
    pub pins: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub name: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// An entry that both sides have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Changed {
    pub path: String,
    /// Content, mode, owner and the like.
    pub aspects: Vec<Change>,
    #[serde(skip_serializing_if = "is_default")]
    pub needed: Names,
    #[serde(skip_serializing_if = "is_default")]
    pub exports: Names,
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_code: Option<GpuChange>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Names {
    pub added: Vec<String>,
    pub removed: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuChange {
    Identical,
    Differs,
    NotCompared,
}

impl Names {
    pub(super) fn between([old, new]: [BTreeSet<String>; 2]) -> Self {
        Self {
            added: new.difference(&old).cloned().collect(),
            removed: old.difference(&new).cloned().collect(),
        }
    }

    fn lines(&self, what: &str) -> Vec<String> {
        let lists = [("removed", &self.removed), ("added", &self.added)]
            .into_iter()
            .filter(|(_, names)| !names.is_empty());
        lists
            .map(|(verb, names)| format!("{what} {verb}: {}", some_of(names)))
            .collect()
    }
}

impl Changed {
    fn item(&self) -> Item {
        let mut lines: Vec<_> = self.aspects.iter().map(Change::line).collect();
        lines.extend(self.needed.lines("needed libraries"));
        lines.extend(self.exports.lines("exported symbols"));
        lines.extend(self.gpu_code.map(|change| {
            String::from(match change {
                GpuChange::Identical => "GPU code identical: only host code moved",
                GpuChange::Differs => "GPU code differs",
                GpuChange::NotCompared => "GPU code not compared",
            })
        }));
        (self.path.clone(), lines)
    }
}

impl Diff {
    /// The file systems and the run configuration are the same.
    pub fn is_same(&self) -> bool {
        self.added.is_empty()
            && self.removed.is_empty()
            && self.changed.is_empty()
            && self.config.is_empty()
    }

    /// One line for a release record: `1863 = 1863 entries, no SONAME or symlink change, 96/96 gfx1151 kernels`.
    pub fn summary(&self) -> String {
        let [old, new] = self.entries;
        let counts = [
            (self.added.len(), "added"),
            (self.removed.len(), "removed"),
            (self.changed.len(), "changed"),
        ];
        let counts: Vec<_> = counts
            .iter()
            .filter(|(n, _)| *n > 0)
            .map(|(n, verb)| format!("{n} {verb}"))
            .collect();
        let counts = if counts.is_empty() {
            String::new()
        } else {
            format!(" ({})", counts.join(", "))
        };
        let mut parts = vec![format!(
            "{old} {} {new} entries{counts}",
            if old == new { "=" } else { "→" }
        )];
        parts.push(match (self.sonames.len(), self.links.len()) {
            (0, 0) => "no SONAME or symlink change".into(),
            (sonames, links) => format!(
                "{}, {}",
                counted(sonames, "SONAME change"),
                counted(links, "symlink change")
            ),
        });
        parts.extend(
            self.kernels
                .iter()
                .map(|(processor, [old, new])| format!("{old}/{new} {processor} kernels")),
        );
        parts.extend(
            self.floor_change()
                .map(|change| change.line().replace(':', "")),
        );
        for (changes, noun) in [
            (&self.gpu_coverage, "GPU coverage change"),
            (&self.config, "configuration change"),
        ] {
            parts.extend((!changes.is_empty()).then(|| counted(changes.len(), noun)));
        }
        parts.join(", ")
    }

    pub fn to_text(&self) -> String {
        self.render(Style::Text)
    }

    pub fn to_markdown(&self) -> String {
        self.render(Style::Markdown)
    }

    fn floor_change(&self) -> Option<Change> {
        let [old, new] = self.glibc_floor.clone();
        (old != new).then(|| Change {
            name: "glibc floor".into(),
            old,
            new,
        })
    }

    fn render(&self, style: Style) -> String {
        let mut document = Document::new(style);
        for (title, paths) in [("Added", &self.added), ("Removed", &self.removed)] {
            document.list(title, paths.iter().map(|path| (path.clone(), Vec::new())));
        }
        document.list("Changed", self.changed.iter().map(Changed::item));
        for (title, changes) in [
            ("SONAMEs", &self.sonames),
            ("C library", &Vec::from_iter(self.floor_change())),
            ("GPU coverage", &self.gpu_coverage),
            ("Run configuration", &self.config),
            ("Pinned sources and patches", &self.pins),
        ] {
            document.list(
                title,
                changes.iter().map(|change| (change.line(), Vec::new())),
            );
        }
        document.paragraph(&self.summary());
        document.finish()
    }
}
