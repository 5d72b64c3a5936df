//! Finding the evidence about an image, and deciding which of it to believe.
//!
//! A [`dunnage_oci::Evidence`] is what anyone attached: it can be listed and copied, but not read.
//! Only [`Trust::check`] makes the [`Trusted`] that can be.

mod carry;
mod history;
mod keys;
mod sight;
mod trust;

use std::collections::BTreeSet;
use std::sync::Arc;

use dunnage_assemble::evidence::{Description, PROVENANCE_PREDICATE, Provenance};
use dunnage_inspect::Target;
use dunnage_oci::place::Local;
use dunnage_oci::{Opened, Source, media};
use dunnage_store::Result;
use serde::Deserialize;

pub use history::History;
pub(crate) use history::{GateRecord, ProofRecord};
pub use keys::Keys;
pub use trust::Trust;
pub(crate) use trust::Trusted;

/// A place, with the signatures and gates that the store has for what is in it.
pub(crate) fn with_stored(place: &Arc<dyn Source>, store: &Local) -> Arc<dyn Source> {
    Arc::new(sight::Sight::new(place, store))
}

/// What the build of an image says of it, from the trusted provenance that was attached last.
pub fn description(opened: &Opened, trust: &Trust) -> Result<Option<Description>> {
    let newest = trust.evidence_of(opened, media::PROVENANCE)?.pop();
    newest.as_ref().map(read_description).transpose()
}

/// Every target that some trusted provenance beside an image names.
pub(crate) fn built_for(opened: &Opened, trust: &Trust) -> Result<BTreeSet<Target>> {
    /// The rest lists every input, and is passed over.
    #[derive(Deserialize)]
    struct TargetsOnly {
        check: Targets,
    }
    #[derive(Deserialize)]
    struct Targets {
        targets: Vec<Target>,
    }

    let mut targets = BTreeSet::new();
    for evidence in trust.evidence_of(opened, media::PROVENANCE)? {
        let provenance: Provenance<TargetsOnly> = evidence.predicate(PROVENANCE_PREDICATE)?;
        targets.extend(provenance.into_description().check.targets);
    }
    Ok(targets)
}

pub(crate) fn read_description(provenance: &Trusted) -> Result<Description> {
    let provenance: Provenance = provenance.predicate(PROVENANCE_PREDICATE)?;
    Ok(provenance.into_description())
}
