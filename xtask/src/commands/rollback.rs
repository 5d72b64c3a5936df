use std::time::Duration;

use dunnage_deploy::{Folder, Slot};
use dunnage_oci::Reference;
use dunnage_release::Gated;
use dunnage_steps::Fetcher;
use dunnage_store::Result;
use serde_json::json;

use super::deploy::{Place, recipe_of};
use crate::context::Context;
use crate::output::Outcome;
use crate::probes::Prober;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: Place,
}

/// Settling a switch that was cut short may be all the going back that was wanted, so nothing more is done.
fn settled() -> Outcome {
    Outcome::new(
        "settled a switch that was cut short; run this again to go back from there",
        json!({"recovered": true}),
    )
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        if let Some(dir) = &self.place.dir {
            let folder = Folder::take(dir, self.place.restart.as_deref())?;
            if folder.recover()? {
                return Ok(settled());
            }
            let current = folder.roll_back()?;
            return Ok(Outcome::new(
                format!("current is {}", current.display()),
                json!({"current": current}),
            ));
        }
        let container = self.place.container.as_deref().unwrap_or_default();
        let slot = Slot::take(context.places()?.engine()?, context.store()?, container)?;
        if slot.recover()? {
            return Ok(settled());
        }
        // What served before is let back whether or not it was ever gated. If it was, its recipe can say that it is well.
        let image = slot.previous_image()?;
        let opened = context
            .places()?
            .known_in_docker(&image)?
            .then(|| context.open(&Reference::Daemon(image.parse()?)))
            .transpose()?;
        let gated = opened
            .as_ref()
            .and_then(|opened| Gated::behind(opened, &|_, _| Ok(())).ok());
        let recipe = gated
            .as_ref()
            .filter(|_| !self.place.no_recipe)
            .and_then(|gated| recipe_of(context, gated).ok().flatten());
        let service = recipe
            .as_ref()
            .and_then(|recipe| recipe.image.service.as_ref());
        let version = opened
            .as_ref()
            .and_then(|opened| {
                gated.as_ref().map_or(opened.image.version(), |gated| {
                    gated.version_of(&opened.image)
                })
            })
            .unwrap_or(&image);
        let start_limit = Duration::from_secs(self.place.start_limit);
        let mut prober = Prober {
            service,
            version,
            start_limit,
            idle_limit: None,
            counts_before: Default::default(),
        };
        let seconds = slot.roll_back(&mut prober)?.as_secs_f64();
        let probes = if service.is_some() {
            "probes passed"
        } else {
            "probes: not run"
        };
        let text =
            format!("{container} runs {version} again; {probes}\n{seconds:.2} s without service");
        Ok(Outcome::new(
            text,
            json!({"image": image, "version": version, "seconds_without_service": seconds}),
        ))
    }
}
