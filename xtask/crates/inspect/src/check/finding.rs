//! One thing that `check` found, and the name by which it can be accepted.

use std::fmt;

use dunnage_store::Digest;
use serde::{Deserialize, Serialize};

use super::UNNAMED;
use crate::facts::{Trouble, is_default};

/// A longer list of subjects goes into a name as its hash.
const LONGEST_SUBJECTS: usize = 60;

/// How names begin. An acceptance thus stops matching when its fault gets graver.
pub(super) const GRADES: [&str; 4] = [FATAL, FAILURE, NOT_CHECKED, WARNING];

/// A failure in what the image loads as it starts.
const FATAL: &str = "fatal";
const FAILURE: &str = "failure";
const NOT_CHECKED: &str = "not-checked";
const WARNING: &str = "warning";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// `GRADE:KIND:PATH:SUBJECT`. Recipes and gates store it, so a kind is never renamed, and no
    /// part of it comes from the message.
    #[serde(default)]
    pub name: String,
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
    /// Set for a warning that healthy images have too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub normal: Option<Normal>,
}

/// The gravest sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Failure,
    NotChecked,
    Warning,
}

/// Why a warning is no cause for alarm. A brief report has one line for each of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Normal {
    OptionalPlugin,
    VendorsGap,
    CopyInWheel,
}

impl Finding {
    pub(super) fn failure(check: &str, kind: &str, path: &str, message: impl Into<String>) -> Self {
        Self {
            name: match path {
                _ if kind == UNNAMED => String::new(),
                "" => kind.into(),
                path => format!("{kind}:{path}"),
            },
            check: check.into(),
            severity: Severity::Failure,
            path: path.into(),
            message: message.into(),
            chain: Vec::new(),
            searched: Vec::new(),
            hint: None,
            normal: None,
        }
    }

    pub(super) fn not_checked(
        check: &str,
        kind: &str,
        path: &str,
        message: impl Into<String>,
    ) -> Self {
        Self {
            severity: Severity::NotChecked,
            ..Self::failure(check, kind, path, message)
        }
    }

    pub(super) fn warning(check: &str, kind: &str, path: &str, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            ..Self::failure(check, kind, path, message)
        }
    }

    pub(super) fn troubled(check: &str, path: &str, trouble: &Trouble) -> Self {
        let message = trouble.to_string();
        match trouble {
            Trouble::Damaged(_) => Self::failure(check, &format!("damaged-{check}"), path, message),
            Trouble::Unsupported(_) => {
                Self::not_checked(check, &format!("unread-{check}"), path, message)
            }
        }
    }

    /// Adds to the name what tells this fault from others of its kind in the same file.
    pub(super) fn about(mut self, subject: impl fmt::Display) -> Self {
        if !self.name.is_empty() {
            self.name = format!("{}:{subject}", self.name);
        }
        self
    }

    /// The same for a list, all of which counts, though the message may show only its start.
    pub(super) fn about_all(self, subjects: impl IntoIterator<Item = impl ToString>) -> Self {
        let mut subjects: Vec<_> = subjects.into_iter().map(|it| it.to_string()).collect();
        subjects.sort();
        let list = subjects.join(",");
        if list.len() > LONGEST_SUBJECTS {
            return self.about(Digest::of(list).short());
        }
        self.about(list)
    }

    /// Completes the name, once the severity is final.
    pub(super) fn graded(mut self, is_loaded_at_start: bool) -> Self {
        let grade = match self.severity {
            Severity::Failure if is_loaded_at_start => FATAL,
            Severity::Failure => FAILURE,
            Severity::NotChecked => NOT_CHECKED,
            Severity::Warning => WARNING,
        };
        if !self.name.is_empty() {
            self.name = format!("{grade}:{}", self.name);
        }
        self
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

    /// Only a warning can be normal.
    pub(super) fn normal_if(mut self, is_normal: bool, why: Normal) -> Self {
        if is_normal && self.severity == Severity::Warning {
            self.normal = Some(why);
        }
        self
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
