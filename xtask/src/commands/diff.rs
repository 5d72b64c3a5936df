use dunnage_inspect::Diff;
use dunnage_oci::Reference;
use dunnage_release::verbs::diff::{Compared, PlatformDiff, diff};
use dunnage_store::Result;
use serde_json::json;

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
        let platforms = match diff(|| context.machine(), &self.old, &self.new, &self.path)? {
            Compared::Images(diff) => return Ok(self.output(&diff)),
            Compared::Indexes(platforms) => platforms,
        };
        let only_in = |side: &str| {
            let text = format!("only the {side} index has this platform");
            Output::new(text, json!({"only_in": side})).passed_if(false)
        };
        let mut outputs = Vec::new();
        for (platform, difference) in platforms {
            let output = match difference {
                PlatformDiff::Added => only_in("new"),
                PlatformDiff::Removed => only_in("old"),
                PlatformDiff::InBoth(diff) => self.output(&diff),
            };
            outputs.push((platform.to_string(), output));
        }
        Ok(Output::of_index(outputs, Vec::new(), json!({})))
    }

    fn output(&self, diff: &Diff) -> Output {
        let text = match self.markdown {
            true => diff.to_markdown(),
            false => diff.to_text(),
        };
        Output::new(text, diff).passed_if(diff.is_same())
    }
}
