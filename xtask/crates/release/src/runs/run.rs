//! A run: `{meta, results}`. One that was aborted lacks keys, and any value may be null.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Rules, Time};

/// A skip whose summary says this counts neither way.
const DOES_NOT_APPLY: &str = "does not apply";

/// Only what a verdict uses is read, so the names of hosts and containers cannot reach a record.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Run {
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) meta: Meta,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) results: Vec<CheckResult>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub platform: Option<String>,
    pub version: Option<String>,
    pub started_utc: Option<Time>,
    /// Whether it ran to its end, if it says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished: Option<bool>,
    /// Set in the record of a JUnit report.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub from_junit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Preflight,
    JUnit,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CheckResult {
    #[serde(flatten)]
    pub id: CheckId,
    #[serde(default, deserialize_with = "or_default")]
    pub status: ResultStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
}

/// A check, and the model architecture that it was run on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CheckId {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arch: Option<String>,
}

/// As a run writes it, weakest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum ResultStatus {
    Fail,
    /// Also what a result with no status is.
    #[default]
    Error,
    Contention,
    NeedsBaseline,
    Skip,
    Pass,
}

/// How one check or several came out, weakest first. Several get the weakest of their grades, so
/// the last two give way to any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    Fail,
    Error,
    Contended,
    NoBaseline,
    Skipped,
    /// It passed, in a run that is not known to have ended.
    CutShort,
    Green,
    NotApplicable,
    NotRun,
}

fn or_default<'de, D, T>(from: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

fn unless_empty(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

impl Run {
    /// The version that it was measured on.
    pub fn version(&self) -> Option<&str> {
        unless_empty(&self.meta.version)
    }

    pub fn platform(&self) -> Option<&str> {
        unless_empty(&self.meta.platform)
    }

    pub fn format(&self) -> Format {
        match self.meta.from_junit {
            true => Format::JUnit,
            false => Format::Preflight,
        }
    }

    /// A run is often written after each check, so one that was killed looks like one that passed.
    pub fn is_finished(&self, rules: &Rules) -> bool {
        let last_check = self.results.last().map(|last| last.id.check());
        let ends_as_it_should = last_check.is_some() && last_check == rules.last_check.as_deref();
        self.meta.finished.unwrap_or(ends_as_it_should)
    }

    /// Each check that neither passed nor was skipped, such as `load (small): FAIL`.
    pub fn failures(&self) -> Vec<String> {
        let failed = self.results.iter().filter(|it| it.grade().is_failure());
        failed
            .map(|it| format!("{}: {}", it.id, it.grade()))
            .collect()
    }

    /// The checks that could have run, and did not.
    pub fn skipped(&self) -> impl Iterator<Item = String> {
        let skipped = self
            .results
            .iter()
            .filter(|it| it.grade() == Grade::Skipped);
        skipped.map(|result| result.id.to_string())
    }

    pub fn has_a_pass(&self) -> bool {
        self.results.iter().any(|it| it.grade() == Grade::Green)
    }

    /// The run without its free text, which may hold paths or secrets. It gives the same grades,
    /// and says for itself whether it finished.
    pub fn to_record(&self, rules: &Rules) -> Self {
        let mut record = self.clone();
        record.meta.finished = Some(self.is_finished(rules));
        for result in &mut record.results {
            let is_neutral = result.grade() == Grade::NotApplicable;
            result.summary = is_neutral.then(|| DOES_NOT_APPLY.into());
        }
        record
    }
}

impl CheckResult {
    pub fn grade(&self) -> Grade {
        let summary = self.summary.as_deref().unwrap_or_default();
        match self.status {
            ResultStatus::Fail => Grade::Fail,
            ResultStatus::Error => Grade::Error,
            ResultStatus::Contention => Grade::Contended,
            ResultStatus::NeedsBaseline => Grade::NoBaseline,
            ResultStatus::Skip if summary.to_lowercase().contains(DOES_NOT_APPLY) => {
                Grade::NotApplicable
            }
            ResultStatus::Skip => Grade::Skipped,
            ResultStatus::Pass => Grade::Green,
        }
    }
}

impl CheckId {
    pub fn check(&self) -> &str {
        self.check.as_deref().unwrap_or("unnamed")
    }
}

impl fmt::Display for CheckId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.arch {
            Some(arch) => write!(f, "{} ({arch})", self.check()),
            None => f.write_str(self.check()),
        }
    }
}

impl Grade {
    pub fn is_failure(self) -> bool {
        self < Self::Skipped
    }

    pub(crate) fn is_measured(self) -> bool {
        self.is_failure() || self == Self::Green
    }
}

impl fmt::Display for Grade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fail => "FAIL",
            Self::Error => "ERROR",
            Self::Contended => "contended",
            Self::NoBaseline => "no baseline",
            Self::Skipped => "skipped",
            Self::CutShort => "cut short",
            Self::Green => "green",
            Self::NotApplicable => "n/a",
            Self::NotRun => "not run",
        })
    }
}

impl Serialize for Grade {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
