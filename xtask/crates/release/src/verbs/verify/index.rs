//! Verifies an index: every image that it lists, each by its own evidence.

use dunnage_oci::{Named, Opened, OpenedIndex};
use dunnage_store::{Digest, Error, Fault, Result, bad_input};
use serde::Serialize;

use super::{Verified, Verify, as_finding};
use crate::Machine;
use crate::evidence::with_stored;
use crate::index_verdict::suggest_gating;

#[derive(Serialize)]
pub struct VerifiedIndex {
    pub digest: Digest,
    pub images: Vec<Verified>,
}

impl Verify<'_> {
    /// Goes on after a platform that fails, so that the error names them all.
    pub(super) fn examine_index(
        &self,
        machine: &Machine,
        index: &OpenedIndex,
    ) -> Result<VerifiedIndex> {
        index.require_sound().map_err(as_finding)?;
        let bases = self.bases_for(machine, index)?;

        let mut images = Vec::new();
        let mut failures = Vec::new();
        for (opened, base) in index.images.iter().zip(bases) {
            match self.examine(machine, opened, base.as_ref()) {
                Ok(verified) => images.push(verified),
                Err(error) => {
                    let mut error = as_finding(error).within(opened.image.platform());
                    if !self.bytes_only {
                        suggest_gating(&mut error, machine, self.image, opened, self.trust);
                    }
                    failures.push(error);
                }
            }
        }

        // The signatures of its images do not say which of them belong together.
        let in_sight = with_stored(&index.source, machine.local());
        if let Err(error) = self.trust.require_signed(&*in_sight, index.digest()) {
            failures.push(error.within("the index"));
        }

        if !failures.is_empty() {
            return Err(joined(index.digest(), failures));
        }
        Ok(VerifiedIndex {
            digest: index.digest(),
            images,
        })
    }

    /// For each image of the index, the one of `--against` that it must be a swap of.
    fn bases_for(&self, machine: &Machine, index: &OpenedIndex) -> Result<Vec<Option<Opened>>> {
        let Some(against) = self.against else {
            return Ok(vec![None; index.images.len()]);
        };
        let Named::Index(gated) = machine.places.open_all(against)? else {
            let error = bad_input!("{} is an index, and {against} is one image", self.image);
            return Err(error.hint("choose one of its images with --platform"));
        };
        let base_of = |opened: &Opened| {
            let base = gated.image_for(Some(opened.image.platform()));
            let base = base.map_err(|error| as_finding(error).within(against))?;
            Ok(Some(base.clone()))
        };
        index.images.iter().map(base_of).collect()
    }
}

/// One refusal settles it, whatever could not be reached.
fn joined(index: Digest, failures: Vec<Error>) -> Error {
    let is_refused = failures.iter().any(|error| error.fault == Fault::Refused);
    let fault = match is_refused {
        true => Fault::Refused,
        false => Fault::Environment,
    };
    let mut joined = Error::new(fault, format!("the index {index} does not verify"));
    for error in failures {
        joined.message += &format!("\n  {}", error.message);
        joined.hint = joined.hint.or(error.hint);
    }
    joined
}
