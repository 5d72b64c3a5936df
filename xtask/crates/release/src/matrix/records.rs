//! The files that a matrix is made from: runs, and gate records with the runs inside them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use dunnage_inspect::Status;
use dunnage_oci::Subject;
use dunnage_store::{Context, Digest, Result, bad_input};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::versions::Wanted;
use super::{Run, Time, read_text, without_bom};

const GATE_PREDICATE: &str = "urn:dunnage:gate:v1";
/// A gate record lists every file of its image.
const MAX_FILE: u64 = 512 << 20;

/// Each with the file that it came from.
#[derive(Default)]
pub struct Records {
    pub(super) runs: Vec<(PathBuf, Run)>,
    pub(super) gates: Vec<(PathBuf, GateSummary)>,
}

/// What the matrix shows of a gate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GateSummary {
    pub digest: Digest,
    pub version: Option<String>,
    pub created: Time,
    pub targets: Vec<String>,
    pub checks: BTreeMap<String, Status>,
}

/// Enough of a file to tell what it is.
#[derive(Deserialize)]
#[serde(expecting = "a run or a gate record")]
struct Outline {
    #[serde(rename = "predicateType")]
    predicate_type: Option<String>,
    meta: Option<IgnoredAny>,
    results: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct GateRecord {
    subject: Vec<Subject>,
    predicate: Gate,
}

#[derive(Deserialize)]
struct Gate {
    version: Option<String>,
    created: Time,
    #[serde(default)]
    targets: Vec<String>,
    #[serde(default)]
    checks: BTreeMap<String, Status>,
    #[serde(default)]
    runs: Vec<Run>,
}

impl Records {
    pub fn read(files: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut records = Self::default();
        for file in files {
            let file = file.as_ref();
            records
                .add(file, without_bom(&read_text(file, MAX_FILE)?))
                .map_err(|error| error.within(file.display()))?;
        }
        Ok(records)
    }

    fn add(&mut self, file: &Path, json: &str) -> Result<()> {
        let outline: Outline =
            serde_json::from_str(json).or_bad_input("not a run or a gate record")?;
        match outline.predicate_type.as_deref() {
            Some(GATE_PREDICATE) => {
                let GateRecord { subject, predicate } =
                    serde_json::from_str(json).or_bad_input("not a gate record")?;
                let digest = subject
                    .first()
                    .and_then(|subject| subject.digest.get("sha256"));
                let digest = Digest::from_hex(
                    digest.ok_or_else(|| bad_input!("the gate record names no image"))?,
                )?;
                let Gate {
                    version,
                    created,
                    targets,
                    checks,
                    runs,
                } = predicate;
                self.runs
                    .extend(runs.into_iter().map(|run| (file.into(), run)));
                self.gates.push((
                    file.into(),
                    GateSummary {
                        digest,
                        version,
                        created,
                        targets,
                        checks,
                    },
                ));
            }
            Some(other) => {
                return Err(bad_input!(
                    "a statement of type `{other}` is no gate record"
                ));
            }
            None if outline.meta.is_none() && outline.results.is_none() => {
                return Err(bad_input!(
                    "not a run or a gate record: it has no `meta`, `results` or `predicateType`"
                ));
            }
            None => self.runs.push((
                file.into(),
                serde_json::from_str(json).or_bad_input("not a run")?,
            )),
        }
        Ok(())
    }

    /// Drops what was measured on other versions, and says what that was.
    pub(super) fn keep(&mut self, wanted: &Wanted) -> Vec<(PathBuf, Option<String>)> {
        let runs = self
            .runs
            .extract_if(.., |(_, run)| !wanted.admits(run.version()));
        let gates = self
            .gates
            .extract_if(.., |(_, gate)| !wanted.admits(gate.version.as_deref()));
        let runs = runs.map(|(file, run)| (file, run.version().map(str::to_owned)));
        let mut dropped: Vec<_> = runs
            .chain(gates.map(|(file, gate)| (file, gate.version)))
            .collect();
        dropped.sort();
        dropped.dedup();
        dropped
    }
}
