use dunnage_oci::Reference;
use dunnage_release::verbs::examine::diff;
use dunnage_store::Result;

use crate::context::Context;
use crate::options::hinted;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// An image, or a folder that is a root file system
    #[arg(value_name = "OLD", value_parser = hinted::<Reference>)]
    old: Reference,
    /// What to compare it with
    #[arg(value_name = "NEW", value_parser = hinted::<Reference>)]
    new: Reference,
    /// Compare only what lies at or under this path, and not the run configuration
    #[arg(long, value_name = "PATH")]
    path: Vec<String>,
    /// Print Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let diff = diff(|| context.machine(), &self.old, &self.new, &self.path)?;
        let text = match self.markdown {
            true => diff.to_markdown(),
            false => diff.to_text(),
        };
        Ok(Output::new(text, &diff).passed_if(diff.is_same()))
    }
}
