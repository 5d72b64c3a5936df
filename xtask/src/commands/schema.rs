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
        let [of_image, of_payload] = schemas();
        let schema = match self.kind {
            Kind::Image => of_image,
            Kind::Payload => of_payload,
        };
        Output::new(format!("{schema:#}"), &schema)
    }
}
