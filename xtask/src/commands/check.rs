use dunnage_oci::Reference;
use dunnage_release::verbs::examine::{check, check_folder};
use dunnage_store::Result;

use crate::context::Context;
use crate::options::{Declared, hinted};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// An image, or a folder that is a root file system
    #[arg(value_name = "REF", value_parser = hinted::<Reference>)]
    image: Reference,
    #[command(flatten)]
    declared: Declared,
    /// Print Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let declared = self.declared.options();
        let report = match &self.image {
            Reference::Folder(root) => check_folder(root, &declared)?,
            image => check(context.machine()?, image, &declared)?,
        };
        let text = match self.markdown {
            true => report.to_markdown(),
            false => report.to_text(),
        };
        Ok(Output::new(text, &report).passed_if(report.passed()))
    }
}
