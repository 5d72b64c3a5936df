use std::path::PathBuf;

use dunnage_oci::Reference;
use dunnage_release::Keys;
use dunnage_release::swap::Waiver;
use dunnage_release::verbs::swap::{Binary, Swap, Swapped, SwappedImage};
use dunnage_store::Result;
use serde_json::json;

use crate::context::Context;
use crate::options::{Caches, Destinations, hinted};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// A gated image, a swap of one, or an index of such images
    #[arg(value_name = "GATED", value_parser = hinted::<Reference>)]
    gated: Reference,
    /// Take this file as the front, instead of building it. An index needs one for each platform
    #[arg(long, value_name = "[PLATFORM=]FILE", value_parser = hinted::<Binary>)]
    binary: Vec<Binary>,
    /// Where the front is in the image [default: what the gate says]
    #[arg(long, value_name = "PATH")]
    front: Option<String>,
    /// Let a changed native input through, and record that in the proof
    #[arg(long, value_name = "PATH", requires = "reason")]
    waive: Vec<String>,
    /// Why: one for all waivers, or one for each
    #[arg(long, value_name = "TEXT", requires = "waive")]
    reason: Vec<String>,
    /// Refuse a dirty or untagged tree
    #[arg(long)]
    release: bool,
    /// Refuse a gate that this key did not sign. A private key also signs the new image and its proof
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    #[command(flatten)]
    destinations: Destinations,
    #[command(flatten)]
    caches: Caches,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let project = context.project_if_any()?;
        let swap = Swap {
            gated: &self.gated,
            project: project.as_ref(),
            stamp: &context.stamp()?,
            binaries: &self.binary,
            front: self.front.as_deref(),
            waivers: &Waiver::all(&self.waive, &self.reason)?,
            release: self.release,
            keys: &Keys::public_or_private(self.key.as_deref())?,
            to: &self.destinations.to,
            caches: self.caches.shared(),
        };
        Ok(match swap.run(context.machine()?)? {
            Ok(swapped) => output(&swapped, &swap.stamp.version),
            Err(report) => Output::rejected(&report, "tagged"),
        })
    }
}

fn output(swapped: &Swapped, version: &str) -> Output {
    let Swapped {
        digest,
        names,
        images,
    } = swapped;
    let mut lines = names.clone();
    lines.push(digest.to_string());
    let json = json!({"digest": digest, "name": names[0], "version": version, "written": names});

    if let [only] = &images[..] {
        return about_image(only).and(lines, json);
    }
    let labelled = |image: &SwappedImage| (image.platform.to_string(), about_image(image));
    Output::of_index(images.iter().map(labelled).collect(), lines, json)
}

fn about_image(image: &SwappedImage) -> Output {
    let mut lines = vec![image.proof.sentence()];
    lines.extend(image.tested.lines());
    let json = json!({
        "digest": image.digest,
        "record": image.proof.sentence(),
        "proof": image.proof,
        "tested": image.tested,
    });
    Output::lines(lines, json)
}
