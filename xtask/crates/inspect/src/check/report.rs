//! What `check` found, for programs and for people.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Floors, LAYERS};
use crate::document::{Document, Item, Style, counted};
use crate::facts::{Trouble, is_default};
use crate::{Coverage, Target};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub checks: BTreeMap<String, Status>,
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// Faults in the parts of a base image that the payload does not use. They fail nothing.
    pub base: Vec<Finding>,
    /// How many programs and libraries there are.
    pub binaries: usize,
    pub glibc_floor: Option<Floor>,
    pub macos_floor: Option<Floor>,
    /// What the image asks of a Linux host.
    #[serde(default, skip_serializing_if = "is_default")]
    pub floors: Floors,
    /// Coverage by folder and target. The targets are those that were asked for, or else all that
    /// anything was compiled for.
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
    /// The rest of a sentence that begins with the path.
    pub message: String,
    /// The files that load this one, starting with a program or plugin.
    #[serde(default, skip_serializing_if = "is_default")]
    pub chain: Vec<String>,
    /// Where the loader looked, in order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub searched: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hint: Option<String>,
}

/// The gravest sorts first.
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

/// A reason for a container engine to refuse an image's layers.
pub struct LayerFault {
    /// The entry that it is about. It is empty for the image as a whole.
    pub path: String,
    /// The rest of a sentence that begins with the path.
    pub message: String,
    pub stops_every_engine: bool,
}

impl Floor {
    /// The highest of the versions that some files need, and the first file that needs it.
    pub(super) fn highest<'a, V: Copy + Ord + ToString>(
        needs: impl IntoIterator<Item = (&'a str, V)>,
    ) -> Option<Self> {
        let (path, version) = needs.into_iter().min_by_key(|(_, it)| Reverse(*it))?;
        Some(Self {
            version: version.to_string(),
            set_by: path.into(),
        })
    }
}

impl Finding {
    pub(super) fn failure(check: &str, path: &str, message: impl Into<String>) -> Self {
        Self {
            check: check.into(),
            severity: Severity::Failure,
            path: path.into(),
            message: message.into(),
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
        Self {
            severity: Severity::Warning,
            ..Self::failure(check, path, message)
        }
    }

    pub(super) fn troubled(check: &str, path: &str, trouble: &Trouble) -> Self {
        match trouble {
            Trouble::Damaged(_) => Self::failure(check, path, trouble.to_string()),
            Trouble::Unsupported(_) => Self::not_checked(check, path, trouble.to_string()),
        }
    }

    /// Makes it a failure if `fails`, and otherwise a warning.
    pub(super) fn fails_if(self, fails: bool) -> Self {
        let severity = if fails {
            Severity::Failure
        } else {
            Severity::Warning
        };
        Self { severity, ..self }
    }

    pub(super) fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    pub(super) fn loaded_by(self, chain: Vec<String>) -> Self {
        Self { chain, ..self }
    }

    pub(super) fn item(&self) -> Item {
        let mut details = Vec::new();
        if self.chain.len() > 1 {
            details.push(format!("loaded by: {}", self.chain.join(" → ")));
        }
        if !self.searched.is_empty() {
            details.push(format!("looked in: {}", self.searched.join(", ")));
        }
        if let Some(hint) = &self.hint {
            details.push(format!("hint: {hint}"));
        }
        Item {
            line: self.to_string(),
            details,
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = match self.path.as_str() {
            "" => "the image",
            path => path,
        };
        write!(f, "{subject} {}", self.message)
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

    /// Adds the check of layers, which a tree of files cannot show.
    pub fn with_layers(mut self, faults: Vec<LayerFault>) -> Self {
        let mut status = Status::Passed;
        for fault in faults {
            if fault.stops_every_engine {
                status = Status::Failed;
            }
            let finding = Finding::failure(LAYERS, &fault.path, fault.message);
            self.findings
                .push(finding.fails_if(fault.stops_every_engine));
        }
        self.findings.sort_by_key(|finding| finding.severity);
        self.checks.insert(LAYERS.into(), status);
        self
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

    /// The verdict in one line, such as `failed: 12 binaries, 1 failure, 2 warnings`.
    pub fn summary(&self) -> String {
        let mut parts = vec![match self.binaries {
            1 => "1 binary".into(),
            count => format!("{count} binaries"),
        }];

        let failures = self.findings_of(Severity::Failure).count();
        if failures > 0 {
            parts.push(counted(failures, "failure"));
        }
        let warnings = self.findings_of(Severity::Warning).count();
        if warnings > 0 {
            parts.push(counted(warnings, "warning"));
        }
        let not_checked = self.findings_of(Severity::NotChecked).count();
        if not_checked > 0 {
            parts.push(format!("{not_checked} not checked"));
        }

        let verdict = if self.passed() {
            Status::Passed
        } else {
            Status::Failed
        };
        format!("{verdict}: {}", parts.join(", "))
    }

    fn findings_of(&self, severity: Severity) -> impl Iterator<Item = &Finding> {
        self.findings
            .iter()
            .filter(move |finding| finding.severity == severity)
    }

    fn render(&self, style: Style) -> String {
        let mut document = Document::new(style);
        for (title, severity) in [
            ("Failures", Severity::Failure),
            ("Not checked", Severity::NotChecked),
            ("Warnings", Severity::Warning),
        ] {
            document.list(title, self.findings_of(severity).map(Finding::item));
        }
        let in_base = self.base.iter().map(Finding::item);
        document.list("In the base image only", in_base);

        document.table("NVIDIA code", &self.gpu_rows(Target::is_nvidia));
        document.table("AMD code", &self.gpu_rows(Target::is_amd));
        document.table("Metal code", &self.gpu_rows(|it| it == Target::Metal));

        document.list("Runs on", self.runs_on().into_iter().map(Item::plain));
        document.table("Checks", &self.check_rows());
        document.paragraph(&self.summary());
        document.finish()
    }

    /// The coverage table of one vendor, with its heading.
    fn gpu_rows(&self, is_of_vendor: fn(Target) -> bool) -> Vec<Vec<String>> {
        let targets: BTreeSet<Target> = self
            .gpu
            .values()
            .flat_map(|coverage| coverage.keys().copied())
            .filter(|target| is_of_vendor(*target))
            .collect();

        let mut heading = vec!["folder".to_owned()];
        heading.extend(targets.iter().map(Target::to_string));
        let mut rows = vec![heading];

        for (folder, coverage) in &self.gpu {
            if !coverage.keys().copied().any(is_of_vendor) {
                continue;
            }
            let mut row = vec![folder.clone()];
            for target in &targets {
                row.push(coverage.get(target).map_or("-".into(), Coverage::to_string));
            }
            rows.push(row);
        }
        rows
    }

    fn runs_on(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (target, folders) in &self.served_by {
            if !folders.is_empty() {
                lines.push(format!("{target}, served by {}", folders.join(", ")));
            }
        }
        for (system, floor) in [("glibc", &self.glibc_floor), ("macOS", &self.macos_floor)] {
            if let Some(Floor { version, set_by }) = floor {
                lines.push(format!("{system} {version} or later, for {set_by}"));
            }
        }
        lines.extend(self.floors.lines());
        lines
    }

    fn check_rows(&self) -> Vec<Vec<String>> {
        let mut rows = vec![vec!["check".into(), "status".into()]];
        for (name, status) in &self.checks {
            rows.push(vec![name.clone(), status.to_string()]);
        }
        rows
    }
}
