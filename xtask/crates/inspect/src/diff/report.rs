//! What `diff` found, for programs and for people.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Pull;
use super::packages::PackageChange;
use crate::document::{Document, Item, Style, counted, some_of};
use crate::facts::is_default;

/// How much of a digest is shown: people compare only its start.
const SHORT_DIGEST: usize = "sha256:".len() + 12;

/// Each pair is old, then new.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diff {
    pub entries: [usize; 2],
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub changed: Vec<Changed>,
    /// The packages that own any of those paths, or whose versions differ.
    pub packages: Vec<PackageChange>,
    pub sonames: Vec<Change>,
    pub links: Vec<Change>,
    pub glibc_floor: [Option<String>; 2],
    pub gpu_coverage: Vec<Change>,
    /// How many files of rocBLAS and hipBLASLt data there are for each processor.
    pub kernels: BTreeMap<String, [usize; 2]>,
    pub config: Vec<Change>,
    pub pins: Vec<Change>,
    /// Only whole images have it.
    pub pull: Option<Pull>,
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

impl Change {
    /// One change for each name whose value differs, in order.
    pub(super) fn between(
        old: &BTreeMap<String, String>,
        new: &BTreeMap<String, String>,
    ) -> Vec<Self> {
        let names: BTreeSet<_> = old
            .keys()
            .chain(new.keys())
            .filter(|name| old.get(*name) != new.get(*name))
            .collect();
        names
            .into_iter()
            .map(|name| Self {
                name: name.clone(),
                old: old.get(name).cloned(),
                new: new.get(name).cloned(),
            })
            .collect()
    }

    fn line(&self) -> String {
        format!("{}: {} → {}", self.name, shown(&self.old), shown(&self.new))
    }
}

pub(super) fn shown(value: &Option<String>) -> &str {
    match value.as_deref() {
        None => "(none)",
        Some(digest) if digest.starts_with("sha256:") => {
            digest.get(..SHORT_DIGEST).unwrap_or(digest)
        }
        Some(value) => value,
    }
}

impl Names {
    pub(super) fn between(old: &BTreeSet<String>, new: &BTreeSet<String>) -> Self {
        Self {
            added: new.difference(old).cloned().collect(),
            removed: old.difference(new).cloned().collect(),
        }
    }

    fn lines(&self, what: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for (verb, names) in [("removed", &self.removed), ("added", &self.added)] {
            if !names.is_empty() {
                lines.push(format!("{what} {verb}: {}", some_of(names)));
            }
        }
        lines
    }
}

impl GpuChange {
    fn line(self) -> &'static str {
        match self {
            Self::Identical => "GPU code identical: only host code moved",
            Self::Differs => "GPU code differs",
            Self::NotCompared => "GPU code not compared",
        }
    }
}

impl Changed {
    fn item(&self) -> Item {
        let mut lines: Vec<_> = self.aspects.iter().map(Change::line).collect();
        lines.extend(self.needed.lines("needed libraries"));
        lines.extend(self.exports.lines("exported symbols"));
        if let Some(change) = self.gpu_code {
            lines.push(change.line().into());
        }
        Item {
            line: self.path.clone(),
            details: lines,
        }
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

    /// One line for a release record, such as
    /// `1863 = 1863 entries, no SONAME or symlink change, 96/96 gfx1151 kernels`.
    pub fn summary(&self) -> String {
        let mut parts = vec![self.entry_counts()];

        if self.sonames.is_empty() && self.links.is_empty() {
            parts.push("no SONAME or symlink change".into());
        } else {
            parts.push(counted(self.sonames.len(), "SONAME change"));
            parts.push(counted(self.links.len(), "symlink change"));
        }
        for (processor, [old, new]) in &self.kernels {
            parts.push(format!("{old}/{new} {processor} kernels"));
        }
        if let Some(Change { name, old, new }) = self.floor_change() {
            parts.push(format!("{name} {} → {}", shown(&old), shown(&new)));
        }
        if !self.gpu_coverage.is_empty() {
            parts.push(counted(self.gpu_coverage.len(), "GPU coverage change"));
        }
        if !self.config.is_empty() {
            parts.push(counted(self.config.len(), "configuration change"));
        }
        parts.join(", ")
    }

    pub fn to_text(&self) -> String {
        self.render(Style::Text)
    }

    pub fn to_markdown(&self) -> String {
        self.render(Style::Markdown)
    }

    /// Such as `10 → 11 entries (1 added, 2 changed)`.
    fn entry_counts(&self) -> String {
        let [old, new] = self.entries;
        let sign = if old == new { "=" } else { "→" };
        let totals = format!("{old} {sign} {new} entries");

        let mut details = Vec::new();
        for (count, verb) in [
            (self.added.len(), "added"),
            (self.removed.len(), "removed"),
            (self.changed.len(), "changed"),
        ] {
            if count > 0 {
                details.push(format!("{count} {verb}"));
            }
        }

        if details.is_empty() {
            totals
        } else {
            format!("{totals} ({})", details.join(", "))
        }
    }

    fn floor_change(&self) -> Option<Change> {
        let [old, new] = self.glibc_floor.clone();
        if old == new {
            return None;
        }
        Some(Change {
            name: "glibc floor".into(),
            old,
            new,
        })
    }

    fn render(&self, style: Style) -> String {
        let mut document = Document::new(style);
        let packages = self.packages.iter().map(PackageChange::line);
        document.list("Packages", packages.map(Item::plain));
        document.list("Added", self.added.iter().map(Item::plain));
        document.list("Removed", self.removed.iter().map(Item::plain));
        document.list("Changed", self.changed.iter().map(Changed::item));
        for (title, changes) in [
            ("SONAMEs", &self.sonames),
            ("C library", &Vec::from_iter(self.floor_change())),
            ("GPU coverage", &self.gpu_coverage),
            ("Run configuration", &self.config),
            ("Pinned sources and patches", &self.pins),
        ] {
            document.list(title, changes.iter().map(Change::line).map(Item::plain));
        }
        if let Some(pull) = &self.pull {
            document.paragraph(&format!("new for a host that has the first image: {pull}"));
        }
        document.paragraph(&self.summary());
        document.finish()
    }
}
