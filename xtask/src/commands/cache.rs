use std::time::Duration;

use dunnage_oci::place::Local;
use dunnage_store::{Result, TrimPolicy, bad_input, progress, text};
use rayon::prelude::*;
use serde_json::json;

use crate::context::Context;
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// With none, show sizes and images
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Rehash every blob, and remove those that are damaged
    Verify,
    /// Drop what was used longest ago. Tagged and gated images always stay
    Trim {
        /// Drop what has not been used for this many days [default: 30, unless --max-gb is given]
        #[arg(long, value_name = "DAYS")]
        older_than: Option<u32>,
        /// Drop the oldest until this many gigabytes are left
        #[arg(long, value_name = "GB")]
        max_gb: Option<f64>,
    },
    /// Remove a tag, so that a trim may drop its image unless that is gated
    Untag {
        #[arg(value_name = "NAME:TAG")]
        name: dunnage_oci::ImageName,
    },
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let local = context.places()?.local();
        match &self.action {
            None => show(local),
            Some(Action::Verify) => verify(local),
            Some(Action::Untag { name }) => local.untag(name).map(|()| {
                Outcome::new(
                    format!("untagged {name}"),
                    json!({"untagged": name.to_string()}),
                )
            }),
            Some(Action::Trim { older_than, max_gb }) => {
                if max_gb.is_some_and(|gb| gb.is_nan() || gb < 0.0) {
                    return Err(bad_input!("--max-gb takes a number of gigabytes"));
                }
                let max_age = older_than
                    .or(max_gb.is_none().then_some(30))
                    .map(|days| Duration::from_secs(86_400) * days);
                let trimmed = local.store().trim(
                    &TrimPolicy {
                        max_age,
                        max_size: max_gb.map(|gb| (gb * 1e9) as u64),
                    },
                    || local.pinned(),
                )?;
                Ok(Outcome::new(
                    format!(
                        "freed {}; {} left",
                        text::bytes(trimmed.freed),
                        text::bytes(trimmed.left)
                    ),
                    trimmed,
                ))
            }
        }
    }
}

fn show(local: &Local) -> Result<Outcome> {
    let (usage, tags, root) = (local.store().usage()?, local.tags()?, local.store().root());
    let sizes = [
        ("images, step results and downloads", usage.blobs),
        ("toolchains and compiler caches", usage.work),
        ("records and logs", usage.other),
    ];
    let mut lines = vec![format!(
        "{} in {}",
        text::bytes(usage.total()),
        root.display()
    )];
    lines.extend(
        sizes
            .iter()
            .map(|(what, size)| format!("{:>10}  {what}", text::bytes(*size))),
    );
    lines.extend(
        tags.iter()
            .map(|(name, image)| format!("{}  {name}", image.digest.short())),
    );
    let images: serde_json::Map<_, _> = tags
        .into_iter()
        .map(|(name, image)| (name, json!(image.digest)))
        .collect();
    Ok(Outcome::new(
        lines.join("\n"),
        json!({"folder": root, "bytes": usage, "images": images}),
    ))
}

fn verify(local: &Local) -> Result<Outcome> {
    let (blobs, _spinner) = (
        local.store().blobs()?,
        progress::waiting("rehashing the store"),
    );
    let checked = blobs
        .par_iter()
        .map(|blob| Ok((!local.store().verify_blob(*blob)?).then(|| blob.to_string())));
    let damaged: Vec<_> = checked
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .flatten()
        .collect();
    let text = format!(
        "{} blobs rehashed; {} damaged and removed{}",
        blobs.len(),
        damaged.len(),
        text::listing(&damaged)
    );
    Ok(
        Outcome::new(text, json!({"blobs": blobs.len(), "damaged": damaged}))
            .passed_if(damaged.is_empty()),
    )
}
