//! What `check` found, for programs and for people.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::document::{Document, Item, Style, counted};
use crate::facts::{Trouble, is_default};
use crate::{Coverage, Target};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub checks: BTreeMap<String, Status>,
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// What is wrong in the parts of a base image that the payload does not use. It fails nothing.
    pub base: Vec<Finding>,
    /// How many programs and libraries there are.
    pub binaries: usize,
    pub glibc_floor: Option<Floor>,
    pub macos_floor: Option<Floor>,
    /// By folder: for the targets that were asked for, or else for all that anything was compiled for.
    pub gpu: BTreeMap<String, BTreeMap<Target, Coverage>>,
    /// The folders that will serve each target that was asked for.
    pub served_by: BTreeMap<Target, Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    #[serde(rename = "passed")]
    Passed,
    #[serde(rename = "failed")]
    Failed,
    /// There was nothing to check, or some of it could not be read.
    #[serde(rename = "not run")]
    NotRun,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub severity: Severity,
    /// The file that it is about. It is empty for the image as a whole.
    pub path: String,
    /// Reads on from the path.
    pub message: String,
    /// The files that lead to this one, from a program or plugin on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub chain: Vec<String>,
    /// Where the loader looked, in order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub searched: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hint: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Failure,
    NotChecked,
    Warning,
}

/// The oldest version of a system that will do, and the file that needs it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Floor {
    pub version: String,
    pub set_by: String,
}

impl Finding {
    pub(super) fn failure(check: &str, path: &str, message: impl Into<String>) -> Self {
        let (check, path, message) = (check.into(), path.into(), message.into());
        Self {
            check,
            severity: Severity::Failure,
            path,
            message,
            chain: Vec::new(),
            searched: Vec::new(),
            hint: None,
        }
    }

    pub(super) fn not_checked(check: &str, path: &str, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::NotChecked,
            ..Self::failure(check, path, message)
        }
    }

    pub(super) fn warning(check: &str, path: &str, message: impl Into<String>) -> Self {
        Self::failure(check, path, message).fails_if(false)
    }

    pub(super) fn troubled(check: &str, path: &str, trouble: &Trouble) -> Self {
        match trouble {
            Trouble::Damaged(_) => Self::failure(check, path, trouble.to_string()),
            Trouble::Unsupported(_) => Self::not_checked(check, path, trouble.to_string()),
        }
    }

    pub(super) fn fails_if(self, fails: bool) -> Self {
        Self {
            severity: if fails {
                Severity::Failure
            } else {
                Severity::Warning
            },
            ..self
        }
    }

    pub(super) fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    fn item(&self) -> Item {
        let chain =
            (self.chain.len() > 1).then(|| format!("loaded by: {}", self.chain.join(" → ")));
        let searched =
            (!self.searched.is_empty()).then(|| format!("looked in: {}", self.searched.join(", ")));
        let hint = self.hint.as_ref().map(|hint| format!("hint: {hint}"));
        (
            self.to_string(),
            [chain, searched, hint].into_iter().flatten().collect(),
        )
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {}",
            if self.path.is_empty() {
                "the image"
            } else {
                &self.path
            },
            self.message
        )
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::NotRun => "not run",
        })
    }
}

impl Report {
    /// No check failed, though some may not have run.
    pub fn passed(&self) -> bool {
        self.checks.values().all(|status| *status != Status::Failed)
    }

    pub fn statuses(&self) -> BTreeMap<String, Status> {
        self.checks.clone()
    }

    pub fn to_text(&self) -> String {
        self.render(Style::Text)
    }

    pub fn to_markdown(&self) -> String {
        self.render(Style::Markdown)
    }

    /// The verdict in one line.
    pub fn summary(&self) -> String {
        let count = |severity| self.of(severity).count();
        let mut parts = vec![format!(
            "{} {}",
            self.binaries,
            if self.binaries == 1 {
                "binary"
            } else {
                "binaries"
            }
        )];
        for (severity, noun) in [
            (Severity::Failure, "failure"),
            (Severity::Warning, "warning"),
        ] {
            parts.extend((count(severity) > 0).then(|| counted(count(severity), noun)));
        }
        parts.extend(
            (count(Severity::NotChecked) > 0)
                .then(|| format!("{} not checked", count(Severity::NotChecked))),
        );
        format!(
            "{}: {}",
            if self.passed() {
                Status::Passed
            } else {
                Status::Failed
            },
            parts.join(", ")
        )
    }

    fn of(&self, severity: Severity) -> impl Iterator<Item = &Finding> {
        self.findings
            .iter()
            .filter(move |finding| finding.severity == severity)
    }

    fn render(&self, style: Style) -> String {
        let mut document = Document::new(style);
        document.list("Failures", self.of(Severity::Failure).map(Finding::item));
        document.list(
            "Not checked",
            self.of(Severity::NotChecked).map(Finding::item),
        );
        document.list("Warnings", self.of(Severity::Warning).map(Finding::item));
        document.list(
            "In the base image only",
            self.base.iter().map(Finding::item),
        );
        for (title, vendor) in [
            ("NVIDIA code", Target::Sm(0)),
            ("AMD code", Target::Gfx(0)),
            ("Metal code", Target::Metal),
        ] {
            document.table(title, &self.gpu_rows(vendor));
        }
        let served = self
            .served_by
            .iter()
            .filter(|(_, folders)| !folders.is_empty());
        let served =
            served.map(|(target, folders)| format!("{target}, served by {}", folders.join(", ")));
        let floors = [("glibc", &self.glibc_floor), ("macOS", &self.macos_floor)]
            .into_iter()
            .filter_map(|(system, floor)| {
                floor.as_ref().map(|floor| {
                    format!("{system} {} or later, for {}", floor.version, floor.set_by)
                })
            });
        document.list(
            "Runs on",
            served.chain(floors).map(|line| (line, Vec::new())),
        );
        let checks = self
            .checks
            .iter()
            .map(|(name, status)| vec![name.clone(), status.to_string()]);
        document.table(
            "Checks",
            &[vec!["check".into(), "status".into()]]
                .into_iter()
                .chain(checks)
                .collect::<Vec<_>>(),
        );
        document.paragraph(&self.summary());
        document.finish()
    }

    fn gpu_rows(&self, vendor: Target) -> Vec<Vec<String>> {
        let targets: BTreeSet<_> = self
            .gpu
            .values()
            .flat_map(BTreeMap::keys)
            .filter(|t| t.same_vendor(vendor))
            .collect();
        let mut rows = vec![
            ["folder".into()]
                .into_iter()
                .chain(targets.iter().map(ToString::to_string))
                .collect(),
        ];
        for (folder, row) in self
            .gpu
            .iter()
            .filter(|(_, row)| row.keys().any(|target| targets.contains(target)))
        {
            let cells = targets
                .iter()
                .map(|target| row.get(target).map_or("-".into(), ToString::to_string));
            rows.push([folder.clone()].into_iter().chain(cells).collect());
        }
        rows
    }
}
