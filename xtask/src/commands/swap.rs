use std::path::PathBuf;

use dunnage_oci::Reference;
use dunnage_release::Keys;
use dunnage_release::swap::Waiver;
use dunnage_release::verbs::swap::{Swap, Swapped};
use dunnage_store::Result;
use serde_json::json;

use crate::context::Context;
use crate::options::{Caches, Destinations, hinted};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// A gated image, or a swap of one
    #[arg(value_name = "GATED", value_parser = hinted::<Reference>)]
    gated: Reference,
    /// Take this file as the front, instead of building it
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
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
            binary: self.binary.as_deref(),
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
        proof,
        tested,
    } = swapped;
    let mut lines = vec![proof.sentence()];
    lines.extend(tested.lines());
    lines.extend(names.iter().cloned());
    lines.push(digest.to_string());

    let json = json!({
        "digest": digest,
        "name": names[0],
        "version": version,
        "written": names,
        "record": proof.sentence(),
        "proof": proof,
        "tested": tested,
    });
    Output::lines(lines, json)
}
