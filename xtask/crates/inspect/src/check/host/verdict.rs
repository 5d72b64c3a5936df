//! The verdict on one host, for programs and for people.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::check::{Accepted, Finding, GPU, HOST, Report, Severity};
use crate::document::{Document, Item, Style, counted, some_of};
use crate::{Coverage, Host, Target};

/// Alternative folders are few. More than this are parts of one whole, and are only counted.
const FOLDERS_NAMED: usize = 3;

#[derive(Clone, Debug, Serialize)]
pub struct HostVerdict {
    pub profile: Host,
    /// Nothing fails, on this host or on all.
    pub runs: bool,
    /// Those that come from this host, the gravest first.
    pub findings: Vec<Finding>,
    /// For each GPU, the folders that serve it, and how well.
    pub gpus: BTreeMap<Target, BTreeMap<String, Coverage>>,
    /// The folders that serve all of a vendor's GPUs.
    pub serving_all: Vec<String>,
    /// The files that need a newer driver.
    pub too_new: BTreeSet<String>,
}

impl HostVerdict {
    pub(super) fn new(
        host: &Host,
        serving_all: Vec<String>,
        too_new: BTreeSet<String>,
        report: Report,
    ) -> Self {
        let mut gpus = BTreeMap::new();
        for (target, folders) in &report.served_by {
            let with_coverage = |folder: &String| (folder.clone(), report.gpu[folder][target]);
            gpus.insert(*target, folders.iter().map(with_coverage).collect());
        }

        let runs = report.passed();
        let mut findings = report.findings;
        // What the check of GPU code only warns of is in the lines about each GPU.
        findings
            .retain(|it| it.check == HOST || it.check == GPU && it.severity != Severity::Warning);
        for Accepted { finding, reason } in report.accepted {
            if [GPU, HOST].contains(&&*finding.check) && finding.severity == Severity::Failure {
                findings.push(finding.fails_if(false).hint(format!("accepted: {reason}")));
            }
        }
        Self {
            profile: host.clone(),
            runs,
            findings,
            gpus,
            serving_all,
            too_new,
        }
    }

    /// Whether the host has what the image needs, whatever else is wrong with the image.
    pub fn suits(&self) -> bool {
        let mut findings = self.findings.iter();
        findings.all(|finding| finding.severity != Severity::Failure)
    }

    /// `name` is what the user calls the host.
    pub fn to_text(&self, name: &str) -> String {
        self.render(name, Style::Text)
    }

    pub fn to_markdown(&self, name: &str) -> String {
        self.render(name, Style::Markdown)
    }

    fn render(&self, name: &str, style: Style) -> String {
        let mut items: Vec<Item> = self.finding_items();
        items.extend(self.gpu_lines().into_iter().map(Item::plain));
        let absent = self.absent_keys();
        if !absent.is_empty() {
            let line = format!("not in the profile, so not checked: {}", absent.join(", "));
            items.push(Item::plain(line));
        }

        let verdict = match (self.runs, self.suits()) {
            (true, _) => "will run",
            (false, true) => "will not run, as the image fails its own checks",
            (false, false) => "will not run",
        };
        let mut document = Document::new(style);
        document.paragraph(&format!("{name}: {verdict}"));
        document.list(&format!("Host: {}", self.profile), items);
        document.finish()
    }

    /// An old driver stops every library at once, so the first of them stands for the rest.
    fn finding_items(&self) -> Vec<Item> {
        let is_too_new = |it: &&Finding| it.check == GPU && self.too_new.contains(&it.path);
        let (too_new, others): (Vec<_>, Vec<_>) = self.findings.iter().partition(is_too_new);

        let mut items = Vec::new();
        if let Some((first, rest)) = too_new.split_first() {
            let mut item = labelled(first);
            if !rest.is_empty() {
                let more = counted(rest.len(), "more file");
                item.details
                    .push(format!("a newer driver is also needed by {more}"));
            }
            items.push(item);
        }
        items.extend(others.into_iter().map(labelled));
        items
    }

    fn gpu_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        // Beside a failure they would read as if all were well.
        if !self.suits() {
            return lines;
        }
        for (gpu, folders) in self.gpus.iter().filter(|(_, it)| !it.is_empty()) {
            let named = folders.iter().map(|(folder, coverage)| match coverage {
                Coverage::JitOnly => format!("{folder} (JIT only)"),
                _ => folder.clone(),
            });
            lines.push(format!(
                "{gpu} is served by {}",
                named_or_counted(named.collect())
            ));
        }
        if self.gpus.len() > 1 && (1..=FOLDERS_NAMED).contains(&self.serving_all.len()) {
            let folders = some_of(&self.serving_all);
            lines.push(format!("all of its GPUs are served by {folders}"));
        }
        lines
    }

    /// Only those that could matter to such a host.
    fn absent_keys(&self) -> Vec<&'static str> {
        let host = &self.profile;
        let may_have_nvidia = host.gpus.is_none() || host.nvidia_gpus().next().is_some();
        let machine = host.os_and_architecture();
        let may_be_x86 = machine.is_none_or(|(_, it)| it == "amd64");
        let keys = [
            ("gpus", host.gpus.is_none()),
            (
                "nvidia_driver",
                may_have_nvidia && host.nvidia_driver.is_none(),
            ),
            ("platform", host.platform.is_none()),
            ("cpu_level", may_be_x86 && host.cpu_level.is_none()),
            ("page_size", host.page_size.is_none()),
            ("kernel", host.kernel.is_none()),
        ];
        let absent = keys.into_iter().filter(|(_, is_absent)| *is_absent);
        absent.map(|(key, _)| key).collect()
    }
}

fn named_or_counted(folders: Vec<String>) -> String {
    if folders.len() <= FOLDERS_NAMED {
        folders.join(", ")
    } else {
        counted(folders.len(), "folder")
    }
}

fn labelled(finding: &Finding) -> Item {
    let label = match finding.severity {
        Severity::Failure => "failure",
        Severity::NotChecked => "not checked",
        Severity::Warning => "warning",
    };
    let item = finding.item();
    Item {
        line: format!("{label}: {}", item.line),
        ..item
    }
}
