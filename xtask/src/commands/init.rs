use dunnage_assemble::init;
use dunnage_oci::Reference;
use dunnage_recipe::pins;
use dunnage_steps::Fetcher;
use dunnage_store::Result;
use serde_json::json;

use crate::context::{Context, reference};
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// An existing image to build on, whose entrypoint the project's program replaces
    #[arg(value_name = "REF", value_parser = reference)]
    image: Option<Reference>,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let project = context.folder()?;
        let opened = self
            .image
            .as_ref()
            .map(|image| context.open(&image.relative_to(project.root())))
            .transpose()?;
        let mut written = init(
            &project,
            self.image.as_ref().zip(opened.as_ref()),
            context.store()?,
        )?;
        dunnage_steps::lock(&project, context.site()?, false)?;
        written.push(pins::LOCK_FILE.into());
        Ok(Outcome::new(
            format!(
                "wrote {}\nnext: dunnage image --arch cpu",
                written.join(", ")
            ),
            json!({"written": written}),
        ))
    }
}
