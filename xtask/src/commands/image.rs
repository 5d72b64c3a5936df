use std::path::{Path, PathBuf};

use dunnage_assemble::image::{self, BuildRequest, Built, Mode};
use dunnage_inspect::Report;
use dunnage_oci::{Reference, media};
use dunnage_recipe::Project;
use dunnage_recipe::Recipe;
use dunnage_steps::Reuse;
use dunnage_store::{Result, bad_input, progress, text};
use serde_json::json;

use crate::context::{Context, Targets};
use crate::output::Outcome;
use crate::publish::{Destinations, Keys, Naming, SharedCaches, publish};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    build: Build,
    #[command(flatten)]
    destinations: Destinations,
    /// Sign the image and its evidence with this private key
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

/// What `image` and `payload` have in common.
#[derive(clap::Args)]
pub struct Build {
    /// The recipe images/NAME.toml [default: the only one, or the one marked default]
    name: Option<String>,
    /// cpu, sm_NN, gfxNNNN or metal; several with commas
    #[arg(long, value_name = "A[,A…]")]
    arch: Targets,
    /// Refuse a dirty or untagged tree
    #[arg(long)]
    release: bool,
    /// Build again from nothing in another folder, and compare
    #[arg(long)]
    repro: bool,
    #[command(flatten)]
    caches: SharedCaches,
}

/// A recipe that has been read and stamped.
pub struct Ready<'a> {
    build: &'a Build,
    project: Project,
    recipe: Recipe,
    version: String,
    name: dunnage_oci::ImageName,
}

impl Build {
    pub fn read(&self, context: &Context) -> Result<Ready<'_>> {
        let project = context.project()?;
        if self.release {
            dunnage_assemble::stamp::require_release(project.root(), &context.version()?)?;
        }
        let recipe = project.recipe(self.name.as_deref())?;
        let mut ready = Ready {
            build: self,
            project,
            recipe,
            version: context.version()?,
            name: "unnamed".parse()?,
        };
        ready.name = ready.order().name()?;
        Ok(ready)
    }
}

impl Ready<'_> {
    fn order(&self) -> BuildRequest<'_> {
        BuildRequest {
            project: &self.project,
            recipe: &self.recipe,
            targets: &self.build.arch.0,
            version: &self.version,
        }
    }

    pub fn naming(&self) -> Naming<'_> {
        Naming {
            name: &self.name,
            version: &self.version,
            targets: &self.build.arch.0,
        }
    }

    pub fn build<'a>(
        &'a self,
        context: &Context,
        outputs: impl Iterator<Item = &'a Path>,
    ) -> Result<Built> {
        let Build {
            release,
            repro,
            caches,
            ..
        } = self.build;
        let outputs: Vec<_> = outputs.chain(caches.written_on_disk()).collect();
        caches.with_site(context, |site| {
            let built = image::build(
                site,
                self.order(),
                if *release { Mode::Release } else { Mode::Usual },
                &outputs,
            )?;
            let platform = built.opened.image.platform();
            if let Some(wanted) = context.platform().filter(|wanted| !platform.serves(wanted)) {
                return Err(
                    bad_input!("the recipe makes an image for {platform}, not {wanted}").hint(
                        "a build takes its platform from the recipe's `platform` or its base",
                    ),
                );
            }
            if *release || *repro {
                for (from, cache) in [(Reuse::LocalCache, "local"), (Reuse::SharedCache, "shared")]
                {
                    let taken: Vec<_> = built
                        .reused
                        .iter()
                        .filter(|reused| reused.from == from)
                        .map(|reused| &*reused.what)
                        .collect();
                    progress::note(format!(
                        "taken from the {cache} cache: {}",
                        if taken.is_empty() {
                            "nothing".into()
                        } else {
                            taken.join(", ")
                        }
                    ));
                }
            }
            if *repro && built.report.passed() {
                image::reproduce(site, self.order(), &built)?;
                progress::note("a second build from nothing has the same digest");
            }
            Ok(built)
        })
    }
}

/// The outcome for an image that failed its check.
pub fn rejected(report: &Report) -> Outcome {
    Outcome::new(
        format!("{}\nThe image was not tagged.", report.to_text().trim_end()),
        json!({"check": report}),
    )
    .passed_if(false)
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let (ready, keys) = (
            self.build.read(context)?,
            Keys::private(self.key.as_deref())?,
        );
        let destinations = self.destinations.resolve(context, &ready.naming())?;
        context.store()?.despite_damage(|| {
            let Built { opened, report, reused } = ready.build(context, destinations.iter().filter_map(Reference::on_disk))?;
            if !report.passed() {
                return Ok(rejected(&report));
            }
            keys.sign_with_evidence(context.places()?.local(), &opened, &media::OF_A_BUILD)?;
            let (names, digest) = (publish(context, &opened, &ready.name, &destinations)?, opened.image.digest());
            let (layers, size) = (opened.image.layers(), opened.image.layers().iter().map(|layer| layer.blob.size).sum());
            let summary = format!("{} layers, {}; {}", layers.len(), text::bytes(size), report.summary());
            let json = json!({
                "digest": digest, "name": ready.name.to_string(), "version": ready.version, "written": names, "size": size, "layers": layers,
                "check": report, "reused": reused, "reproduced": self.build.repro,
            });
            Ok(Outcome::new(format!("{summary}\n{}\n{digest}", names.join("\n")), json))
        })
    }
}
