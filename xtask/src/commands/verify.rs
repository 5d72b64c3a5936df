use std::path::PathBuf;

use dunnage_oci::Reference;
use dunnage_release::Keys;
use dunnage_release::verbs::verify::{Verification, Verified, Verify};
use dunnage_store::{Digest, Result};
use serde_json::json;

use crate::context::Context;
use crate::options::hinted;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "REF", value_parser = hinted::<Reference>)]
    image: Reference,
    /// Also require that it is this image with only the front changed, whatever tool made it
    #[arg(long, value_name = "GATED", value_parser = hinted::<Reference>)]
    against: Option<Reference>,
    /// The front, for --against [default: the entrypoint]
    #[arg(long, value_name = "PATH", requires = "against")]
    front: Option<String>,
    /// Check the digests of an image that has no gate or proof
    #[arg(long)]
    bytes_only: bool,
    /// Require that this key signed the image, and its gate and proof
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let verify = Verify {
            image: &self.image,
            against: self.against.as_ref(),
            front: self.front.as_deref(),
            bytes_only: self.bytes_only,
            trust: &Keys::public_or_private(self.key.as_deref())?.trust,
        };
        Ok(match verify.run(context.machine()?)? {
            Verification::OfImage(image) => {
                let conclusion = self.conclusion(image.digest, is_vouched_for(&image));
                about_image(&image).and(conclusion, json!({}))
            }
            Verification::OfIndex(index) => {
                let all_are = index.images.iter().all(is_vouched_for);
                let labelled = |image: &Verified| (image.platform.clone(), about_image(image));
                Output::of_index(
                    index.images.iter().map(labelled).collect(),
                    self.conclusion(index.digest, all_are),
                    json!({"digest": index.digest}),
                )
            }
        })
    }

    fn conclusion(&self, digest: Digest, is_vouched_for: bool) -> Vec<String> {
        let signatures = match self.key {
            Some(_) => "signatures: valid",
            None => "signatures: not checked",
        };
        let verdict = match is_vouched_for {
            true => format!("verified {digest}"),
            false => format!("only the bytes were checked of {digest}"),
        };
        vec![signatures.into(), verdict]
    }
}

fn is_vouched_for(verified: &Verified) -> bool {
    verified.tested.is_some() || verified.against.is_some()
}

fn about_image(verified: &Verified) -> Output {
    let mut lines = about_bytes(verified);
    lines.extend(about_evidence(verified));
    Output::lines(lines, verified)
}

fn about_bytes(verified: &Verified) -> Vec<String> {
    let Verified { layers, files, .. } = verified;
    let manifests = match verified.payload_manifests {
        true => "the payload manifests match",
        false => "it has no payload manifest that is trusted",
    };
    vec![
        format!("{layers} layers and {files} files match their digests"),
        manifests.into(),
    ]
}

fn about_evidence(verified: &Verified) -> Vec<String> {
    let mut lines = vec![match verified.gate {
        Some(gate) => format!("its gate {} passed, and matches it", gate.short()),
        None => "it has no gate of its own".into(),
    }];
    if verified.proofs.is_empty() {
        lines.push("it has no proof of a swap".into());
    }
    for proof in &verified.proofs {
        lines.push(format!("the proof holds: {}", proof.sentence()));
    }
    if let Some(comparison) = &verified.against {
        lines.push(format!(
            "against {}: only {} differs; all {} other files are hash-identical",
            comparison.gated.short(),
            comparison.front_after.path,
            comparison.identical_files
        ));
    }

    match &verified.tested {
        Some(tested) => lines.extend(tested.lines()),
        None => lines.push("no gate says that any test was run".into()),
    }
    if verified.only_in_store {
        lines.push("that evidence is in this machine's store, and not beside the image".into());
    }
    lines
}
