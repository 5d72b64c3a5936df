//! `verify`: rechecks an image and all that is claimed of it, from its bytes.

mod auditor;
mod index;

use dunnage_assemble::{FileSystem, find_front};
use dunnage_oci::{Cache, Named, Opened, Platform, Reference, layer};
use dunnage_store::{Digest, Error, Fault, Result};
use serde::Serialize;

use auditor::Auditor;
pub use index::VerifiedIndex;

use crate::gate::Tested;
use crate::swap::compare::{Flattened, compare};
use crate::swap::{Comparison, Proof};
use crate::{Gated, History, Machine, Trust, verdict};

pub struct Verify<'a> {
    pub image: &'a Reference,
    /// An image that it must be a swap of, whatever tool made it.
    pub against: Option<&'a Reference>,
    /// The front for that comparison. The default is the entrypoint.
    pub front: Option<&'a str>,
    /// Accept an image that nothing vouches for.
    pub bytes_only: bool,
    pub trust: &'a Trust,
}

pub enum Verification {
    OfImage(Box<Verified>),
    OfIndex(VerifiedIndex),
}

/// What was found to hold.
#[derive(Serialize)]
pub struct Verified {
    pub digest: Digest,
    pub platform: String,
    pub layers: usize,
    pub files: usize,
    /// Whether the image has trusted payload manifests, which then match it.
    pub payload_manifests: bool,
    /// The image's own gate.
    pub gate: Option<Digest>,
    pub proofs: Vec<Proof>,
    pub against: Option<Comparison>,
    /// What the gate behind the image tested, if there is one.
    pub tested: Option<Tested>,
    /// Whether what vouches for the image is known to this machine's store alone.
    pub only_in_store: bool,
}

/// An image that is fit to ship, and whose gate and proof hold.
pub struct Admitted {
    pub opened: Opened,
    pub gated: Gated,
    pub files: FileSystem,
}

impl Verify<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Verification> {
        let named = machine.places.open_chosen_or_all(self.image);
        let named = named.map_err(|error| match error.fault {
            Fault::Damaged => as_finding(error),
            _ => error,
        })?;
        let opened = match named.or_only_image() {
            Named::Image(opened) => opened,
            Named::Index(index) => {
                return self
                    .examine_index(machine, &index)
                    .map(Verification::OfIndex);
            }
        };

        let platform = opened.image.platform();
        let against = self
            .against
            .map(|gated| match machine.places.open_all(gated)? {
                Named::Image(base) => Ok(base),
                Named::Index(index) => index.image_for(Some(platform)).cloned(),
            });
        let verified = self.examine(machine, &opened, against.transpose()?.as_ref());
        Ok(Verification::OfImage(verified.map_err(as_finding)?.into()))
    }

    fn examine(
        &self,
        machine: &Machine,
        opened: &Opened,
        against: Option<&Opened>,
    ) -> Result<Verified> {
        let history = machine.history(opened, against, &[], self.trust)?;
        history.require_signed_image()?;
        let verdict = verdict(&history)?;
        let gated = match self.bytes_only || against.is_some() {
            true => verdict.require_no_failure()?,
            false => Some(
                verdict
                    .require_fit()
                    .map_err(suggest_bytes_only(&history))?,
            ),
        };
        history.note_untrusted();

        let mut auditor = Auditor::new(&history, self.trust, Cache::Distrust);
        let (mut verified, files) = auditor.audit(gated.as_ref())?;
        if let Some(base) = against {
            let before = Flattened {
                image: &base.image,
                files: &layer::flatten(&auditor.layers_of(base)?)?,
            };
            let after = Flattened {
                image: &opened.image,
                files: &files,
            };
            let front = find_front(before.image, before.files, self.front)?;
            verified.against = Some(compare(before, after, &front)?);

            if verified.tested.is_none() {
                let of_base = History::gather(base, machine.local(), self.trust)?;
                let gated = crate::verdict(&of_base)?.require_no_failure()?;
                verified.tested = gated.map(|gated| gated.tested());
            }
        }
        auditor.rehash_evidence()?;
        Ok(verified)
    }
}

fn suggest_bytes_only(history: &History) -> impl FnOnce(Error) -> Error {
    let has_no_evidence = history.gates.is_empty() && history.untrusted.is_empty();
    move |error| match has_no_evidence {
        true => error.hint(
            "a tool that copies an image without its referrers loses its gate and proof; \
             --bytes-only checks the digests alone",
        ),
        false => error,
    }
}

/// What `deploy` asks. Layers that were read before are known by their digests, which whatever
/// installs them checks again. Of an index, it takes the image for `--platform` or else for `host`.
pub fn admit(
    machine: &Machine,
    image: &Reference,
    host: Option<&Platform>,
    trust: &Trust,
) -> Result<Admitted> {
    let opened = match machine.places.open_chosen_or_all(image)?.or_only_image() {
        Named::Image(opened) => opened,
        Named::Index(index) => {
            let chosen = index.image_for(Some(host.unwrap_or(&Platform::host())));
            chosen.map_err(|error| error.within(image))?.clone()
        }
    };
    let audit = || {
        let history = machine.history(&opened, None, &[], trust)?;
        let gated = verdict(&history)?.require_fit()?;
        history.require_signed_image()?;
        history.note_untrusted();

        let mut auditor = Auditor::new(&history, trust, Cache::Use(machine.store()));
        let (_, files) = auditor.audit(Some(&gated))?;
        auditor.rehash_evidence()?;
        Ok((gated, files))
    };
    let (gated, files) = audit().map_err(as_finding)?;
    Ok(Admitted {
        opened,
        gated,
        files,
    })
}

/// Damage is the very thing that is looked for here, so it is a failed check and not bad input.
fn as_finding(mut error: Error) -> Error {
    if matches!(error.fault, Fault::Input | Fault::Damaged) {
        error.fault = Fault::Refused;
    }
    error
}
