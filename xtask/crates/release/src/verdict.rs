//! The one answer to "is this image fit to ship?".
//!
//! An image is fit when no failure stands against it and a gate vouches for it, either its own or,
//! through a proof, that of the image which it is a swap of.

use std::sync::Arc;

use dunnage_assemble::LayerChanges;
use dunnage_inspect::Target;
use dunnage_oci::{Evidence, Image, Opened};
use dunnage_store::{Digest, Error, Result, progress, refused};

use crate::evidence::{GateRecord, History, ProofRecord, Trusted};
use crate::gate::{Gate, Tested};

const GATE_IT: &str = "test it with `dunnage gate`";

pub enum Verdict {
    Fit(Box<Gated>),
    /// A gate of the image, or of one that it is a swap of, failed and has not been overruled.
    Failed(Failure),
    /// Nothing vouches for it. The error says why.
    Ungated(Error),
}

/// A gate that passed, and the image that it tested.
pub struct Gated {
    pub opened: Opened,
    pub gate: Arc<Gate>,
    pub(crate) evidence: Trusted,
    /// Whether what vouches for the image is known to this machine's store alone.
    pub is_only_in_store: bool,
}

/// The failure that stands.
pub struct Failure(pub Error);

pub fn verdict(history: &History) -> Result<Verdict> {
    if let Some(failure) = history.standing_failures().next() {
        return Ok(Verdict::Failed(failure));
    }

    let gated = if let Some(record) = best_own_gate(history) {
        let is_beside = history.is_beside(record.digest)?;
        Gated::new(history.image.clone(), record, is_beside)?
    } else if let Some(proof) = newest_own_proof(history)? {
        Gated::named_by(proof, history)?
    } else {
        return Ok(Verdict::Ungated(match history.untrusted.values().next() {
            Some(refusal) => refusal.clone(),
            None => refused!("{} has no gate", history.digest()).hint(GATE_IT),
        }));
    };

    Ok(match overlooked_gpu(&gated.gate, history)? {
        Some(gpu) => Verdict::Ungated(
            refused!(
                "{} was also built for {gpu}, which its gate did not know of",
                history.digest()
            )
            .hint(GATE_IT),
        ),
        None => Verdict::Fit(gated.into()),
    })
}

/// A GPU that the image was built for, and that its gate neither tested nor waived.
fn overlooked_gpu(gate: &Gate, history: &History) -> Result<Option<Target>> {
    let Some(known) = &gate.tested_by else {
        return Ok(None);
    };
    let mut built_for = history.built_for()?.into_iter();
    Ok(built_for.find(|target| *target != Target::Cpu && !known.contains_key(target)))
}

impl Verdict {
    /// `fit`, `failed` or `ungated`.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Fit(_) => "fit",
            Self::Failed(_) => "failed",
            Self::Ungated(_) => "ungated",
        }
    }

    /// What the gate that vouches for the image tested.
    pub fn tested(&self) -> Option<Tested> {
        match self {
            Self::Fit(gated) => Some(gated.tested()),
            _ => None,
        }
    }

    pub fn require_fit(self) -> Result<Gated> {
        match self {
            Self::Fit(gated) => Ok(*gated),
            Self::Failed(Failure(error)) | Self::Ungated(error) => Err(error),
        }
    }

    /// For what may go on with an image that has no gate.
    pub fn require_no_failure(self) -> Result<Option<Gated>> {
        match self {
            Self::Ungated(_) => Ok(None),
            other => other.require_fit().map(Some),
        }
    }
}

impl History {
    /// The gates that failed, and that no gate which passed has come after.
    pub(crate) fn standing_failures(&self) -> impl Iterator<Item = Failure> {
        self.gates.iter().filter_map(|record| {
            let failure = self.failure_of(record)?;
            (!self.is_superseded(record)).then_some(failure)
        })
    }

    /// A gate that cannot be read counts as one that failed.
    fn failure_of(&self, record: &GateRecord) -> Option<Failure> {
        let GateRecord {
            digest, subject, ..
        } = record;
        let mut error = match record.read() {
            Ok(gate) if gate.passed() => return None,
            Ok(gate) => refused!(
                "{subject} failed its last gate: {}",
                gate.failed_checks().join(", ")
            ),
            Err(error) => error.within(format!("the gate {digest} of {subject} cannot be read")),
        };
        if *subject != self.digest() {
            error = error.within(format!("{} is a swap", self.digest().short()));
        }
        Some(Failure(
            error.hint("a failure stands until a gate that saw it passes"),
        ))
    }

    /// Whether a gate that passed came after this one. A gate of a swap can answer for its base, whose
    /// payload it tested. Nothing but its own gate answers for the image itself.
    pub(crate) fn is_superseded(&self, earlier: &GateRecord) -> bool {
        let created = earlier
            .read()
            .ok()
            .and_then(|gate| gate.clock_if_unordered());
        self.gates.iter().any(|later| {
            let same_image = later.subject == earlier.subject;
            if !same_image && earlier.subject == self.digest() {
                return false;
            }
            let created = created.filter(|_| same_image);
            later
                .read()
                .is_ok_and(|gate| gate.passed() && gate.came_after(earlier.digest, created))
        })
    }

    /// Says which gates and proofs were left out, where others made up for them.
    pub fn note_untrusted(&self) {
        for refusal in self.untrusted.values() {
            progress::note(format!("note: passed over {refusal}"));
        }
    }
}

/// The last gate of the image that passed. Of several that ran at once, that which left least
/// untested.
fn best_own_gate(history: &History) -> Option<&GateRecord> {
    let own = history.gates.iter();
    let own = own.filter(|record| record.subject == history.digest());
    let passed = own.filter_map(|record| Some((record, record.read().ok()?)));
    let best = passed
        .filter(|(_, gate)| gate.passed())
        .min_by_key(|(record, gate)| {
            let untested = gate.tested().untested_targets().count();
            let is_older_format = gate.clock_if_unordered().is_some();
            let is_superseded = history.is_superseded(record);
            (is_superseded, is_older_format, untested, record.digest)
        });
    best.map(|(record, _)| record)
}

/// One beside the image is preferred, since that is what other machines see.
fn newest_own_proof(history: &History) -> Result<Option<&ProofRecord>> {
    let mut beside = None;
    for record in history.own_proofs() {
        if history.is_beside(record.evidence.digest())? {
            beside = Some(record);
        }
    }
    Ok(beside.or(history.own_proofs().last()))
}

impl Gated {
    fn new(opened: Opened, record: &GateRecord, is_beside: bool) -> Result<Self> {
        let gate = record.read()?.clone();
        match &record.evidence {
            Some(evidence) if gate.passed() => Ok(Self {
                opened,
                gate,
                evidence: evidence.clone(),
                is_only_in_store: !is_beside,
            }),
            _ => Err(refused!("the gate {} did not pass", record.digest)),
        }
    }

    /// The gated image and the gate that a proof names, both of which it must enclose.
    pub(crate) fn named_by(record: &ProofRecord, history: &History) -> Result<Self> {
        let base = record.proof.comparison.gated;
        let gate = record.proof.gate;

        // The replaced layer is read where the proof is, so that `verify` finds it if it is missing.
        let is_beside = history.is_beside(record.evidence.digest())?;
        let source = match is_beside {
            true => &history.image.source,
            false => record.evidence.source(),
        };
        let manifest = record.evidence.manifest().clone();
        let enclosures = Evidence { manifest }.enclosures(source)?;
        let Some(opened) = Opened::sibling(enclosures, base)? else {
            return Err(refused!(
                "the proof does not enclose the gated image {base}"
            ));
        };

        let mut gates = history.gates.iter();
        match gates.find(|it| it.digest == gate && it.subject == base) {
            Some(found) if record.encloses(gate) => Self::new(opened, found, is_beside),
            None if history.untrusted.contains_key(&gate) => Err(history.untrusted[&gate].clone()),
            _ => Err(refused!(
                "the proof does not enclose a gate {gate} of {base}"
            )),
        }
    }

    /// The digest of the gate's own manifest.
    pub fn digest(&self) -> Digest {
        self.evidence.digest()
    }

    pub fn is_gate_of(&self, image: &Image) -> bool {
        self.opened.image.digest() == image.digest()
    }

    /// The version of the gated image or of a swap of it. For an image of another builder, the gate
    /// knows better than the label, which may be that of its base.
    pub fn version_of<'a>(&'a self, image: &'a Image) -> Option<&'a str> {
        match self.is_gate_of(image) {
            true => self.gate.version.as_deref(),
            false => image.version(),
        }
    }

    /// What the gate says that each layer holds, if this release can use that.
    pub(crate) fn layer_index(&self) -> Result<Option<Vec<LayerChanges>>> {
        match &self.gate.index {
            Some(index) => index.read(&**self.evidence.source()),
            None => Ok(None),
        }
    }

    pub fn tested(&self) -> Tested {
        self.gate.tested()
    }
}
