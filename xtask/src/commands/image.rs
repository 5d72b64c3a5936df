use std::path::PathBuf;

use dunnage_assemble::{BuildRequest, Built};
use dunnage_release::Keys;
use dunnage_release::verbs::build::{Build, Published};
use dunnage_store::{Result, text};
use serde_json::json;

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
    /// cpu, sm_NN, gfxNNNN or metal; several with commas
    #[arg(long, value_name = "A[,A…]", value_parser = hinted::<Targets>)]
    arch: Targets,
    /// Refuse a dirty or untagged tree
    #[arg(long)]
    release: bool,
    /// Build again from nothing in another folder, and compare
    #[arg(long)]
    repro: bool,
    #[command(flatten)]
    caches: Caches,
}

impl BuildArgs {
    /// Reads the recipe and the stamp, and lends the build that they describe to `run`.
    pub fn with_build(
        &self,
        context: &Context,
        run: impl FnOnce(Build) -> Result<Output>,
    ) -> Result<Output> {
        let project = context.project()?;
        let platform = context.platforms().pop();
        let request = BuildRequest {
            project: &project,
            recipe: &project.recipe_to_build(
                self.name.as_deref(),
                &self.arch.0,
                platform.as_ref(),
            )?,
            targets: &self.arch.0,
            stamp: &context.stamp()?,
        };
        run(Build {
            request,
            release: self.release,
            reproduce: self.repro,
            caches: self.caches.shared(),
        })
    }
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let keys = Keys::private(self.key.as_deref())?;
        self.build.with_build(context, |build| {
            Ok(
                match build.image(context.machine()?, &self.destinations.to, &keys)? {
                    Ok(published) => output(&build, &published),
                    Err(report) => Output::rejected(&report, "tagged"),
                },
            )
        })
    }
}

fn output(build: &Build, published: &Published) -> Output {
    let Built {
        opened,
        report,
        reused,
    } = &published.built;
    let digest = opened.image.digest();
    let layers = opened.image.layers();
    let size = layers.iter().map(|layer| layer.blob.size).sum();

    let summary = format!(
        "{} layers, {}; {}",
        layers.len(),
        text::bytes(size),
        report.summary()
    );
    let json = json!({
        "digest": digest,
        "name": published.names[0],
        "version": build.request.stamp.version,
        "written": published.names,
        "size": size,
        "layers": layers,
        "new": published.update,
        "check": report,
        "reused": reused,
        "reproduced": build.reproduce,
    });
    Output::lines(
        vec![summary, published.names.join("\n"), digest.to_string()],
        json,
    )
}
