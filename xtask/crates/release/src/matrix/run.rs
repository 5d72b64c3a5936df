//! A preflight run: `{meta, results, summary}`. An aborted one lacks keys, and any value may be null.

use std::fmt;
use std::path::Path;

use dunnage_store::{Result, bad_input};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Cell, Records, Rules, Time};

/// A skip whose summary says this is neutral.
const DOES_NOT_APPLY: &str = "does not apply";

/// Only what the matrix uses is read, so host names and container names cannot reach a record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Run {
    #[serde(default, deserialize_with = "or_default")]
    pub(super) meta: Meta,
    #[serde(default, deserialize_with = "or_default")]
    pub(super) results: Vec<Outcome>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Meta {
    pub platform: Option<String>,
    pub version: Option<String>,
    pub started_utc: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Outcome {
    #[serde(flatten)]
    pub probe: Probe,
    #[serde(default, deserialize_with = "or_default")]
    status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    summary: Option<String>,
}

/// A check, and the model architecture that it was run on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Probe {
    #[serde(skip_serializing_if = "Option::is_none")]
    check: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arch: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum Status {
    Fail,
    /// Also what a result with no status is.
    #[default]
    Error,
    Contention,
    NeedsBaseline,
    Skip,
    Pass,
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

impl Run {
    pub fn read(file: &Path) -> Result<Self> {
        match Records::read([file])? {
            Records { mut runs, gates } if gates.is_empty() => Ok(runs.remove(0).1),
            _ => Err(bad_input!("{} is a gate record, not a run", file.display())),
        }
    }

    /// The version that it was measured on.
    pub fn version(&self) -> Option<&str> {
        self.meta
            .version
            .as_deref()
            .filter(|version| !version.is_empty())
    }

    /// Whether it ran to its end.
    pub fn is_complete(&self, rules: &Rules) -> bool {
        self.results
            .last()
            .is_some_and(|last| last.probe.check() == rules.last_check)
    }

    /// Each check that neither passed nor was skipped, such as `token_ladder (gemma4): FAIL`.
    pub fn failures(&self) -> Vec<String> {
        let failed = self
            .results
            .iter()
            .filter(|outcome| outcome.cell().is_failure());
        failed
            .map(|outcome| format!("{}: {}", outcome.probe, outcome.cell()))
            .collect()
    }

    /// Whether any check passed. One that skipped them all shows nothing.
    pub fn has_a_pass(&self) -> bool {
        self.results
            .iter()
            .any(|outcome| outcome.cell() == Cell::Green)
    }

    /// The run without its free text, which may hold paths or secrets. It gives the same cells.
    pub fn to_record(&self) -> Self {
        let stripped = |outcome: &Outcome| {
            let summary = (outcome.cell() == Cell::NotApplicable).then(|| DOES_NOT_APPLY.into());
            Outcome {
                probe: outcome.probe.clone(),
                status: outcome.status,
                summary,
            }
        };
        Self {
            meta: self.meta.clone(),
            results: self.results.iter().map(stripped).collect(),
        }
    }
}

impl Outcome {
    pub fn cell(&self) -> Cell {
        let is_neutral = || {
            self.summary
                .as_ref()
                .is_some_and(|summary| summary.to_lowercase().contains(DOES_NOT_APPLY))
        };
        match self.status {
            Status::Fail => Cell::Fail,
            Status::Error => Cell::Error,
            Status::Contention => Cell::Contended,
            Status::NeedsBaseline => Cell::NoBaseline,
            Status::Skip if is_neutral() => Cell::NotApplicable,
            Status::Skip => Cell::Skipped,
            Status::Pass => Cell::Green,
        }
    }
}

impl Probe {
    pub fn check(&self) -> &str {
        self.check.as_deref().unwrap_or("unnamed")
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.check())?;
        self.arch.iter().try_for_each(|arch| write!(f, " ({arch})"))
    }
}
