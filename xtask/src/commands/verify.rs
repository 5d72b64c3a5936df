use std::path::PathBuf;

use dunnage_oci::{Cache, Reference};
use dunnage_release::verify;
use dunnage_steps::Fetcher;
use dunnage_store::{Fault, Result};

use crate::context::{Context, reference};
use crate::output::Outcome;
use crate::publish::Keys;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "REF", value_parser = reference)]
    image: Reference,
    /// Also require that it is this image with only the front changed, whatever tool made it
    #[arg(long, value_name = "GATED", value_parser = reference)]
    against: Option<Reference>,
    /// The front, for --against [default: the entrypoint]
    #[arg(long, value_name = "PATH", requires = "against")]
    front: Option<String>,
    /// Require that this key signed the image, and its gate and proof
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let keys = Keys::either(self.key.as_deref())?;
        let opened = context.open(&self.image).map_err(|mut error| {
            // A manifest or config that is not what its digest says is a finding, as a damaged layer is.
            if error.fault == Fault::Damaged {
                error.fault = Fault::Refused;
            }
            error
        })?;
        let against = self
            .against
            .as_ref()
            .map(|gated| context.open(gated))
            .transpose()?;
        let verified = verify(
            &opened,
            against.as_ref().map(|gated| (gated, self.front.as_deref())),
            &keys.trust(),
            Cache::Distrust,
        )?;

        let mut lines = vec![format!(
            "{} layers and {} files match their digests",
            verified.layers, verified.files
        )];
        lines.push(
            if verified.payload_manifests {
                "the payload manifests match"
            } else {
                "it has no payload manifest"
            }
            .into(),
        );
        lines.push(
            verified
                .gate
                .map_or("it has no gate of its own".into(), |gate| {
                    format!("its gate {} passed, and matches it", gate.short())
                }),
        );
        lines.extend(
            verified
                .proofs
                .is_empty()
                .then(|| "it has no proof of a swap".into()),
        );
        lines.extend(
            verified
                .proofs
                .iter()
                .map(|proof| format!("the proof holds: {}", proof.sentence())),
        );
        lines.extend(verified.against.iter().map(|found| {
            format!(
                "against {}: only {} differs; all {} other files are hash-identical",
                found.gated.short(),
                found.front_after.path,
                found.identical_files
            )
        }));
        lines.push(
            if self.key.is_some() {
                "signatures: valid"
            } else {
                "signatures: not checked"
            }
            .into(),
        );
        Ok(Outcome::new(
            format!("{}\nverified {}", lines.join("\n"), verified.digest),
            verified,
        ))
    }
}
