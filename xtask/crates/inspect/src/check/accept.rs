//! Findings that someone has accepted by name.

use std::fmt;

use dunnage_store::{Result, bad_input, text};
use serde::{Deserialize, Serialize};

use super::finding::GRADES;
use super::{Finding, Report, Severity, Status};
use crate::Target;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Acceptance {
    finding: String,
    reason: String,
}

/// So that an image's provenance is held to the same rules as a recipe.
#[derive(Deserialize)]
struct Unchecked {
    finding: String,
    reason: String,
}

/// A finding that fails nothing, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accepted {
    #[serde(flatten)]
    pub finding: Finding,
    pub reason: String,
}

impl Acceptance {
    /// `finding` is a whole [`Finding::name`].
    pub fn new(finding: &str, reason: &str) -> Result<Self> {
        let shown = text::printable(finding);
        let grade = finding.split_once(':').map(|(grade, _)| grade);
        if !grade.is_some_and(|grade| GRADES.contains(&grade)) {
            let error = bad_input!("`{shown}` is not the name of a finding");
            return Err(error.hint("copy the `name:` line that `check` prints under it"));
        }
        if reason.trim().is_empty() {
            let error = bad_input!("the reason for accepting `{shown}` is blank");
            return Err(error.hint("say why it does no harm"));
        }
        Ok(Self {
            finding: finding.into(),
            reason: reason.trim().into(),
        })
    }

    /// Whether it can match only on some hosts.
    pub(super) fn is_about_a_host(&self) -> bool {
        self.finding.split(':').nth(1) == Some(super::host::FLOOR)
    }

    /// Whether it is about a GPU that was not asked for, so that it cannot have matched.
    pub(super) fn is_for_other_target(&self, asked: &[Target]) -> bool {
        let mut parts = self.finding.split(':').skip(1);
        let is_about_gpu = parts.next().is_some_and(|kind| kind.starts_with("gpu-"));
        let target = parts.find_map(|part| part.parse::<Target>().ok());
        is_about_gpu && target.is_some_and(|target| !asked.contains(&target))
    }
}

impl TryFrom<Unchecked> for Acceptance {
    type Error = dunnage_store::Error;

    fn try_from(Unchecked { finding, reason }: Unchecked) -> Result<Self> {
        Self::new(&finding, &reason)
    }
}

impl fmt::Display for Acceptance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.finding, self.reason)
    }
}

impl fmt::Display for Accepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.finding.name, self.reason)
    }
}

impl Report {
    /// Moves each finding that one of `unmatched` names to `accepted`.
    pub(super) fn apply_acceptances(&mut self) {
        for finding in std::mem::take(&mut self.findings) {
            // Of two reasons the later counts, which is that of the command line.
            match self.unmatched.iter().rfind(|it| it.finding == finding.name) {
                Some(acceptance) => self.accepted.push(Accepted {
                    finding,
                    reason: acceptance.reason.clone(),
                }),
                None => self.findings.push(finding),
            }
        }

        for Accepted { finding, .. } in &self.accepted {
            self.unmatched.retain(|it| it.finding != finding.name);
            if finding.severity == Severity::Failure {
                let status = self.status_after_accepting(&finding.check);
                self.checks.insert(finding.check.clone(), status);
            }
        }
    }

    /// To accept that a file was not checked does not check it.
    fn status_after_accepting(&self, check: &str) -> Status {
        let is =
            |finding: &Finding, severity| finding.check == check && finding.severity == severity;
        let accepted = self.accepted.iter().map(|it| &it.finding);
        let mut all = self.findings.iter().chain(accepted);
        if self.findings.iter().any(|it| is(it, Severity::Failure)) {
            Status::Failed
        } else if all.any(|it| is(it, Severity::NotChecked)) {
            Status::NotRun
        } else {
            Status::Passed
        }
    }
}
