use dunnage_assemble::{Started, init};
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
        let started = init(&context.folder()?, self.image.as_ref(), build_context)?;

        let mut lines = vec![format!("wrote {}", started.written.join(", "))];
        match &self.image {
            None => lines.push("next: dunnage image --arch cpu".into()),
            Some(image) => lines.extend(steps_to_adopt(image, &started)),
        }
        Ok(Output::lines(lines, json!({"written": started.written})))
    }
}

fn steps_to_adopt(image: &Reference, started: &Started) -> [String; 4] {
    let binary = if started.has_front {
        ""
    } else {
        " --binary FILE"
    };
    [
        format!("check the list of native files in {}", started.image_file),
        format!("next: dunnage gate {image} --commit REV --arch TARGETS --exec CMD"),
        "      (it was built from REV for TARGETS, and CMD tests it)".into(),
        format!("then: dunnage swap {image}{binary}"),
    ]
}
