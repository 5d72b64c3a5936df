//! The gates and proofs that bear on an image: its own, and those of every image that it is a swap of.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, OnceLock};

use dunnage_inspect::Target;
use dunnage_oci::place::Local;
use dunnage_oci::{Evidence, Opened, Source, media};
use dunnage_store::{Digest, Error, Fault, Result, refused};

use super::sight::Sight;
use super::{Trust, Trusted, built_for};
use crate::gate::Gate;
use crate::swap::Proof;

/// All that is in sight and trusted: beside the image, in the store, or enclosed in other evidence.
pub struct History {
    pub image: Opened,
    pub(crate) gates: Vec<GateRecord>,
    pub(crate) proofs: Vec<ProofRecord>,
    /// Why each gate or proof that is not here was passed over.
    pub(crate) untrusted: BTreeMap<Digest, Error>,
    trust: Trust,
    /// Each image that is a swap, with its base.
    swaps: BTreeSet<(Digest, Digest)>,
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
        Self::gather_widely(image, None, &[], store, trust)
    }

    /// `base` is an image that the user says this is a swap of, whatever its proofs say. `elsewhere`
    /// are more places to look.
    pub(crate) fn gather_widely(
        image: &Opened,
        base: Option<&Opened>,
        elsewhere: &[Arc<dyn Source>],
        store: &Local,
        trust: &Trust,
    ) -> Result<Self> {
        let mut history = Self {
            image: image.clone(),
            gates: Vec::new(),
            proofs: Vec::new(),
            untrusted: BTreeMap::new(),
            trust: trust.clone(),
            swaps: BTreeSet::new(),
            sight: Sight::new(&image.source, store),
        };
        if let Some(base) = base {
            history.sight.add_place(&base.source);
            history
                .swaps
                .insert((history.digest(), base.image.digest()));
        }
        for place in elsewhere {
            history.sight.add_place(place);
        }

        // Each proof names another image and encloses more evidence, so look until nothing is new.
        let mut opened = HashSet::new();
        loop {
            let known_before = opened.len() + history.swaps.len();
            for subject in history.lineage(history.digest()) {
                history.follow_proofs(subject, &mut opened)?;
                history.add_gates(subject)?;
            }
            if opened.len() + history.swaps.len() == known_before {
                return Ok(history);
            }
        }
    }

    /// This image, and then all that it is a swap of.
    pub(crate) fn lineage(&self, image: Digest) -> Vec<Digest> {
        let mut lineage = Vec::new();
        let mut pending = vec![image];
        while let Some(image) = pending.pop() {
            if !lineage.contains(&image) {
                lineage.push(image);
                let swaps = self.swaps.iter().filter(|(swap, _)| *swap == image);
                pending.extend(swaps.map(|(_, base)| *base));
            }
        }
        lineage
    }

    fn follow_proofs(&mut self, subject: Digest, looked_at: &mut HashSet<Digest>) -> Result<()> {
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
            let checked = self.trust.check(evidence, Arc::new(self.sight.clone()));
            let Some(evidence) = self.unless_refused(checked, digest, "the proof")? else {
                continue;
            };

            let is_attached = attached.iter().any(|entry| entry.digest == digest);
            if is_attached {
                self.sight.add_enclosures(evidence.manifest())?;
            }
            let proof: Proof = evidence.predicate(Proof::PREDICATE)?;
            self.swaps.insert((subject, proof.comparison.gated));
            self.proofs.push(ProofRecord {
                subject,
                proof,
                evidence,
                is_attached,
            });
        }
        Ok(())
    }

    fn add_gates(&mut self, subject: Digest) -> Result<()> {
        let sight: Arc<dyn Source> = Arc::new(self.sight.clone());
        for evidence in Evidence::find(&*sight, subject, media::GATE)? {
            let digest = evidence.manifest.digest();
            if !self.has_gate(digest) {
                let checked = self.trust.check(evidence, sight.clone());
                if let Some(evidence) = self.unless_refused(checked, digest, "the gate")? {
                    self.add_gate(digest, subject, Some(evidence));
                }
            }
        }

        // A gate that is listed and gone may have been one that failed.
        for entry in sight.referrers(subject)? {
            let is_gate = entry.artifact_type.as_deref() == Some(media::GATE);
            if is_gate && !self.has_gate(entry.digest) && sight.manifest(entry.digest)?.is_none() {
                let signed = self.trust.require_signed(&*sight, entry.digest);
                if self
                    .unless_refused(signed, entry.digest, "the gate")?
                    .is_some()
                {
                    self.add_gate(entry.digest, subject, None);
                }
            }
        }
        Ok(())
    }

    fn has_gate(&self, digest: Digest) -> bool {
        self.gates.iter().any(|record| record.digest == digest)
    }

    fn add_gate(&mut self, digest: Digest, subject: Digest, evidence: Option<Trusted>) {
        let record = GateRecord {
            digest,
            subject,
            evidence,
            gate: OnceLock::new(),
        };
        // A key may have signed the gate of a swap and not its proof. The gate then names the base.
        if let Trust::Key(_) = self.trust
            && let Ok(gate) = record.read()
        {
            self.swaps
                .extend(gate.swap_of.iter().map(|base| (subject, *base)));
        }
        self.gates.push(record);
    }

    /// Notes a refusal of the trust check and goes on. Not being able to check is an error.
    fn unless_refused<T>(
        &mut self,
        checked: Result<T>,
        digest: Digest,
        what: &str,
    ) -> Result<Option<T>> {
        self.untrusted.remove(&digest);
        match checked {
            Ok(trusted) => Ok(Some(trusted)),
            Err(error) if error.fault == Fault::Refused => {
                self.untrusted.insert(digest, error.within(what));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// The targets that the image's trusted provenance names. Builds for different targets can give one
    /// digest, so there may be several accounts.
    pub(crate) fn built_for(&self) -> Result<BTreeSet<Target>> {
        let beside = Opened {
            image: self.image.image.clone(),
            source: Arc::new(self.sight.clone()),
        };
        built_for(&beside, &self.trust)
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

    /// Refuses an image that lacks the signature which is demanded.
    pub(crate) fn require_signed_image(&self) -> Result<()> {
        let signed = self.trust.require_signed(&self.sight, self.digest());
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
