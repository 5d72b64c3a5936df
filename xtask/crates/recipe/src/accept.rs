//! `[[accept]]`, in an image's recipe or in a file of its own.

use std::path::Path;

use dunnage_inspect::{Acceptance, Target};
use dunnage_store::{Error, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Arches, read_toml};

/// A finding of `check` that is known to do no harm.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Accept {
    /// Its whole name, as `check` prints it.
    finding: String,
    /// Why it does no harm. Gates record this.
    reason: String,
    #[serde(default)]
    arch: Arches,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Accept")]
#[schemars(with = "Accept")]
pub struct AcceptRule {
    acceptance: Acceptance,
    arch: Arches,
}

impl TryFrom<Accept> for AcceptRule {
    type Error = Error;

    fn try_from(written: Accept) -> Result<Self> {
        Ok(Self {
            acceptance: Acceptance::new(&written.finding, &written.reason)?,
            arch: written.arch,
        })
    }
}

/// Other keys are passed over, so that an image's recipe will do as such a file.
#[derive(Deserialize)]
struct AcceptFile {
    accept: Vec<AcceptRule>,
}

/// What the `[[accept]]` tables of a file say for `targets`.
pub fn read_acceptances(file: &str, targets: &[Target]) -> Result<Vec<Acceptance>> {
    let parsed = read_toml::<AcceptFile>(Path::new(""), file)?;
    Ok(for_targets(&parsed.accept, targets))
}

pub(crate) fn for_targets(rules: &[AcceptRule], targets: &[Target]) -> Vec<Acceptance> {
    let applying = rules.iter().filter(|rule| rule.arch.any_of(targets));
    applying.map(|rule| rule.acceptance.clone()).collect()
}
