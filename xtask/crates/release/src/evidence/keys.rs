//! What `--key` gave.

use std::path::Path;

use dunnage_assemble::KeyFile;
use dunnage_oci::place::Local;
use dunnage_oci::{Descriptor, Evidence, Manifest, Opened, Sink, media};
use dunnage_store::Result;

use super::Trust;
use crate::signing::{self, SigningKey, VerifyingKey};

/// Nothing, a public key, or a private key with its public half.
pub struct Keys {
    signing: Option<SigningKey>,
    /// Where the private key is, so that a build can keep it out of the image.
    pub(crate) private_file: Option<KeyFile>,
    pub trust: Trust,
}

impl Keys {
    pub const NONE: Self = Self {
        signing: None,
        private_file: None,
        trust: Trust::Anyone,
    };

    /// For a verb that signs.
    pub fn private(file: Option<&Path>) -> Result<Self> {
        let Some(file) = file else {
            return Ok(Self::NONE);
        };
        let signing = SigningKey::load(file)?;
        Ok(Self {
            trust: Trust::Key(signing.verifying_key()),
            signing: Some(signing),
            private_file: KeyFile::at(file),
        })
    }

    /// For a verb that checks signatures, and also signs if it can.
    pub fn public_or_private(file: Option<&Path>) -> Result<Self> {
        let Some(file) = file else {
            return Ok(Self::NONE);
        };
        let (verifying, signing) = VerifyingKey::load_with_private(file)?;
        Ok(Self {
            private_file: signing.as_ref().and_then(|_| KeyFile::at(file)),
            signing,
            trust: Trust::Key(verifying),
        })
    }

    /// Signs a manifest or an index in the store, unless this key already has. Returns its
    /// signatures there.
    pub(crate) fn sign(
        &self,
        local: &Local,
        subject: impl Into<Descriptor>,
    ) -> Result<Vec<Manifest>> {
        let subject = subject.into();
        let Some(key) = &self.signing else {
            return Ok(Vec::new());
        };
        if self.trust.require_signed(local, subject.digest).is_err() {
            let signature = signing::sign(local.store(), key, subject.clone())?;
            local.put_manifest(&signature.manifest, None)?;
        }
        let signatures = Evidence::find(local, subject.digest, media::SIGNATURE)?;
        Ok(signatures.into_iter().map(|it| it.manifest).collect())
    }

    /// Signs an image that was just made, and the provenance, SBOM and manifests made with it.
    pub(crate) fn sign_build(&self, local: &Local, opened: &Opened) -> Result<()> {
        if self.signing.is_none() {
            return Ok(());
        }
        self.sign(local, opened.image.manifest())?;
        for artifact_type in media::OF_A_BUILD {
            for evidence in opened.evidence(artifact_type)? {
                self.sign(local, &evidence.manifest)?;
            }
        }
        Ok(())
    }
}
