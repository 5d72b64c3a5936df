use dunnage_recipe::schemas;

use crate::output::Outcome;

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
    pub fn run(&self) -> Outcome {
        let schema = &schemas()[self.kind as usize];
        Outcome::new(format!("{schema:#}"), schema)
    }
}
