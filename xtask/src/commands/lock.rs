use dunnage_recipe::pins::LOCK_FILE;
use dunnage_steps::lock;
use dunnage_store::Result;

use crate::context::Context;
use crate::output::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// Look everything up again, instead of keeping the pins that are there
    #[arg(long)]
    update: bool,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let pins = lock(&context.project()?, context.site()?, self.update)?;
        let (packages, archives, images) =
            (pins.packages.len(), pins.archives.len(), pins.images.len());
        Ok(Outcome::new(
            format!(
                "{LOCK_FILE} pins {packages} packages, {archives} archives and {images} images"
            ),
            pins,
        ))
    }
}
