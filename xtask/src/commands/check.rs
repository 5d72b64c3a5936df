use std::path::PathBuf;

use dunnage_inspect::Style;
use dunnage_oci::Reference;
use dunnage_release::host;
use dunnage_release::verbs::examine::{check, check_folder};
use dunnage_store::Result;

use crate::context::Context;
use crate::options::{Declared, hinted};
use crate::output::{Output, Presentation};

#[derive(clap::Args)]
pub struct Args {
    /// An image, or a folder that is a root file system
    #[arg(value_name = "REF", value_parser = hinted::<Reference>)]
    image: Reference,
    #[command(flatten)]
    declared: Declared,
    /// Will it run on the machine with this profile, which `dunnage host` prints?
    #[arg(long = "host", value_name = "FILE")]
    hosts: Vec<PathBuf>,
    #[command(flatten)]
    presentation: Presentation,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let declared = self.declared.options()?;
        let hosts = self.hosts.iter().map(|file| host::read(file));
        let hosts = hosts.collect::<Result<Vec<_>>>()?;
        let examined = match &self.image {
            Reference::Folder(root) => check_folder(root, &declared, &hosts)?,
            image => check(context.machine()?, image, &declared, &hosts)?,
        };

        let style = self.presentation.style();
        let detail = self.presentation.detail();
        let mut parts = vec![examined.report.render(style, detail)];
        for (file, verdict) in self.hosts.iter().zip(&examined.hosts) {
            let name = file.display().to_string();
            parts.push(match style {
                Style::Markdown => verdict.to_markdown(&name),
                Style::Text => verdict.to_text(&name),
            });
        }
        Ok(Output::lines(parts, &examined).passed_if(examined.passed()))
    }
}
