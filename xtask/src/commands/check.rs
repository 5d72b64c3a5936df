use dunnage_assemble::evidence::Description;
use dunnage_assemble::image::options_for;
use dunnage_inspect::{CheckOptions, Scanner, check, scan_file};
use dunnage_oci::{Cache, Reference};
use dunnage_steps::Fetcher;
use dunnage_store::{Result, disk, progress};

use crate::context::{Context, Targets, reference};
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// An image, or a folder that is a root file system
    #[arg(value_name = "REF", value_parser = reference)]
    image: Reference,
    #[command(flatten)]
    declared: Declared,
    /// Print Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

/// What the files cannot say, on top of what the image's provenance does. `gate` takes these too.
#[derive(clap::Args)]
pub struct Declared {
    /// Fail unless it holds GPU code for each of these
    #[arg(long, value_name = "A[,A…]")]
    arch: Option<Targets>,
    /// A folder that a launcher puts in LD_LIBRARY_PATH
    #[arg(long, value_name = "DIR")]
    library_path: Vec<String>,
    /// A library that the host supplies, besides NVIDIA's driver
    #[arg(long, value_name = "SONAME")]
    host_library: Vec<String>,
}

impl Declared {
    pub fn targets(&self) -> Option<&[dunnage_inspect::Target]> {
        self.arch.as_ref().map(|arch| &arch.0[..])
    }

    pub fn on_top_of(&self, mut options: CheckOptions) -> CheckOptions {
        options.targets = self.targets().map_or(options.targets, Vec::from);
        options
            .library_path
            .extend(self.library_path.iter().cloned());
        options
            .host_libraries
            .extend(self.host_library.iter().cloned());
        options
    }
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let (tree, options) = match &self.image {
            Reference::Folder(root) => {
                let _spinner = progress::waiting(&format!("reading {}", root.display()));
                (
                    disk::walk(root, &|_| true)?.par_try_map(scan_file)?,
                    CheckOptions::default(),
                )
            }
            image => {
                let opened = context.open(image)?;
                let tree = opened
                    .tree::<Scanner>(Cache::Use(context.store()?))?
                    .map(|file| file.facts.clone());
                let declared = Description::of(&opened)?
                    .map(|built| built.check)
                    .unwrap_or_default();
                (
                    tree,
                    options_for(
                        &opened.image,
                        &CheckOptions {
                            targets: Vec::new(),
                            ..declared
                        },
                    ),
                )
            }
        };
        let report = check(&tree, &self.declared.on_top_of(options));
        Ok(Outcome::new(
            if self.markdown {
                report.to_markdown()
            } else {
                report.to_text()
            },
            &report,
        )
        .passed_if(report.passed()))
    }
}
