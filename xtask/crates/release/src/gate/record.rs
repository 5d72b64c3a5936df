//! The schema of a gate. Fields are only ever added, with a default for the records that lack them.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_assemble::FileSystem;
use dunnage_assemble::evidence::{Description, FileRecord};
use dunnage_inspect::{Acceptance, Accepted, CheckOptions, Host, Status, Target};
use dunnage_oci::{Platform, Statement};
use dunnage_store::{Context, Digest, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::LayerIndex;
use crate::runs::Run;
use crate::swap::Native;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gate {
    /// For people. The order of gates comes from `supersedes`.
    pub created: String,
    /// Every gate that was in sight when this one began. If this one passed, it overrules the
    /// failures among them, and no others.
    pub supersedes: Option<BTreeSet<Digest>>,
    /// The images that this one is a swap of, directly or through other swaps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub swap_of: Vec<Digest>,
    pub version: Option<String>,
    /// That of the image.
    pub platform: Option<Platform>,
    #[serde(default)]
    pub targets: Vec<Target>,
    /// For each target, the checks that ran on it.
    pub tested_by: Option<BTreeMap<Target, Vec<String>>>,
    /// The machine of the engine, if the gate used one, and otherwise the one that made the gate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Host>,
    /// The recipe that says how to probe and deploy the image.
    pub recipe: Option<String>,
    pub checks: BTreeMap<String, Status>,
    /// The findings of `check` that were accepted, each with its reason.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepted: Vec<Accepted>,
    /// The acceptances that named no finding.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmatched: Vec<Acceptance>,
    #[serde(default)]
    pub runs: Vec<Run>,
    pub front: Option<String>,
    /// What was declared for `check`.
    #[serde(default)]
    pub options: CheckOptions,
    #[serde(default)]
    pub native: Native,
    pub(crate) index: Option<LayerIndex>,
    /// A [`FileRecord`] for each path. Only `verify` needs them, so they are kept as JSON.
    pub(crate) files: Option<Box<RawValue>>,
}

/// What `gate --record` writes: the statement, and the digest by which later gates name it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GateFile {
    #[serde(rename = "_type")]
    statement_type: Option<String>,
    pub subject: Vec<dunnage_oci::Subject>,
    pub predicate_type: String,
    pub predicate: Gate,
    pub gate: Option<Digest>,
}

impl Gate {
    pub const PREDICATE: &str = "urn:dunnage:gate:v1";

    pub fn failed_checks(&self) -> Vec<&str> {
        self.checks_that(Status::Failed).collect()
    }

    pub fn passed(&self) -> bool {
        self.failed_checks().is_empty()
    }

    pub(super) fn checks_that(&self, status: Status) -> impl Iterator<Item = &str> {
        let checks = self.checks.iter();
        checks.filter_map(move |(name, own)| (*own == status).then_some(name.as_str()))
    }

    /// A gate with no `supersedes` can be placed among others of its kind only by its clock.
    pub(crate) fn clock_if_unordered(&self) -> Option<&str> {
        self.supersedes.is_none().then_some(&self.created)
    }

    /// Whether this gate came after the one with that digest and [`Gate::clock_if_unordered`].
    pub(crate) fn came_after(&self, other: Digest, other_clock: Option<&str>) -> bool {
        match &self.supersedes {
            Some(seen) => seen.contains(&other),
            None => other_clock.is_some_and(|other| other < self.created.as_str()),
        }
    }

    /// The platform, where the targets do not imply it: `metal` is for macOS, and the rest are for
    /// linux/amd64 unless this says otherwise.
    pub fn other_platform(&self) -> Option<&Platform> {
        let is_other = |it: &&Platform| it.os == "linux" && **it != Platform::usual();
        self.platform.as_ref().filter(is_other)
    }

    /// What the build said of the image, if dunnage built it.
    pub fn description(&self) -> Option<&Description> {
        match &self.native {
            Native::Derived(description) => Some(description),
            _ => None,
        }
    }

    /// The native steps whose inputs may be incomplete, since nothing kept them from the host's files.
    pub fn unconfined_steps(&self) -> &[String] {
        self.description()
            .map_or(&[], |built| &built.native.unconfined)
    }

    pub(crate) fn file_list(files: &FileSystem) -> Result<Box<RawValue>> {
        serde_json::value::to_raw_value(&FileRecord::all_of(files)).or_failed("the list of files")
    }

    pub(crate) fn file_records(&self) -> Result<Vec<FileRecord>> {
        let json = self.files.as_ref().map_or("[]", |files| files.get());
        serde_json::from_str(json).or_bad_input("the gate's list of files")
    }
}

impl GateFile {
    pub(crate) fn new(statement: Statement<Gate>, gate: Digest) -> Self {
        Self {
            statement_type: Some(statement.statement_type),
            subject: statement.subject,
            predicate_type: statement.predicate_type,
            predicate: statement.predicate,
            gate: Some(gate),
        }
    }
}
