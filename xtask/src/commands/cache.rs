use std::time::Duration;

use dunnage_oci::ImageName;
use dunnage_oci::place::Local;
use dunnage_store::{Result, TrimPolicy, bad_input, text};
use serde_json::{Map, json};

use crate::context::Context;
use crate::options::hinted;
use crate::output::Output;

const DAY: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_DAYS: u32 = 30;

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
    /// Drop what was used longest ago. Tagged images and the records of gates always stay
    Trim {
        /// Drop what has not been used for this many days [default: 30, unless --max-gb is given]
        #[arg(long, value_name = "DAYS")]
        older_than: Option<u32>,
        /// Drop the oldest until this many gigabytes are left
        #[arg(long, value_name = "GB")]
        max_gb: Option<f64>,
    },
    /// Remove a tag, so that a trim may drop its image
    Untag {
        #[arg(value_name = "NAME:TAG", value_parser = hinted::<ImageName>)]
        name: ImageName,
    },
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let local = context.machine()?.local();
        match &self.action {
            None => show(local),
            Some(Action::Verify) => verify(local),
            Some(Action::Trim { older_than, max_gb }) => trim(local, *older_than, *max_gb),
            Some(Action::Untag { name }) => {
                local.untag(name)?;
                let json = json!({"untagged": name.to_string()});
                Ok(Output::new(format!("untagged {name}"), json))
            }
        }
    }
}

fn show(local: &Local) -> Result<Output> {
    let usage = local.store().usage()?;
    let folder = local.store().root();
    let mut lines = vec![format!(
        "{} in {}",
        text::bytes(usage.total()),
        folder.display()
    )];
    for (size, what) in [
        (usage.blobs, "images, step results and downloads"),
        (usage.work, "toolchains and compiler caches"),
        (usage.other, "records and logs"),
    ] {
        lines.push(format!("{:>10}  {what}", text::bytes(size)));
    }

    let mut images = Map::new();
    for (name, image) in local.tags()? {
        lines.push(format!("{}  {name}", image.digest.short()));
        images.insert(name, json!(image.digest));
    }
    let json = json!({"folder": folder, "bytes": usage, "images": images});
    Ok(Output::lines(lines, json))
}

fn verify(local: &Local) -> Result<Output> {
    let (count, damaged) = local.verify_blobs()?;
    let text = format!(
        "{count} blobs rehashed; {} damaged and removed{}",
        damaged.len(),
        text::listing(damaged.iter().map(ToString::to_string))
    );
    let json = json!({"blobs": count, "damaged": damaged});
    Ok(Output::new(text, json).passed_if(damaged.is_empty()))
}

fn trim(local: &Local, older_than: Option<u32>, max_gb: Option<f64>) -> Result<Output> {
    if max_gb.is_some_and(|gb| gb.is_nan() || gb < 0.0) {
        return Err(bad_input!("--max-gb takes a number of gigabytes"));
    }
    let days = match (older_than, max_gb) {
        (None, None) => Some(DEFAULT_DAYS),
        _ => older_than,
    };
    let trimmed = local.trim(&TrimPolicy {
        max_age: days.map(|days| DAY * days),
        max_size: max_gb.map(|gb| (gb * 1e9) as u64),
    })?;

    let freed = text::bytes(trimmed.freed);
    let left = text::bytes(trimmed.left);
    Ok(Output::new(format!("freed {freed}; {left} left"), trimmed))
}
