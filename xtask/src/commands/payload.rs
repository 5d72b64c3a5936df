use std::path::Path;

use dunnage_assemble::image::{Install, archive_compression, checksum_file};
use dunnage_store::{Result, text};
use serde_json::json;

use super::image::{Build, rejected};
use crate::context::Context;
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    build: Build,
    /// A .tar.zst or .tgz, with FILE.sha256 beside it. May hold {tag}, {version} and {arch}
    #[arg(long, value_name = "FILE")]
    out: String,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let (ready, store) = (self.build.read(context)?, context.store()?);
        let file = ready.naming().expand(&self.out);
        archive_compression(Path::new(&file))?;
        let checksum = checksum_file(Path::new(&file));
        store.despite_damage(|| {
            let built = ready.build(context, [Path::new(&file), &checksum].into_iter())?;
            if !built.report.passed() {
                return Ok(rejected(&built.report));
            }
            let install = Install::of(&built.opened, None, store)?;
            let (archive, files) = (install.write_archive(Path::new(&file), store)?, install.tree.files().count());
            let json = json!({"digest": built.opened.image.digest(), "file": file, "size": archive.size, "sha256": archive.digest.hex(), "files": files});
            Ok(Outcome::new(format!("{files} files, {}\n{}  {file}", text::bytes(archive.size), archive.digest.hex()), json))
        })
    }
}
