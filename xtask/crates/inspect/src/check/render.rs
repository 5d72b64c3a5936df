//! A report for people.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_store::path;

use super::{Accepted, Finding, Floor, GPU, Normal, Report, Severity, Status};
use crate::document::{Document, Item, Style, counted, some_of};
use crate::{Coverage, Target};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// What is normal is folded into a line for each kind, and tables are left out.
    Brief,
    Verbose,
}

impl Report {
    pub fn to_text(&self) -> String {
        self.render(Style::Text, Detail::Brief)
    }

    pub fn render(&self, style: Style, detail: Detail) -> String {
        let is_verbose = detail == Detail::Verbose;
        let mut document = Document::new(style);
        for (title, severity) in [
            ("Failures", Severity::Failure),
            ("Not checked", Severity::NotChecked),
            ("Warnings", Severity::Warning),
        ] {
            document.list(title, self.alarms(severity).map(Finding::item));
        }
        document.list("Accepted", self.accepted.iter().map(Accepted::item));
        let unmatched = self.unmatched.iter().map(|it| Item::plain(it.to_string()));
        document.list("Accepted, but no longer found", unmatched);

        if is_verbose {
            let normal = self.findings.iter().filter(|it| it.normal.is_some());
            document.list("Normal", normal.map(Finding::item));
            document.list(
                "In the base image only",
                self.base.iter().map(Finding::item),
            );
        } else {
            let folded = self.folded().into_iter().map(Item::plain);
            document.list("Notes (--verbose has the details)", folded);
        }

        if is_verbose || self.checks.get(GPU) == Some(&Status::Failed) {
            document.table("NVIDIA code", &self.gpu_rows(Target::is_nvidia));
            document.table("AMD code", &self.gpu_rows(Target::is_amd));
            document.table("Metal code", &self.gpu_rows(|it| it == Target::Metal));
        }
        document.list("Runs on", self.needs(detail).into_iter().map(Item::plain));

        if is_verbose {
            document.table("Checks", &self.check_rows());
        }
        document.paragraph(&(self.summary() + &self.not_run()));
        document.finish()
    }

    /// The verdict in one line, such as `failed: 12 binaries, 1 failure, 2 warnings`.
    pub fn summary(&self) -> String {
        let mut parts = vec![match self.binaries {
            1 => "1 binary".into(),
            count => format!("{count} binaries"),
        }];

        let failures = self.alarms(Severity::Failure).count();
        if failures > 0 {
            parts.push(counted(failures, "failure"));
        }
        let warnings = self.alarms(Severity::Warning).count();
        if warnings > 0 {
            parts.push(counted(warnings, "warning"));
        }
        let not_checked = self.alarms(Severity::NotChecked).count();
        if not_checked > 0 {
            parts.push(format!("{not_checked} not checked"));
        }
        if !self.accepted.is_empty() {
            parts.push(format!("{} accepted", self.accepted.len()));
        }
        if !self.unmatched.is_empty() {
            parts.push(counted(self.unmatched.len(), "unused acceptance"));
        }

        let verdict = if self.passed() {
            Status::Passed
        } else {
            Status::Failed
        };
        format!("{verdict}: {}", parts.join(", "))
    }

    /// The findings of one severity, less those that are normal.
    fn alarms(&self, severity: Severity) -> impl Iterator<Item = &Finding> {
        let findings = self.findings.iter();
        findings.filter(move |it| it.severity == severity && it.normal.is_none())
    }

    /// Such as `; not run: dlopen, gpu`.
    fn not_run(&self) -> String {
        let mut names = Vec::new();
        for (name, status) in &self.checks {
            if *status == Status::NotRun {
                names.push(name.as_str());
            }
        }
        if names.is_empty() {
            return String::new();
        }
        format!("; not run: {}", names.join(", "))
    }

    fn folded(&self) -> Vec<String> {
        let mut files_by_kind: BTreeMap<Normal, BTreeSet<&str>> = BTreeMap::new();
        for finding in &self.findings {
            if let Some(kind) = finding.normal {
                let files = files_by_kind.entry(kind).or_default();
                files.insert(path::file_name(&finding.path));
            }
        }

        let mut lines = Vec::new();
        for (kind, files) in files_by_kind {
            let title = match kind {
                Normal::OptionalPlugin => "optional plugins that lack a library",
                Normal::VendorsGap => "NVIDIA's libraries with their usual gaps",
                Normal::CopyInWheel => "copies in wheels, which cannot hold links",
            };
            lines.push(format!("{title}: {}", some_of(files)));
        }
        if !self.base.is_empty() {
            let findings = counted(self.base.len(), "finding");
            lines.push(format!(
                "{findings} in files of the base image that the payload does not use"
            ));
        }
        lines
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

    /// The lines of "Runs on".
    fn needs(&self, detail: Detail) -> Vec<String> {
        let mut lines = Vec::from_iter(self.gpu_line());
        for (target, folders) in &self.served_by {
            if detail == Detail::Verbose && !folders.is_empty() {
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

    /// Such as `sm_80, sm_90; with JIT, sm_120; in part, sm_75`.
    fn gpu_line(&self) -> Option<String> {
        let mut groups = Vec::new();
        for (coverage, opening) in [
            (Coverage::Native, ""),
            (Coverage::JitOnly, "with JIT, "),
            (Coverage::Partial, "in part, "),
        ] {
            let targets = self.runs_on.iter().filter(|(_, own)| **own == coverage);
            let names: Vec<_> = targets.map(|(target, _)| target.to_string()).collect();
            if !names.is_empty() {
                groups.push(format!("{opening}{}", names.join(", ")));
            }
        }

        if !groups.is_empty() {
            Some(format!("GPUs: {}", groups.join("; ")))
        } else if self.gpu.is_empty() {
            None
        } else {
            Some("GPUs: none that all of its GPU code serves".into())
        }
    }

    fn check_rows(&self) -> Vec<Vec<String>> {
        let mut rows = vec![vec!["check".into(), "status".into()]];
        for (name, status) in &self.checks {
            rows.push(vec![name.clone(), status.to_string()]);
        }
        rows
    }
}

impl Finding {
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
        if !self.name.is_empty() {
            details.push(format!("name: {}", self.name));
        }
        Item {
            line: self.to_string(),
            details,
        }
    }
}

impl Accepted {
    fn item(&self) -> Item {
        Item {
            line: self.finding.to_string(),
            details: vec![
                format!("reason: {}", self.reason),
                format!("name: {}", self.finding.name),
            ],
        }
    }
}
