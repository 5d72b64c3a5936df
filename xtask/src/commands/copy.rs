use dunnage_build::Outside;
use dunnage_oci::place::Layout;
use dunnage_oci::{Reference, split_tag};
use dunnage_store::Result;
use serde_json::json;

use crate::context::{Context, reference};
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "FROM", value_parser = reference)]
    from: Reference,
    /// With no tag, it takes that of FROM
    #[arg(value_name = "TO", value_parser = reference)]
    to: Reference,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let opened = context.open(&self.from)?;
        let name = match &self.from {
            Reference::Local(name) | Reference::Daemon(name) | Reference::Registry(name) => {
                name.split('@').next().map(str::to_owned)
            }
            Reference::DockerArchive(_, name) => name.clone(),
            Reference::Layout(folder, None) => {
                Layout::in_folder(folder)?.only_tag().map(str::to_owned)
            }
            Reference::Layout(_, tag) | Reference::OciArchive(_, tag) => tag.clone(),
            Reference::Folder(_) => None,
        };
        let is_tag = |name: &String| {
            matches!(self.from, Reference::Layout(..) | Reference::OciArchive(..))
                || split_tag(name).1.is_some()
        };
        let name = name.filter(|name| is_tag(name) && !name.starts_with("sha256:"));
        let (written, digest) = (
            context.places()?.send(&opened, &self.to, name.as_deref())?,
            opened.image.digest(),
        );
        Ok(Outcome::new(
            format!("{written}\n{digest}"),
            json!({"digest": digest, "written": [written]}),
        ))
    }
}
