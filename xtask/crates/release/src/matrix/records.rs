//! The files that a matrix is made from: runs, and gate records with the runs inside them.

use std::path::{Path, PathBuf};

use dunnage_store::Result;

use super::GateSummary;
use crate::runs::{Recorded, Run, WantedVersions};

/// Each with the file that it came from.
#[derive(Default)]
pub struct Records {
    pub(super) runs: Vec<(PathBuf, Run)>,
    pub(super) gates: Vec<(PathBuf, GateSummary)>,
}

impl Records {
    pub fn read(files: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut records = Self::default();
        for file in files {
            let file = file.as_ref();
            match Recorded::read(file)? {
                Recorded::Run(run) => records.runs.push((file.into(), run)),
                Recorded::Gate(record) => {
                    for mut run in record.predicate.runs.iter().cloned() {
                        // A gate takes a run with no failure only if it finished.
                        if run.failures().is_empty() {
                            run.meta.finished.get_or_insert(true);
                        }
                        records.runs.push((file.into(), run));
                    }
                    let summary =
                        GateSummary::of(*record).map_err(|it| it.within(file.display()))?;
                    records.gates.push((file.into(), summary));
                }
            }
        }
        Ok(records)
    }

    /// Drops what was measured on other versions, and returns each such file with its version.
    pub(super) fn keep(&mut self, wanted: &WantedVersions) -> Vec<(PathBuf, Option<String>)> {
        let mut dropped = Vec::new();
        let mut is_kept = |file: &Path, version: Option<&str>| {
            let is_admitted = wanted.admits(version);
            if !is_admitted {
                dropped.push((file.to_owned(), version.map(str::to_owned)));
            }
            is_admitted
        };
        self.runs.retain(|(file, run)| is_kept(file, run.version()));
        self.gates
            .retain(|(file, gate)| is_kept(file, gate.version.as_deref()));

        dropped.sort();
        dropped.dedup();
        dropped
    }
}
