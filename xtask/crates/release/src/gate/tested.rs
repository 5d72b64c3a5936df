//! What a gate tested and what it did not, as every verb shows it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use dunnage_inspect::{Acceptance, Accepted, Host, Status, Target};
use dunnage_store::text;
use serde::Serialize;

use super::Gate;

/// A run may skip hundreds of checks. `--json` has them all.
const SKIPS_SHOWN: usize = 6;

#[derive(Clone, Debug, Serialize)]
pub struct Tested {
    /// For each target, the checks that ran on it. `None` if the gate does not say.
    pub targets: BTreeMap<Target, Option<Vec<String>>>,
    /// The machine that the gate ran on.
    pub host: Option<Host>,
    /// The gate's own checks that did not run.
    pub not_run: Vec<String>,
    /// The checks that its runs skipped.
    pub skipped: BTreeSet<String>,
    /// The native steps that could read more than their inputs.
    pub unconfined: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub accepted: Vec<Accepted>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unmatched: Vec<Acceptance>,
}

impl Gate {
    pub fn tested(&self) -> Tested {
        let targets = match &self.tested_by {
            Some(tested_by) => {
                let known = tested_by.iter();
                known
                    .map(|(target, by)| (*target, Some(by.clone())))
                    .collect()
            }
            None => self.targets.iter().map(|target| (*target, None)).collect(),
        };
        Tested {
            targets,
            host: self.host.clone(),
            not_run: self.checks_that(Status::NotRun).map(Into::into).collect(),
            unconfined: self.unconfined_steps().into(),
            accepted: self.accepted.clone(),
            unmatched: self.unmatched.clone(),
            skipped: self.runs.iter().flat_map(|run| run.skipped()).collect(),
        }
    }
}

impl Tested {
    /// The targets on which nothing is known to have run.
    pub fn untested_targets(&self) -> impl Iterator<Item = Target> {
        let targets = self.targets.iter();
        let untested = targets.filter(|(_, by)| by.as_ref().is_none_or(Vec::is_empty));
        untested.map(|(target, _)| *target)
    }

    /// Each line begins with what it lists. A line with nothing to list is left out.
    pub fn lines(&self) -> Vec<String> {
        let mut tested = Vec::new();
        let mut untested = Vec::new();
        let mut unknown = Vec::new();
        for (target, by) in &self.targets {
            match by.as_deref() {
                Some([]) => untested.push(target.to_string()),
                Some(by) => tested.push(format!("{target} ({})", by.join(", "))),
                None => unknown.push(target.to_string()),
            }
        }

        let mut skipped: Vec<_> = self.skipped.iter().take(SKIPS_SHOWN).cloned().collect();
        if self.skipped.len() > SKIPS_SHOWN {
            skipped.push(format!("and {} more", self.skipped.len() - SKIPS_SHOWN));
        }

        let host = Vec::from_iter(self.host.as_ref().map(Host::to_string));
        let lists = [
            ("tested on", &tested),
            ("NOT tested on", &untested),
            ("the gate does not record whether anything ran on", &unknown),
            ("gated on", &host),
            ("not run", &self.not_run),
            ("skipped by its runs", &skipped),
            ("built with nothing to confine it", &self.unconfined),
        ];
        let lists = lists.into_iter().filter(|(_, items)| !items.is_empty());
        let lines = lists.map(|(title, items)| format!("{title}: {}", items.join(", ")));
        lines
            .chain(acceptance_lines(&self.accepted, &self.unmatched))
            .collect()
    }
}

/// One line for each, whatever its name and reason hold.
pub(crate) fn acceptance_lines(accepted: &[Accepted], unmatched: &[Acceptance]) -> Vec<String> {
    let accepted = accepted.iter().map(|it| format!("accepted: {it}"));
    let unmatched = unmatched
        .iter()
        .map(|it| format!("accepted, but no longer found: {it}"));
    accepted
        .chain(unmatched)
        .map(|line| text::printable(&line))
        .collect()
}

impl fmt::Display for Tested {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines().join("\n"))
    }
}
