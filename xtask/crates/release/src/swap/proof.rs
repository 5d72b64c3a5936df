//! The statement that a swap leaves beside the new image.
//!
//! It encloses the gated image's manifest, config and replaced layer, and the gate with its
//! signatures. So a swap can be verified, or swapped again, wherever it is copied.

use std::collections::BTreeMap;

use dunnage_assemble::evidence::store_json;
use dunnage_assemble::{FileSystem, with_declared};
use dunnage_inspect::CheckOptions;
use dunnage_oci::place::Local;
use dunnage_oci::{Descriptor, Evidence, Image, Manifest, Sink, Statement, media};
use dunnage_store::{Content, Digest, Result, path};
use serde::{Deserialize, Serialize};

use super::{Comparison, Waiver};
use crate::Gated;
use crate::gate::Gate;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proof {
    /// The digest of the gate's own manifest.
    pub gate: Digest,
    pub comparison: Comparison,
    pub native_inputs: NativeCheck,
    /// The native steps that could read more than the inputs that were compared.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unconfined: Vec<String>,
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

impl Proof {
    pub const PREDICATE: &str = "urn:dunnage:proof:v1";

    /// What a swapped image is checked with: the gate's options, and what the new front declares.
    pub(crate) fn check_options(
        gate: &Gate,
        swapped: &FileSystem,
        front: &str,
        declared: &CheckOptions,
    ) -> CheckOptions {
        let mut options = with_declared(&gate.options, declared);
        // Only a gate can accept a finding, since every verdict shows what its gate accepted.
        options.accept.clone_from(&gate.options.accept);
        options.built.retain(|name| swapped.get(name).is_some());
        options.built.extend(declared.built.iter().cloned());
        if let Some(ours) = &mut options.payload {
            ours.retain(|name| path::strip(name, front).is_none());
            let whole_front = swapped
                .resolve(front)
                .into_iter()
                .chain(swapped.inside(front));
            let files = whole_front.filter(|(_, entry)| !entry.is_folder());
            ours.extend(files.map(|(name, _)| name.to_owned()));
        }
        options
    }

    /// Attaches it in the store, in place of any earlier proof that names the same gated image.
    pub(crate) fn attach(&self, local: &Local, swapped: &Image, gated: &Gated) -> Result<Manifest> {
        let statement = Statement::new(swapped.digest(), Self::PREDICATE, self);
        let mut enclosures = Enclosures {
            local,
            swapped,
            blobs: vec![store_json(local.store(), media::IN_TOTO, &statement)?],
        };
        enclosures.add_image(gated)?;
        enclosures.add_gate(gated)?;

        let evidence = Evidence::new(
            local.store(),
            swapped.manifest(),
            media::PROOF,
            &enclosures.blobs,
            &BTreeMap::new(),
        )?;

        // A proof that names another image stays, since a failure of that image also counts.
        let base = self.comparison.gated;
        let mut outdated = Evidence::find(local, swapped.digest(), media::PROOF)?;
        outdated.retain(|old| old.manifest.blobs().any(|blob| blob.digest == base));
        local.attach_in_place_of(&evidence.manifest, &outdated)?;
        Ok(evidence.manifest)
    }

    /// The line for a release record.
    pub fn sentence(&self) -> String {
        let Comparison {
            gated,
            front_after,
            identical_files,
            front_changes,
            ..
        } = &self.comparison;
        let source = match self.front_source {
            FrontSource::Built => "",
            FrontSource::Given => " (a given binary, whose source was not checked)",
        };
        let extent = match front_changes.len() {
            0 => String::new(),
            1 => " (1 path in it differs)".into(),
            count => format!(" ({count} paths in it differ)"),
        };
        format!(
            "the gated image {} with a swap of {} alone{extent}{source}; {}; \
             all {identical_files} other files are hash-identical",
            gated.short(),
            front_after.path,
            self.about_native_inputs()
        )
    }

    fn about_native_inputs(&self) -> String {
        let mut text = String::from(match self.native_inputs {
            NativeCheck::Derived if self.unconfined.is_empty() => {
                "nothing that a native step reads has changed"
            }
            NativeCheck::Derived => "no declared input of a native step has changed",
            NativeCheck::Listed => "no native input has changed (they were listed, not derived)",
            NativeCheck::NotChecked => "its native inputs were not checked",
        });
        if !self.unconfined.is_empty() {
            text += &format!(
                " ({} ran unconfined, and may have read more)",
                self.unconfined.join(", ")
            );
        }
        if !self.waivers.is_empty() {
            let waived = self.waivers.iter();
            let waived: Vec<_> = waived
                .map(|it| format!("{} ({})", it.path, it.reason))
                .collect();
            text += &format!(", apart from the waived {}", waived.join(", "));
        }
        text
    }
}

/// The blobs of a proof, each of which is put into the store.
struct Enclosures<'a> {
    local: &'a Local,
    swapped: &'a Image,
    blobs: Vec<Descriptor>,
}

impl Enclosures<'_> {
    fn add_image(&mut self, gated: &Gated) -> Result<()> {
        let manifest = gated.opened.image.manifest();
        let source = &*gated.opened.source;
        for blob in self.add_manifest(manifest)? {
            if blob == manifest.config.content() {
                self.local.put_blob(blob, source)?;
            } else {
                // The replaced layer stays where it is until something copies the proof elsewhere.
                self.local.leave_at_origin(blob, source)?;
            }
        }
        Ok(())
    }

    fn add_gate(&mut self, gated: &Gated) -> Result<()> {
        let source = &**gated.evidence.source();
        let signatures = Evidence::find(source, gated.digest(), media::SIGNATURE)?;
        let signatures = signatures.iter().map(|signature| &signature.manifest);
        for manifest in [gated.evidence.manifest()].into_iter().chain(signatures) {
            for blob in self.add_manifest(manifest)? {
                self.local.put_blob(blob, source)?;
            }
        }
        Ok(())
    }

    /// Lists a manifest with its blobs, and returns those that neither the swapped image nor an
    /// earlier enclosure has.
    fn add_manifest(&mut self, manifest: &Manifest) -> Result<Vec<Content>> {
        let stored = self.local.store().put(manifest.bytes())?;
        self.blobs
            .push(Descriptor::new(media::ENCLOSED_MANIFEST, stored));

        let mut added = Vec::new();
        for blob in manifest.blobs() {
            let listed = self.blobs.iter().map(Descriptor::content);
            let is_there = listed
                .chain(self.swapped.manifest().blobs())
                .any(|it| it == blob);
            if !is_there {
                self.blobs.push(Descriptor::new(media::ENCLOSED_BLOB, blob));
                added.push(blob);
            }
        }
        Ok(added)
    }
}
