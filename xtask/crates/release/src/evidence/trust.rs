//! Whose evidence is believed.

use std::sync::Arc;

use dunnage_oci::{Evidence, Manifest, Opened, Source, Statement};
use dunnage_store::{Context, Digest, Fault, Result, bad_input, refused};
use serde::de::DeserializeOwned;

use crate::signing::{self, VerifyingKey};

/// A gate lists every file, at about 200 bytes each.
const MAX_STATEMENT: u64 = 512 << 20;

#[derive(Clone)]
pub enum Trust {
    /// Whoever can write where the evidence is.
    Anyone,
    /// Only what this key signed.
    Key(VerifyingKey),
}

/// Evidence that has passed the trust check.
#[derive(Clone)]
pub(crate) struct Trusted {
    manifest: Manifest,
    source: Arc<dyn Source>,
}

impl Trust {
    /// Refuses a manifest that lacks the signature which is demanded.
    pub(crate) fn require_signed(&self, signatures: &dyn Source, digest: Digest) -> Result<()> {
        match self {
            Self::Anyone => Ok(()),
            Self::Key(key) => signing::verify(signatures, digest, key),
        }
    }

    /// `source` has the evidence's blobs and its signatures.
    pub(crate) fn check(&self, evidence: Evidence, source: Arc<dyn Source>) -> Result<Trusted> {
        let manifest = evidence.manifest;
        self.require_signed(&*source, manifest.digest())?;
        Ok(Trusted { manifest, source })
    }

    /// The trusted evidence of one type that is beside an image, in the order it was attached.
    pub(crate) fn evidence_of(&self, opened: &Opened, artifact_type: &str) -> Result<Vec<Trusted>> {
        let mut trusted = Vec::new();
        for evidence in opened.evidence(artifact_type)? {
            match self.check(evidence, opened.source.clone()) {
                Ok(evidence) => trusted.push(evidence),
                Err(error) if error.fault == Fault::Refused => {}
                Err(error) => return Err(error),
            }
        }
        Ok(trusted)
    }
}

impl Trusted {
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn digest(&self) -> Digest {
        self.manifest.digest()
    }

    /// Where its blobs and signatures are.
    pub fn source(&self) -> &Arc<dyn Source> {
        &self.source
    }

    /// The first blob, which is what it has to say.
    pub fn body(&self) -> Result<Vec<u8>> {
        match self.manifest.layers.first() {
            Some(blob) => self.source.read(blob.content(), MAX_STATEMENT),
            None => Err(bad_input!("evidence {} is empty", self.digest())),
        }
    }

    /// The body must be a statement of this type, about the subject that the manifest names.
    pub fn predicate<P: DeserializeOwned>(&self, predicate_type: &str) -> Result<P> {
        let name = format!("{} {}", self.manifest.artifact_type(), self.digest());
        let statement: Statement<P> = serde_json::from_slice(&self.body()?).or_bad_input(&name)?;

        let subject = self.manifest.subject.as_ref();
        let is_about_subject = subject.is_some_and(|subject| statement.is_about(subject.digest));
        if !is_about_subject || statement.predicate_type != predicate_type {
            return Err(refused!("{name} holds a statement about something else"));
        }
        Ok(statement.predicate)
    }
}
