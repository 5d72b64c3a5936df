//! What `check` found.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use dunnage_store::Digest;
use serde::{Deserialize, Serialize};

use super::{Acceptance, Accepted, Finding, Floors, LAYERS};
use crate::facts::is_default;
use crate::{Coverage, Target};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub checks: BTreeMap<String, Status>,
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// Faults in the parts of a base image that the payload does not use. They fail nothing.
    pub base: Vec<Finding>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepted: Vec<Accepted>,
    /// The acceptances that name no finding.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unmatched: Vec<Acceptance>,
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
    /// Those targets of `gpu` for which nothing fails, with the worst coverage that is not normal.
    #[serde(default, skip_serializing_if = "is_default")]
    pub runs_on: BTreeMap<Target, Coverage>,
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
            // It stands for every such entry of its layer, and its message has the layer's digest.
            let subject = Digest::of(&fault.message).short();
            let finding = Finding::failure(LAYERS, "layer", &fault.path, fault.message)
                .about(subject)
                .fails_if(fault.stops_every_engine);
            self.findings.push(finding.graded(false));
        }
        self.findings.sort_by_key(|finding| finding.severity);
        self.checks.insert(LAYERS.into(), status);
        self.apply_acceptances();
        self
    }

    pub fn statuses(&self) -> BTreeMap<String, Status> {
        self.checks.clone()
    }
}
