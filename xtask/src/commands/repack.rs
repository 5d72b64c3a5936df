use dunnage_assemble::{LeftOut, Repacked};
use dunnage_oci::layer::Compression;
use dunnage_oci::{Image, Reference};
use dunnage_release::verbs::repack::{Repack, Written};
use dunnage_store::{Result, text};
use serde_json::{Value, json};

use crate::context::Context;
use crate::options::{Declared, hinted};
use crate::output::Output;

#[derive(clap::Args)]
#[command(mut_arg("arch", |arch| arch.help(ARCH_HELP)))]
pub struct Args {
    /// An image from any builder
    #[arg(value_name = "REF", value_parser = hinted::<Reference>)]
    from: Reference,
    /// Where to write it. With no tag, it takes that of the image
    #[arg(long, value_name = "REF", value_parser = hinted::<Reference>)]
    to: Reference,
    /// Leave the layers of this base as they are
    #[arg(long, value_name = "REF", value_parser = hinted::<Reference>)]
    keep_base: Option<Reference>,
    /// Keep the times of the files at or in this path, such as those that a web server sends
    #[arg(long, value_name = "PATH")]
    keep_times: Vec<String>,
    /// Write zstd layers, which are quicker to pull, and need Docker 23 or later
    #[arg(long)]
    zstd: bool,
    #[command(flatten)]
    declared: Declared,
}

const ARCH_HELP: &str = "Leave out the files that serve only other GPUs, and check the rest";

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let repack = Repack {
            from: &self.from,
            to: &self.to,
            keep_base: self.keep_base.as_ref(),
            keep_times: &self.keep_times,
            declared: &self.declared.options()?,
            compression: match self.zstd {
                true => Compression::Zstd,
                false => Compression::Gzip,
            },
        };
        Ok(match repack.run(context.machine()?)? {
            Ok(written) => output(&written),
            Err(report) => Output::rejected(&report, "repacked"),
        })
    }
}

fn layers_and_size(image: &Image) -> String {
    let size = text::bytes(image.size());
    match image.layers().len() {
        1 => format!("1 layer, {size}"),
        count => format!("{count} layers, {size}"),
    }
}

fn left_out_lines(left_out: &[LeftOut]) -> String {
    let mut largest_first: Vec<_> = left_out.iter().collect();
    largest_first.sort_by_key(|item| std::cmp::Reverse(item.bytes));
    let line = |it: &&LeftOut| format!("{} ({}): {}", it.path, text::bytes(it.bytes), it.reason);
    let total = text::bytes(left_out.iter().map(|item| item.bytes).sum());
    let listed = text::listing(largest_first.iter().map(line));
    format!("left out {total} that serves only other GPUs:{listed}")
}

fn lines_about(original: &Image, repacked: &Repacked) -> Vec<String> {
    let mut lines = Vec::new();
    if !repacked.left_out.is_empty() {
        lines.push(left_out_lines(&repacked.left_out));
    }
    lines.extend(repacked.report.iter().map(|report| report.summary()));

    let now = layers_and_size(&repacked.opened.image);
    let before = layers_and_size(original);
    lines.push(format!("{}: {now} (was {before})", original.platform()));
    lines.push(format!(
        "read back and compared: the run configuration and all {} paths are the original's, apart \
         from times",
        repacked.entries
    ));
    lines
}

fn json_about(original: &Image, repacked: &Repacked) -> Value {
    let image = &repacked.opened.image;
    json!({
        "digest": image.digest(),
        "original": original.digest(),
        "platform": image.platform().to_string(),
        "size": image.size(),
        "layers": image.layers(),
        "compared": repacked.entries,
        "left_out": repacked.left_out,
        "check": repacked.report,
    })
}

fn output(written: &Written) -> Output {
    let mut lines = Vec::new();
    let mut images = Vec::new();
    for (original, repacked) in &written.images {
        lines.extend(lines_about(original, repacked));
        images.push(json_about(original, repacked));
    }
    lines.extend([written.to.to_string(), written.digest.to_string()]);

    let json = json!({"digest": written.digest, "written": [written.to], "images": images});
    Output::lines(lines, json)
}
