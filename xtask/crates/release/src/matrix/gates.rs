//! Which gate records a matrix shows, and what it shows of them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dunnage_inspect::{Status, Target};
use dunnage_store::{Digest, Result, bad_input};
use serde::Serialize;

use crate::gate::{Gate, GateFile, Tested};
use crate::runs::Time;

#[derive(Clone, Debug, Serialize)]
pub struct GateSummary {
    /// Of the image.
    pub digest: Digest,
    pub version: Option<String>,
    pub created: Time,
    pub targets: Vec<Target>,
    /// Left out for linux/amd64 and for macOS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<String>,
    pub checks: BTreeMap<String, Status>,
    pub tested: Tested,
    #[serde(skip)]
    record: Gate,
    #[serde(skip)]
    record_digest: Option<Digest>,
}

impl GateSummary {
    pub(super) fn of(file: GateFile) -> Result<Self> {
        let subject = file.subject.first();
        let Some(image) = subject.and_then(|subject| subject.digest.get("sha256")) else {
            return Err(bad_input!("the gate record names no image"));
        };
        let record = Gate {
            files: None,
            ..file.predicate
        };
        Ok(Self {
            digest: Digest::from_hex(image)?,
            version: record.version.clone(),
            created: record.created.clone().try_into()?,
            targets: record.targets.clone(),
            platform: record.other_platform().map(ToString::to_string),
            checks: record.checks.clone(),
            tested: record.tested(),
            record,
            record_digest: file.gate,
        })
    }

    fn is_superseded_by(&self, later: &Self) -> bool {
        let is_same_image = later.digest == self.digest;
        let clock = self.record.clock_if_unordered();
        let came_after = match self.record_digest {
            Some(digest) => later.record.came_after(digest, clock),
            // A record that does not give its digest can be placed only by its clock.
            None => later.created > self.created,
        };
        is_same_image && later.record.passed() && came_after
    }
}

/// For each platform and set of targets, the image that was gated last. Of its gates, a failure that stands is
/// shown before any pass.
pub(super) fn to_show(all: Vec<GateSummary>) -> Vec<GateSummary> {
    let mut last_gated = BTreeMap::new();
    for gate in &all {
        let last = last_gated.entry(gate.digest).or_insert(gate.created);
        *last = gate.created.max(*last);
    }

    let stands = |gate: &&GateSummary| !all.iter().any(|later| gate.is_superseded_by(later));
    let mut shown: Vec<_> = all.iter().filter(stands).cloned().collect();
    shown.sort_by_key(|gate| {
        let image = (Reverse(last_gated[&gate.digest]), gate.digest);
        let among_its_gates = (gate.record.passed(), Reverse(gate.created));
        (
            gate.targets.clone(),
            gate.platform.clone(),
            image,
            among_its_gates,
        )
    });

    // Images with no declared target have nothing but their digests to tell them apart.
    shown.dedup_by(|a, b| {
        let is_same_kind = a.targets == b.targets && a.platform == b.platform;
        is_same_kind && (!a.targets.is_empty() || a.digest == b.digest)
    });
    shown
}
