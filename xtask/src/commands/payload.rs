use dunnage_release::verbs::build::Archived;
use dunnage_store::{Result, text};
use serde_json::json;

use super::image::BuildArgs;
use crate::context::Context;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    build: BuildArgs,
    /// A .tar.zst or .tgz, with FILE.sha256 beside it. May hold {tag}, {version} and {arch}
    #[arg(long, value_name = "FILE")]
    out: String,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        self.build.with_builds(context, |builds| {
            Ok(match builds[0].archive(context.machine()?, &self.out)? {
                Ok(archived) => output(&archived),
                Err(report) => Output::rejected(&report, "tagged"),
            })
        })
    }
}

fn output(archived: &Archived) -> Output {
    let Archived {
        image,
        file,
        archive,
        files,
    } = archived;
    let sha256 = archive.digest.hex();
    let lines = vec![
        format!("{files} files, {}", text::bytes(archive.size)),
        format!("{sha256}  {}", file.display()),
    ];
    let json = json!({
        "digest": image,
        "file": file,
        "size": archive.size,
        "sha256": sha256,
        "files": files,
    });
    Output::lines(lines, json)
}
