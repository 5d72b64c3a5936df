//! The statement that a swap leaves beside the new image.
//!
//! It encloses the gated image's manifest, config and replaced layer, and the gate with its signatures. So a swap can
//! be verified, or swapped again, wherever it is copied, with or without the gated image.

use std::collections::BTreeMap;

use dunnage_inspect::CheckOptions;
use dunnage_oci::place::Local;
use dunnage_oci::{Descriptor, Evidence, Image, Opened, Sink, Statement, media};
use dunnage_store::{Digest, Result, refused};
use serde::{Deserialize, Serialize};

use super::gate::trusted;
use super::{Comparison, Gated, Native, Trust, Waiver};
use dunnage_assemble::evidence::store_json;

const PREDICATE: &str = "urn:dunnage:proof:v1";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proof {
    /// The digest of the gate's own manifest.
    pub gate: Digest,
    pub comparison: Comparison,
    pub native_inputs: NativeCheck,
    pub waivers: Vec<Waiver>,
    pub front_source: FrontSource,
    /// What the recipe declared for the new front, on top of the gate's declarations.
    pub declared: CheckOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NativeCheck {
    #[serde(rename = "derived")]
    Derived,
    #[serde(rename = "listed, not derived")]
    Listed,
    #[serde(rename = "not checked")]
    NotChecked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FrontSource {
    #[serde(rename = "built from the project")]
    Built,
    #[serde(rename = "not checked")]
    Given,
}

impl NativeCheck {
    /// The most that a gate lets a swap claim.
    pub(super) fn allowed_by(native: &Native) -> Self {
        match native {
            Native::Derived(_) => Self::Derived,
            Native::Listed { .. } => Self::Listed,
            Native::Unknown => Self::NotChecked,
        }
    }
}

impl Proof {
    pub(super) fn all_of(opened: &Opened, trust: Trust) -> Result<Vec<(Self, Evidence)>> {
        let read =
            |evidence: Evidence| Ok((evidence.predicate(&*opened.source, PREDICATE)?, evidence));
        trusted(opened, media::PROOF, trust)?
            .into_iter()
            .map(read)
            .collect()
    }

    /// The gated image and gate that this proof names, out of its enclosures.
    pub(super) fn gated(
        &self,
        swapped: &Opened,
        evidence: &Evidence,
        trust: Trust,
    ) -> Result<Gated> {
        let (enclosures, digest) = (evidence.enclosures(&swapped.source)?, self.comparison.gated);
        let opened = Opened::sibling(enclosures, digest)?
            .ok_or_else(|| refused!("the proof does not enclose the gated image {digest}"))?;
        let gate = trusted(&opened, media::GATE, trust)?
            .into_iter()
            .find(|gate| gate.manifest.digest() == self.gate);
        let gate = gate.ok_or_else(|| {
            refused!(
                "the proof does not enclose a gate {} of {digest}",
                self.gate
            )
        })?;
        let gated = Gated::by(opened, gate)?;
        gated
            .require_not_overturned(swapped.source.clone(), trust)
            .map(|()| gated)
    }

    pub(super) fn attach(&self, local: &Local, swapped: &Image, gated: &Gated) -> Result<Evidence> {
        let (store, source) = (local.store(), &*gated.opened.source);
        let signatures = Evidence::all_about(source, gated.digest())?;
        let evidence = [&gated.evidence]
            .into_iter()
            .chain(&signatures)
            .map(|evidence| &evidence.manifest);
        let mut blobs = vec![store_json(
            store,
            media::IN_TOTO,
            &Statement::new(swapped.digest(), PREDICATE, self),
        )?];
        for manifest in [gated.opened.image.manifest()].into_iter().chain(evidence) {
            blobs.push(Descriptor::new(
                media::ENCLOSED_MANIFEST,
                store.put(manifest.bytes())?,
            ));
            for blob in manifest
                .blobs()
                .filter(|blob| !swapped.manifest().blobs().any(|shared| shared == *blob))
            {
                // The replaced layer stays where it is until something copies the proof elsewhere.
                let is_layer = manifest.subject.is_none() && blob != manifest.config.content();
                if is_layer {
                    local.leave_at_origin(blob, source)?
                } else {
                    local.put_blob(blob, source)?
                }
                if !blobs.iter().any(|enclosed| enclosed.content() == blob) {
                    blobs.push(Descriptor::new(media::ENCLOSED_BLOB, blob));
                }
            }
        }
        let evidence = Evidence::new(
            store,
            swapped.manifest(),
            media::PROOF,
            &blobs,
            &BTreeMap::new(),
        )?;
        local.supersede(&evidence.manifest).map(|()| evidence)
    }

    /// The line for a release record.
    pub fn sentence(&self) -> String {
        let waived: Vec<_> = self
            .waivers
            .iter()
            .map(|Waiver { path, reason }| format!("{path} ({reason})"))
            .collect();
        let apart = if waived.is_empty() {
            String::new()
        } else {
            format!(", apart from the waived {}", waived.join(", "))
        };
        let native = match self.native_inputs {
            NativeCheck::Derived => format!("nothing that a native step reads has changed{apart}"),
            NativeCheck::Listed => {
                format!("no native input has changed (they were listed, not derived){apart}")
            }
            NativeCheck::NotChecked => "its native inputs were not checked".into(),
        };
        let source = if self.front_source == FrontSource::Given {
            " (a given binary, whose source was not checked)"
        } else {
            ""
        };
        let Comparison {
            gated,
            front_after,
            identical_files,
            ..
        } = &self.comparison;
        format!(
            "the gated image {} with a swap of {} alone{source}; {native}; all {identical_files} other files are hash-identical",
            gated.short(),
            front_after.path
        )
    }
}
