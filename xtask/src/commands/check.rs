use std::path::PathBuf;

use dunnage_inspect::{Detail, Style};
use dunnage_oci::Reference;
use dunnage_release::host;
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
    /// Will it run on the machine with this profile, which `dunnage host` prints?
    #[arg(long = "host", value_name = "FILE")]
    hosts: Vec<PathBuf>,
    /// Print Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Also list what is normal, the faults of the base image, and the tables
    #[arg(long, short)]
    verbose: bool,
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

        let style = match self.markdown {
            true => Style::Markdown,
            false => Style::Text,
        };
        let detail = match self.verbose {
            true => Detail::Verbose,
            false => Detail::Brief,
        };
        let mut parts = vec![examined.report.render(style, detail)];
        for (file, verdict) in self.hosts.iter().zip(&examined.hosts) {
            let name = file.display().to_string();
            parts.push(match self.markdown {
                true => verdict.to_markdown(&name),
                false => verdict.to_text(&name),
            });
        }
        Ok(Output::lines(parts, &examined).passed_if(examined.passed()))
    }
}
