//! Makes an image's history travel with it, so that no copy leaves a failed gate behind.
//!
//! The gates of a swap's base are about another digest, which a copy does not bring along. So they
//! go in an envelope: evidence about the swap whose blobs are those gates, with their signatures.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use dunnage_oci::place::Local;
use dunnage_oci::{Descriptor, Evidence, Manifest, Opened, Sink, Source, media};
use dunnage_store::{Content, Digest, Result, refused};

use super::History;

impl History {
    /// The image, from a source that lists all of its history as evidence about it.
    pub(crate) fn carried(&self, store: &Local) -> Result<Opened> {
        let mut sight = self.sight.attached_only(None);
        sight.left_out = self.unreadable_and_overruled();
        sight.left_out.extend(self.spent_proofs(store));
        let attached = Evidence::all_about(&sight, self.digest())?;
        let attached: Vec<_> = attached.iter().map(|evidence| &evidence.manifest).collect();

        let manifest = self.image.image.manifest();
        let envelope = self.envelope(self.digest(), manifest, &attached, store)?;
        Ok(Opened {
            image: self.image.image.clone(),
            source: Arc::new(sight.attached_only(envelope)),
        })
    }

    /// Attaches to a new swap of `base`, in the store, the history that its `proof` does not hold.
    pub(crate) fn hand_down(
        &self,
        base: Digest,
        swap: &Manifest,
        proof: Option<&Manifest>,
        store: &Local,
    ) -> Result<()> {
        match self.envelope(base, swap, proof.as_slice(), store)? {
            Some(envelope) => store.put_manifest(&envelope, None),
            None => Ok(()),
        }
    }

    /// The gates, with their signatures, if any of them failed.
    pub(crate) fn gates_if_one_failed(&self) -> Result<Vec<Manifest>> {
        let readable: Vec<_> = self
            .gates
            .iter()
            .filter_map(|record| Some((record.evidence.as_ref()?, record.read().ok()?)))
            .collect();
        if readable.iter().all(|(_, gate)| gate.passed()) {
            return Ok(Vec::new());
        }

        let mut manifests = Vec::new();
        for (evidence, _) in readable {
            let signatures = Evidence::find(&self.sight, evidence.digest(), media::SIGNATURE)?;
            manifests.extend(signatures.into_iter().map(|signature| signature.manifest));
            manifests.push(evidence.manifest().clone());
        }
        Ok(manifests)
    }

    /// Keeps a failure in the store, so that this machine knows of it wherever it meets the image.
    pub(crate) fn remember_failures(&self, store: &Local) -> Result<()> {
        for manifest in self.gates_if_one_failed()? {
            for blob in manifest.blobs() {
                store.put_blob(blob, &self.sight)?;
            }
            store.put_manifest(&manifest, None)?;
        }
        Ok(())
    }

    /// The proofs whose replaced layer can no longer be had, if the image has a gate of its own. An
    /// envelope then says what it is a swap of.
    fn spent_proofs(&self, store: &Local) -> Vec<Digest> {
        if self.gates.iter().all(|gate| gate.subject != self.digest()) {
            return Vec::new();
        }
        let is_gone = |blob| !store.store().has(blob) && self.sight.blob(blob).is_err();
        let proofs = self.own_proofs().map(|record| record.evidence.manifest());
        let spent = proofs.filter(|proof| proof.blobs().any(is_gone));
        spent.map(Manifest::digest).collect()
    }

    /// The gates that cannot be copied, and need not be.
    fn unreadable_and_overruled(&self) -> Vec<Digest> {
        // Nothing has overruled an only gate, which saves reading it.
        if self.gates.len() < 2 {
            return Vec::new();
        }
        let unreadable = self.gates.iter().filter(|gate| gate.read().is_err());
        let overruled = unreadable.filter(|gate| self.is_superseded(gate));
        overruled.map(|gate| gate.digest).collect()
    }

    /// Evidence about `subject` that encloses the history of `image`, apart from what is in
    /// `travelling` already. Its blobs are put into the store.
    fn envelope(
        &self,
        image: Digest,
        subject: &Manifest,
        travelling: &[&Manifest],
        store: &Local,
    ) -> Result<Option<Manifest>> {
        let mut has = HashSet::new();
        for manifest in travelling {
            has.insert(manifest.digest());
            has.extend(manifest.enclosed().map(|blob| blob.digest));
        }

        // Sorted, so that the same history makes the same envelope.
        let mut blobs = BTreeMap::<Content, &str>::new();
        for manifest in self.records_of(image)? {
            if has.contains(&manifest.digest()) {
                continue;
            }
            blobs.insert(
                store.store().put(manifest.bytes())?,
                media::ENCLOSED_MANIFEST,
            );

            // Of a proof, only its statement is needed, which says what it is a swap of.
            let is_proof = manifest.artifact_type() == media::PROOF;
            let count = if is_proof { 1 } else { manifest.layers.len() };
            let layers = manifest.layers.iter().take(count);
            for blob in layers.chain([&manifest.config]).map(Descriptor::content) {
                store.put_blob(blob, &self.sight)?;
                blobs.entry(blob).or_insert(media::ENCLOSED_BLOB);
            }
        }
        if blobs.is_empty() {
            return Ok(None);
        }

        let blobs: Vec<_> = blobs
            .into_iter()
            .map(|(blob, media_type)| Descriptor::new(media_type, blob))
            .collect();
        let no_annotations = BTreeMap::new();
        let envelope = Evidence::new(
            store.store(),
            subject,
            media::HISTORY,
            &blobs,
            &no_annotations,
        )?;
        Ok(Some(envelope.manifest))
    }

    /// The gates and proofs of `image` and of all that it is a swap of, with their signatures.
    fn records_of(&self, image: Digest) -> Result<Vec<Manifest>> {
        let lineage = self.lineage(image);
        let left_out = self.unreadable_and_overruled();
        let mut records = Vec::new();

        for gate in self.gates.iter().filter(|it| lineage.contains(&it.subject)) {
            match &gate.evidence {
                _ if left_out.contains(&gate.digest) => {}
                Some(evidence) => records.push(evidence.manifest().clone()),
                None => {
                    let error = refused!("the gate {} is listed, but is gone", gate.digest);
                    return Err(error.hint("it may have failed, so gate the image again"));
                }
            }
        }
        for proof in self
            .proofs
            .iter()
            .filter(|it| lineage.contains(&it.subject))
        {
            records.push(proof.evidence.manifest().clone());
        }

        let mut signatures = Vec::new();
        for record in &records {
            let found = Evidence::find(&self.sight, record.digest(), media::SIGNATURE)?;
            signatures.extend(found.into_iter().map(|signature| signature.manifest));
        }
        records.extend(signatures);
        Ok(records)
    }
}
