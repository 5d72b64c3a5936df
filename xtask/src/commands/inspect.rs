use std::path::{Path, PathBuf};

use dunnage_inspect::CheckOptions;
use dunnage_oci::Reference;
use dunnage_release::Keys;
use dunnage_release::verbs::inspect::Inspect;
use dunnage_store::{Result, disk};

use crate::context::Context;
use crate::options::{Targets, hinted};
use crate::output::{Output, Presentation};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "REF", value_parser = hinted::<Reference>)]
    image: Reference,
    /// Count what serves none of these GPUs as waste [default: those that it was built for]
    #[arg(long, value_name = "A[,A…]", value_parser = hinted::<Targets>)]
    arch: Option<Targets>,
    /// A folder that a launcher puts in LD_LIBRARY_PATH
    #[arg(long, value_name = "DIR")]
    library_path: Vec<String>,
    /// Also write a web page with a map of every file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Believe only the evidence that this key signed
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    #[command(flatten)]
    presentation: Presentation,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let page = self.html.as_deref().map(|file| self.page_at(file));
        let page = page.transpose()?;
        let inspect = Inspect {
            image: &self.image,
            declared: &CheckOptions {
                targets: self.arch.clone().unwrap_or_default().targets,
                library_path: self.library_path.clone(),
                ..CheckOptions::default()
            },
            trust: &Keys::public_or_private(self.key.as_deref())?.trust,
            page: page.as_ref(),
        };
        let inspection = inspect.run(context.machine()?)?;
        let text = inspection.render(self.presentation.style(), self.presentation.detail());
        Ok(Output::new(text, inspection))
    }

    /// Refuses a bad place before any layer is read.
    fn page_at(&self, file: &Path) -> Result<disk::Output> {
        let page = disk::Output::at(file)?;
        if let Reference::OciArchive(archive, _) | Reference::DockerArchive(archive, _) =
            &self.image
        {
            page.must_not_be(archive)?;
        }
        page.require_writable()?;
        Ok(page)
    }
}
