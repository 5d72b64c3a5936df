use dunnage_assemble::init;
use dunnage_oci::Reference;
use dunnage_store::Result;
use serde_json::json;

use crate::context::Context;
use crate::options::hinted;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// An existing image to build on, whose entrypoint the project's program replaces
    #[arg(value_name = "REF", value_parser = hinted::<Reference>)]
    image: Option<Reference>,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let build_context = context.machine()?.build_context();
        let written = init(&context.folder()?, self.image.as_ref(), build_context)?;
        let lines = vec![
            format!("wrote {}", written.join(", ")),
            "next: dunnage image --arch cpu".into(),
        ];
        Ok(Output::lines(lines, json!({"written": written})))
    }
}
