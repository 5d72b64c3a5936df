use dunnage_recipe::schemas;

use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    kind: Kind,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Image,
    Payload,
}

impl Args {
    pub fn run(&self) -> Output {
        let schema = &schemas()[self.kind as usize];
        Output::new(format!("{schema:#}"), schema)
    }
}
