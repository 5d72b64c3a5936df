use dunnage_recipe::pins::LOCK_FILE;
use dunnage_steps::lock;
use dunnage_store::Result;

use crate::context::Context;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// Look everything up again, instead of keeping the pins that are there
    #[arg(long)]
    update: bool,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let project = context.project()?;
        let build = context.machine_for_several_platforms()?.build_context();
        let pins = lock(&project, build, &context.platforms(), self.update)?;
        let debs: usize = pins.debian.values().map(|it| it.packages.len()).sum();
        let text = format!(
            "{LOCK_FILE} pins {} packages, {} archives and {} images",
            pins.packages.len() + debs,
            pins.archives.len(),
            pins.images.len()
        );
        Ok(Output::new(text, pins))
    }
}
