use std::path::PathBuf;

use dunnage_assemble::{BuildRequest, Built, Update};
use dunnage_release::Keys;
use dunnage_release::verbs::build::Build;
use dunnage_steps::Builders;
use dunnage_store::{Digest, Result, text};
use serde_json::{Value, json};

use crate::context::Context;
use crate::options::{Caches, Destinations, Targets, hinted};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    build: BuildArgs,
    #[command(flatten)]
    destinations: Destinations,
    /// Sign the image and its evidence with this private key
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

/// What `image` and `payload` have in common.
#[derive(clap::Args)]
pub struct BuildArgs {
    /// The recipe images/NAME.toml [default: the only one, or the one marked default]
    name: Option<String>,
    /// cpu, sm_NN, gfxNNNN or metal; several with commas. Also such as sm_90a, compute_90 for PTX,
    /// and gfx90a:xnack-
    #[arg(long, value_name = "A[,A…]", value_parser = hinted::<Targets>)]
    arch: Targets,
    /// Refuse a dirty or untagged tree
    #[arg(long)]
    release: bool,
    /// Build again from nothing in another folder, and compare
    #[arg(long)]
    repro: bool,
    /// Compile on this builder of `docker buildx`. With several, steps run at the same time
    #[arg(long, value_name = "NAME")]
    builder: Vec<String>,
    #[command(flatten)]
    caches: Caches,
}

impl BuildArgs {
    /// Reads the recipe and the stamp, and lends `run` the build of each platform.
    pub fn with_builds(
        &self,
        context: &Context,
        run: impl FnOnce(&[Build]) -> Result<Output>,
    ) -> Result<Output> {
        let project = context.project()?;
        let Targets { targets, arches } = &self.arch;
        let recipe_for = |platform| {
            let recipe = project.recipe_to_build(self.name.as_deref(), targets, platform);
            recipe.map(|recipe| recipe.for_arches(arches))
        };
        let platforms = context.platforms();
        let mut recipes = vec![recipe_for(platforms.first())?];
        for platform in platforms.iter().skip(1) {
            recipes.push(recipe_for(Some(platform))?);
        }

        let stamp = context.stamp()?;
        let builders = Builders::named(&self.builder);
        let builds = recipes.iter().map(|recipe| Build {
            request: BuildRequest {
                project: &project,
                recipe,
                targets,
                stamp: &stamp,
            },
            release: self.release,
            reproduce: self.repro,
            caches: self.caches.shared(),
            builders: builders.as_ref(),
        });
        run(&Vec::from_iter(builds))
    }
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let keys = Keys::private(self.key.as_deref())?;
        let to = &self.destinations.to;
        self.build.with_builds(context, |builds| {
            let machine = context.machine_for_several_platforms()?;
            let made = match builds {
                [build] => build.image(machine, to, &keys)?.map(|image| {
                    let digest = image.built.opened.image.digest();
                    let (lines, json) = about_whole(build, digest, &image.names);
                    about_image(&image.built, &image.update).and(lines, json)
                }),
                _ => Build::index(builds, machine, to, &keys)?.map(|index| {
                    let (lines, json) = about_whole(&builds[0], index.digest, &index.names);
                    let images = index.images.iter().map(|(built, update)| {
                        let platform = built.opened.image.platform().to_string();
                        (platform, about_image(built, update))
                    });
                    Output::of_index(images.collect(), lines, json)
                }),
            };
            Ok(made.unwrap_or_else(|report| Output::rejected(&report, "tagged")))
        })
    }
}

/// The names and the digest of an image or an index.
fn about_whole(build: &Build, digest: Digest, names: &[String]) -> (Vec<String>, Value) {
    let json = json!({
        "digest": digest,
        "name": names[0],
        "version": build.request.stamp.version,
        "written": names,
        "reproduced": build.reproduce,
    });
    (vec![names.join("\n"), digest.to_string()], json)
}

fn about_image(built: &Built, update: &Option<Update>) -> Output {
    let image = &built.opened.image;
    let layers = image.layers();
    let size = image.size();

    let summary = format!(
        "{} layers, {}; {}",
        layers.len(),
        text::bytes(size),
        built.report.summary()
    );
    let json = json!({
        "digest": image.digest(),
        "platform": image.platform().to_string(),
        "size": size,
        "layers": layers,
        "new": update,
        "check": built.report,
        "reused": built.reused,
    });
    Output::new(summary, json)
}
