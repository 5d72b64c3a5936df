//! Holds the evidence about one image against its bytes.

use std::collections::{BTreeSet, HashMap};
use std::io;

use dunnage_assemble::evidence::{FileRecord, PayloadManifests};
use dunnage_assemble::{FileSystem, LayerChanges, check_image};
use dunnage_inspect::Scanner;
use dunnage_oci::{Cache, Evidence, Layer, Opened, layer, media};
use dunnage_store::{Content, Context, DiffId, Digest, Result, disk, refused, text};
use rayon::prelude::*;

use super::Verified;
use crate::evidence::ProofRecord;
use crate::swap::compare::{Flattened, compare};
use crate::swap::{NativeCheck, Proof};
use crate::{Gated, History, Trust};

/// It reads each layer once, however many images share it.
pub(super) struct Auditor<'a> {
    history: &'a History,
    trust: &'a Trust,
    cache: Cache<'a>,
    read: HashMap<(Digest, DiffId), LayerChanges>,
}

impl<'a> Auditor<'a> {
    pub fn new(history: &'a History, trust: &'a Trust, cache: Cache<'a>) -> Self {
        Self {
            history,
            trust,
            cache,
            read: HashMap::new(),
        }
    }

    pub fn audit(&mut self, gated: Option<&Gated>) -> Result<(Verified, FileSystem)> {
        let history = self.history;
        let opened = &history.image;
        let changes = self.layers_of(opened)?;
        let files = layer::flatten(&changes)?;
        let payload_manifests = self.check_payload_manifests(&changes)?;

        let own_gate = gated.filter(|gated| gated.is_gate_of(&opened.image));
        if let Some(gated) = own_gate {
            check_gate(gated, &changes)?;
        }

        // A proof that only the store has is checked only if the verdict rests on it.
        let needs_stored_proof = own_gate.is_none() && gated.is_some_and(|it| it.is_only_in_store);
        let swapped = Flattened {
            image: &opened.image,
            files: &files,
        };
        let mut proofs = Vec::new();
        for record in history.own_proofs() {
            if needs_stored_proof || history.is_beside(record.evidence.digest())? {
                self.check_proof(record, swapped)?;
                proofs.push(record.proof.clone());
            }
        }

        let verified = Verified {
            digest: opened.image.digest(),
            platform: opened.image.platform().to_string(),
            layers: changes.len(),
            files: files.files().count(),
            payload_manifests,
            gate: own_gate.map(Gated::digest),
            proofs,
            against: None,
            tested: gated.map(Gated::tested),
            only_in_store: gated.is_some_and(|gated| gated.is_only_in_store),
        };
        Ok((verified, files))
    }

    pub fn layers_of(&mut self, opened: &Opened) -> Result<Vec<LayerChanges>> {
        let key = |layer: &Layer| (layer.blob.digest, layer.diff_id);
        let layers = opened.image.layers();

        let unread = layers
            .par_iter()
            .filter(|it| !self.read.contains_key(&key(it)));
        let read = unread.map(|layer| {
            let changes = layer::changes::<Scanner>(&*opened.source, layer, self.cache)?;
            Ok((key(layer), changes))
        });
        let read = read.collect::<Result<Vec<_>>>()?;
        self.read.extend(read);
        Ok(layers
            .iter()
            .map(|it| self.read[&key(it)].clone())
            .collect())
    }

    /// Says whether there are any.
    fn check_payload_manifests(&self, changes: &[LayerChanges]) -> Result<bool> {
        let opened = &self.history.image;
        let manifests = self.trust.evidence_of(opened, media::FILES)?;
        for evidence in &manifests {
            let claimed: PayloadManifests =
                serde_json::from_slice(&evidence.body()?).or_bad_input("the payload manifests")?;
            let found = PayloadManifests::of(&opened.image, changes);
            require_same(
                "payload manifest",
                &claimed.into_files(),
                &found.into_files(),
            )?;
        }
        Ok(!manifests.is_empty())
    }

    fn check_proof(&mut self, record: &ProofRecord, swapped: Flattened) -> Result<()> {
        let proof = &record.proof;
        let gated = Gated::named_by(record, self.history)?;
        let gated_changes = self.layers_of(&gated.opened)?;
        check_gate(&gated, &gated_changes)?;

        let front = &proof.comparison.front_after.path;
        let before = Flattened {
            image: &gated.opened.image,
            files: &layer::flatten(&gated_changes)?,
        };
        if compare(before, swapped, front)? != proof.comparison {
            return Err(refused!(
                "the proof's account of the swap is not what the two images show"
            ));
        }
        if gated.gate.front.as_ref().is_some_and(|it| it != front) {
            return Err(refused!(
                "the swap changed {front}, which the gate does not name as the front"
            ));
        }
        let allowed = [NativeCheck::NotChecked, gated.gate.native.strongest_check()];
        let hides_a_step = proof.unconfined != gated.gate.unconfined_steps();
        if !allowed.contains(&proof.native_inputs) || hides_a_step {
            return Err(refused!(
                "the proof claims a check of native inputs that its gate does not allow"
            ));
        }

        let options = Proof::check_options(&gated.gate, swapped.files, front, &proof.declared);
        let report = check_image(swapped.image, swapped.files, &options);
        if !report.passed() {
            let report = report.to_text();
            return Err(refused!(
                "the swapped image fails its check\n{}",
                report.trim_end()
            ));
        }
        Ok(())
    }

    /// Reads every blob of the evidence beside the image, apart from layers that were just read.
    pub fn rehash_evidence(&self) -> Result<()> {
        let opened = &self.history.image;
        let mut unread = BTreeSet::<Content>::new();
        for evidence in Evidence::all_about(&*opened.source, opened.image.digest())? {
            unread.extend(evidence.manifest.blobs());
        }
        unread.retain(|blob| !self.read.keys().any(|(read, _)| *read == blob.digest));

        unread.par_iter().try_for_each(|blob| {
            disk::copy(opened.source.blob(*blob)?, io::sink()).or_bad_input("evidence")
        })
    }
}

/// A swap believed what the gate says of the gated image. This does not.
fn check_gate(gated: &Gated, changes: &[LayerChanges]) -> Result<()> {
    let found = FileRecord::all_of(&layer::flatten(changes)?);
    require_same("gate's file manifest", &gated.gate.file_records()?, &found)?;
    match gated.layer_index()? {
        Some(index) if index != changes => Err(refused!(
            "the gate's index is not what the gated layers hold"
        )),
        _ => Ok(()),
    }
}

fn require_same(what: &str, claimed: &[FileRecord], found: &[FileRecord]) -> Result<()> {
    if claimed == found {
        return Ok(());
    }
    let paths = text::listing(FileRecord::differing(claimed, found));
    Err(refused!("the image differs from its {what}:{paths}"))
}
