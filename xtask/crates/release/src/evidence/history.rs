//! The gates and proofs that bear on an image: its own, and those of every image that it is a swap of.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use dunnage_oci::place::Local;
use dunnage_oci::{Evidence, Opened, Source, media};
use dunnage_store::{Digest, Error, Fault, Result, refused};

use super::sight::Sight;
use super::{Trust, Trusted};
use crate::gate::Gate;
use crate::swap::Proof;

/// All that is in sight and trusted: beside the image, in the store, or enclosed in other evidence.
pub struct History {
    pub image: Opened,
    pub(crate) gates: Vec<GateRecord>,
    pub(crate) proofs: Vec<ProofRecord>,
    /// Why each gate or proof that is not here was passed over.
    pub(crate) untrusted: Vec<Error>,
    pub(super) sight: Sight,
}

pub(crate) struct GateRecord {
    pub digest: Digest,
    /// The image that was tested.
    pub subject: Digest,
    /// `None` if it is listed, but is gone.
    pub evidence: Option<Trusted>,
    /// A gate lists every file of its image, so it is read only if it is needed.
    gate: OnceLock<Result<Arc<Gate>>>,
}

pub(crate) struct ProofRecord {
    /// The image that the swap made.
    pub subject: Digest,
    pub evidence: Trusted,
    pub proof: Proof,
    /// Whether it is attached to its subject. One that is only enclosed lacks most of its blobs.
    pub is_attached: bool,
}

impl History {
    pub fn gather(image: &Opened, store: &Local, trust: &Trust) -> Result<Self> {
        Self::gather_as_swap_of(image, None, store, trust)
    }

    /// `base` is an image that the user says this is a swap of, whatever its proofs say.
    pub(crate) fn gather_as_swap_of(
        image: &Opened,
        base: Option<&Opened>,
        store: &Local,
        trust: &Trust,
    ) -> Result<Self> {
        let mut history = Self {
            image: image.clone(),
            gates: Vec::new(),
            proofs: Vec::new(),
            untrusted: Vec::new(),
            sight: Sight::new(&image.source, store),
        };
        let mut roots = vec![image.image.digest()];
        if let Some(base) = base {
            history.sight.add_place(&base.source);
            roots.push(base.image.digest());
        }

        // Each proof names another image and encloses more evidence, so look until nothing is new.
        let mut looked_at = HashSet::new();
        loop {
            let count_before = looked_at.len();
            for subject in history.lineage(&roots) {
                history.follow_proofs(subject, trust, &mut looked_at)?;
            }
            if looked_at.len() == count_before {
                break;
            }
        }

        for subject in history.lineage(&roots) {
            history.add_gates(subject, trust)?;
        }
        Ok(history)
    }

    /// These images, and all that they are swaps of.
    pub(super) fn lineage(&self, images: &[Digest]) -> Vec<Digest> {
        let mut lineage = Vec::new();
        let mut pending = images.to_vec();
        while let Some(image) = pending.pop() {
            if !lineage.contains(&image) {
                lineage.push(image);
                let proofs = self.proofs.iter().filter(|record| record.subject == image);
                pending.extend(proofs.map(|record| record.proof.comparison.gated));
            }
        }
        lineage
    }

    fn follow_proofs(
        &mut self,
        subject: Digest,
        trust: &Trust,
        looked_at: &mut HashSet<Digest>,
    ) -> Result<()> {
        // An envelope claims nothing itself, so it needs no signature.
        for envelope in Evidence::find(&self.sight, subject, media::HISTORY)? {
            if looked_at.insert(envelope.manifest.digest()) {
                self.sight.add_enclosures(&envelope.manifest)?;
            }
        }

        let attached = self.sight.attached_only(None).referrers(subject)?;
        for evidence in Evidence::find(&self.sight, subject, media::PROOF)? {
            let digest = evidence.manifest.digest();
            if !looked_at.insert(digest) {
                continue;
            }
            let checked = trust.check(evidence, Arc::new(self.sight.clone()));
            let Some(evidence) = self.unless_refused(checked, "the proof")? else {
                continue;
            };

            let is_attached = attached.iter().any(|entry| entry.digest == digest);
            if is_attached {
                self.sight.add_enclosures(evidence.manifest())?;
            }
            self.proofs.push(ProofRecord {
                subject,
                proof: evidence.predicate(Proof::PREDICATE)?,
                evidence,
                is_attached,
            });
        }
        Ok(())
    }

    fn add_gates(&mut self, subject: Digest, trust: &Trust) -> Result<()> {
        let sight: Arc<dyn Source> = Arc::new(self.sight.clone());
        let record = |history: &mut Self, digest, evidence| {
            history.gates.push(GateRecord {
                digest,
                subject,
                evidence,
                gate: OnceLock::new(),
            });
        };

        for evidence in Evidence::find(&*sight, subject, media::GATE)? {
            let checked = trust.check(evidence, sight.clone());
            if let Some(evidence) = self.unless_refused(checked, "the gate")? {
                record(self, evidence.digest(), Some(evidence));
            }
        }

        // A gate that is listed and gone may have been one that failed.
        for entry in sight.referrers(subject)? {
            let is_gate = entry.artifact_type.as_deref() == Some(media::GATE);
            if is_gate && sight.manifest(entry.digest)?.is_none() {
                let signed = trust.require_signed(&*sight, entry.digest);
                if self.unless_refused(signed, "the gate")?.is_some() {
                    record(self, entry.digest, None);
                }
            }
        }
        Ok(())
    }

    /// Notes a refusal of the trust check and goes on. Not being able to check is an error.
    fn unless_refused<T>(&mut self, checked: Result<T>, what: &str) -> Result<Option<T>> {
        match checked {
            Ok(trusted) => Ok(Some(trusted)),
            Err(error) if error.fault == Fault::Refused => {
                self.untrusted.push(error.within(what));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn digest(&self) -> Digest {
        self.image.image.digest()
    }

    /// The proofs that are attached to the image itself, with those of its own place first.
    pub(crate) fn own_proofs(&self) -> impl Iterator<Item = &ProofRecord> {
        let proofs = self.proofs.iter();
        proofs.filter(|record| record.subject == self.digest() && record.is_attached)
    }

    /// Whether evidence about the image is where the image is, and not only in the store.
    pub(crate) fn is_beside(&self, evidence: Digest) -> Result<bool> {
        self.sight.is_beside(self.digest(), evidence)
    }

    /// Refuses an image that lacks the signature which `trust` demands.
    pub(crate) fn require_signed_image(&self, trust: &Trust) -> Result<()> {
        let signed = trust.require_signed(&self.sight, self.digest());
        signed.map_err(|error| error.within("the image"))
    }
}

impl GateRecord {
    pub fn read(&self) -> Result<&Arc<Gate>> {
        let gate = self.gate.get_or_init(|| match &self.evidence {
            Some(evidence) => evidence.predicate(Gate::PREDICATE).map(Arc::new),
            None => Err(refused!("it is listed, but is gone")),
        });
        gate.as_ref().map_err(Clone::clone)
    }
}

impl ProofRecord {
    pub fn encloses(&self, manifest: Digest) -> bool {
        self.evidence
            .manifest()
            .enclosed()
            .any(|blob| blob.digest == manifest)
    }
}
