use std::path::PathBuf;
use std::sync::Arc;

use dunnage_assemble::stamp;
use dunnage_oci::{Reference, media};
use dunnage_recipe::Project;
use dunnage_recipe::Recipe;
use dunnage_release::{Gate, Gated, Native, Swap, Swapped, Waiver};
use dunnage_steps::Fetcher;
use dunnage_store::{Result, bad_input, progress};
use serde_json::json;

use super::image::rejected;
use crate::context::{Context, reference};
use crate::output::Outcome;
use crate::publish::{Destinations, Keys, Naming, SharedCaches, publish};

#[derive(clap::Args)]
pub struct Args {
    /// A gated image, or a swap of one
    #[arg(value_name = "GATED", value_parser = reference)]
    gated: Reference,
    /// Take this file as the front, instead of building it
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Where the front is in the image [default: what the gate says]
    #[arg(long, value_name = "PATH")]
    front: Option<String>,
    /// Let a changed native input through, and record that in the proof
    #[arg(long, value_name = "PATH", requires = "reason")]
    waive: Vec<String>,
    /// Why: one for all waivers, or one for each
    #[arg(long, value_name = "TEXT", requires = "waive")]
    reason: Vec<String>,
    /// Refuse a dirty or untagged tree
    #[arg(long)]
    release: bool,
    /// Refuse a gate that this key did not sign. A private key also signs the new image and its proof
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    #[command(flatten)]
    destinations: Destinations,
    #[command(flatten)]
    caches: SharedCaches,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let (keys, waivers, version) = (
            Keys::either(self.key.as_deref())?,
            self.waivers()?,
            context.version()?,
        );
        let project = context.project_if_any()?;
        if version == stamp::UNKNOWN {
            progress::note(format!(
                "note: this is no git checkout and VERSION is not set, so the stamp is {version}"
            ));
        }
        if self.release {
            stamp::require_release(context.project()?.root(), &version)?;
        }
        let gated = Gated::behind(&context.open(&self.gated)?, &keys.trust())?;
        gated.require_not_overturned(Arc::new(context.places()?.local().clone()), &keys.trust())?;
        let recipe = self.recipe(project.as_ref(), &gated.gate)?;
        let project = project.as_ref().zip(recipe.as_ref());
        let swap = Swap {
            gated: &gated,
            version: &version,
            project,
            binary: self.binary.as_deref(),
            front: self.front.as_deref(),
            waivers: &waivers,
        };
        let name = match project {
            Some((project, recipe)) => swap.order(project, recipe).name()?,
            None => dunnage_assemble::image::expand(
                &format!("{}:{{version}}", self.repository(&gated.gate)),
                &version,
                &[],
            )
            .parse()?,
        };
        let destinations = self.destinations.resolve(
            context,
            &Naming {
                name: &name,
                version: &version,
                targets: &gated.gate.targets,
            },
        )?;

        context.store()?.despite_damage(|| {
            let Swapped { opened, report, proof } = self.caches.with_site(context, |site| swap.run(site))?;
            if !report.passed() {
                return Ok(rejected(&report));
            }
            keys.sign_with_evidence(context.places()?.local(), &opened, &[&media::OF_A_BUILD[..], &[media::PROOF]].concat())?;
            let (names, digest) = (publish(context, &opened, &name, &destinations)?, opened.image.digest());
            let json = json!({"digest": digest, "name": name.to_string(), "version": version, "written": names, "record": proof.sentence(), "proof": proof});
            Ok(Outcome::new(format!("{}\n{}\n{digest}", proof.sentence(), names.join("\n")), json))
        })
    }

    fn waivers(&self) -> Result<Vec<Waiver>> {
        if self.reason.len() > 1 && self.reason.len() != self.waive.len()
            || self.reason.iter().any(|reason| reason.trim().is_empty())
        {
            return Err(bad_input!(
                "give one --reason for all waivers or one for each, and none empty"
            ));
        }
        let waiver = |(path, reason): (&String, &String)| Waiver {
            path: path.trim_start_matches("./").into(),
            reason: reason.clone(),
        };
        Ok(self
            .waive
            .iter()
            .zip(self.reason.iter().cycle())
            .map(waiver)
            .collect())
    }

    /// With a given binary, a project that lacks the gate's recipe is some other project.
    fn recipe(&self, project: Option<&Project>, gate: &Gate) -> Result<Option<Recipe>> {
        let has_it = |project: &&Project| {
            gate.recipe
                .as_ref()
                .is_some_and(|name| project.recipe_names().contains(name))
        };
        project
            .filter(|project| self.binary.is_none() || has_it(project))
            .map(|project| project.recipe(gate.recipe.as_deref()))
            .transpose()
    }

    /// A name for the new image where no recipe gives one.
    fn repository<'a>(&'a self, gate: &'a Gate) -> &'a str {
        match (&gate.native, &self.gated) {
            (Native::Derived(built), _) => &built.name,
            (_, Reference::Local(name) | Reference::Daemon(name) | Reference::Registry(name)) => {
                name.repository().unwrap_or("swapped")
            }
            _ => "swapped",
        }
    }
}
