use dunnage_oci::Reference;
use dunnage_oci::place::Layout;
use dunnage_steps::Fetcher;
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
        let from = match &self.from {
            Reference::Layout(folder, None) => Reference::Layout(
                folder.clone(),
                Layout::in_folder(folder)?.only_tag().map(str::to_owned),
            ),
            from => from.clone(),
        };
        let written = self.to.named_after(&from)?;
        context.places()?.send(&opened, &written)?;
        let digest = opened.image.digest();
        Ok(Outcome::new(
            format!("{written}\n{digest}"),
            json!({"digest": digest, "written": [written]}),
        ))
    }
}
