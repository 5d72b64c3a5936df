use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dunnage_assemble::image::{Install, expand};
use dunnage_deploy::{Folder, Health, Plan, Settings, Slot};
use dunnage_oci::{Cache, Opened, Reference};
use dunnage_recipe::Recipe;
use dunnage_release::{Gated, verify};
use dunnage_steps::Fetcher;
use dunnage_store::{Result, bad_input, disk, progress};
use serde_json::json;

use crate::context::{Context, reference};
use crate::output::Outcome;
use crate::probes::Prober;
use crate::publish::Keys;

#[derive(clap::Args)]
pub struct Args {
    /// A gated image, or a swap of one
    #[arg(value_name = "REF", value_parser = reference)]
    image: Reference,
    #[command(flatten)]
    place: Place,
    /// Set a variable in the new container
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "dir")]
    env: Vec<String>,
    /// Drop a variable that the live container has
    #[arg(long, value_name = "KEY", conflicts_with = "dir")]
    unset: Vec<String>,
    /// Wait up to this long for the recipe's idle probe to pass
    #[arg(long, value_name = "SECONDS", conflicts_with = "dir")]
    wait_idle: Option<u64>,
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// For --dir: the folder of the image to install [default: the recipe's install_root]
    #[arg(long, value_name = "PATH", requires = "dir")]
    root: Option<String>,
    /// Require that this key signed the image, and its gate and proof
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

/// What `deploy` and `rollback` have in common.
#[derive(clap::Args)]
pub struct Place {
    /// The container to replace
    #[arg(
        long,
        value_name = "NAME",
        required_unless_present = "dir",
        conflicts_with = "dir"
    )]
    pub container: Option<String>,
    /// How long a container may take to answer
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    pub start_limit: u64,
    /// Go on without the recipe's settings and probes
    #[arg(long, conflicts_with = "dir")]
    pub no_recipe: bool,
    /// A native install, whose `current` link names the release in service
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// For --dir: a shell command that restarts the service, and fails if it is not well
    #[arg(long, value_name = "CMD", requires = "dir")]
    pub restart: Option<String>,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        match &self.place.dir {
            Some(dir) => self.in_folder(context, dir),
            None => self.in_container(context, self.place.container.as_deref().unwrap_or_default()),
        }
    }

    /// The image, once it is known to be gated or a verified swap, with the gate behind it.
    fn admit(&self, context: &Context) -> Result<(Opened, Gated)> {
        let (opened, keys) = (
            context.open(&self.image)?,
            Keys::either(self.key.as_deref())?,
        );
        let gated = Gated::behind(&opened, &keys.trust())?;
        gated.require_not_overturned(Arc::new(context.places()?.local().clone()), &keys.trust())?;
        // Layers that were read before are known by digest, and whatever installs them checks that digest again.
        verify(&opened, None, &keys.trust(), Cache::Use(context.store()?))?;
        Ok((opened, gated))
    }

    fn in_folder(&self, context: &Context, dir: &Path) -> Result<Outcome> {
        let (opened, gated) = self.admit(context)?;
        let (install, digest) = (
            Install::of(&opened, self.root.as_deref(), context.store()?)?,
            opened.image.digest(),
        );
        let name = expand(
            &format!("{{version}}-{}", digest.short()),
            stamp_of(&opened, &gated),
            &[],
        );
        if self.dry_run {
            let text = format!(
                "would unpack {} files as versions/{name}, and make that current",
                install.tree.files().count()
            );
            return Ok(Outcome::new(
                text,
                json!({"digest": digest, "release": name}),
            ));
        }
        disk::make_folder(dir)?;
        let folder = Folder::take(dir, self.place.restart.as_deref())?;
        folder.recover()?;
        let current = folder.deploy(
            &name,
            |empty| install.unpack(empty),
            |existing| install.verify(existing),
        )?;
        Ok(Outcome::new(
            format!("current is {}", current.display()),
            json!({"digest": digest, "current": current}),
        ))
    }

    fn in_container(&self, context: &Context, container: &str) -> Result<Outcome> {
        let places = context.places()?;
        let slot = Slot::take(places.engine()?, context.store()?, container)?;
        if !self.dry_run {
            slot.recover()?;
        }
        let (opened, gated) = self.admit(context)?;
        let recipe = if self.place.no_recipe {
            None
        } else {
            recipe_of(context, &gated)?
        };
        let service = recipe
            .as_ref()
            .and_then(|recipe| recipe.image.service.as_ref());
        if self.wait_idle.is_some() && service.is_none_or(|service| service.idle.is_none()) {
            return Err(bad_input!(
                "--wait-idle needs `idle` under the recipe's [service]"
            ));
        }
        let mut settings = Settings {
            declared: service
                .map(|service| service.env.clone())
                .unwrap_or_default(),
            ..Settings::default()
        };
        for pair in &self.env {
            let (key, value) = pair
                .split_once('=')
                .ok_or_else(|| bad_input!("--env takes KEY=VALUE"))?;
            settings.given.insert(key.into(), Some(value.into()));
        }
        settings
            .given
            .extend(self.unset.iter().map(|key| (key.clone(), None)));
        let (plan, digest, version) = (
            slot.plan(&settings)?,
            opened.image.digest(),
            stamp_of(&opened, &gated),
        );
        if self.dry_run {
            return Ok(Outcome::new(
                format!(
                    "would replace {container} with {digest}\n{}",
                    describe(&plan)
                ),
                json!({"digest": digest, "plan": plan}),
            ));
        }
        progress::note(describe(&plan));

        // A name of its own keeps the image through `docker image prune`, and says in `docker ps` what runs.
        let name = expand(
            &format!(
                "{}:{{version}}-{}",
                container.to_lowercase().trim_matches(['_', '.', '-']),
                digest.short()
            ),
            version,
            &[],
        );
        let id = places.load(&opened, Some(&name.parse()?))?;
        let (start_limit, idle_limit) = (
            Duration::from_secs(self.place.start_limit),
            self.wait_idle.map(Duration::from_secs),
        );
        let mut prober = Prober {
            service,
            version,
            start_limit,
            idle_limit,
            counts_before: Default::default(),
        };
        // Switching to its like would gain nothing, and would cost the container that `rollback` goes back to.
        if let Some(live) = slot.already_as(&plan, &id)? {
            prober
                .await_service(&live)
                .and_then(|()| prober.check(&live))?;
            let json = json!({"digest": digest, "version": version, "seconds_without_service": 0, "plan": plan});
            return Ok(Outcome::new(
                format!("{container} already runs {version} ({digest})"),
                json,
            ));
        }
        let seconds = slot.deploy(&plan, (&id, &name), &mut prober)?.as_secs_f64();
        let probes = service.map_or("probes: not run".into(), |service| {
            format!("{} probes passed", service.probes.len())
        });
        let text = format!(
            "{container} runs {version} ({digest}); {probes}\n{seconds:.2} s without service\nthe old container is kept as {}",
            slot.previous_name()
        );
        Ok(Outcome::new(
            text,
            json!({"digest": digest, "version": version, "seconds_without_service": seconds, "plan": plan}),
        ))
    }
}

fn stamp_of<'a>(opened: &'a Opened, gated: &'a Gated) -> &'a str {
    gated.version_of(&opened.image).unwrap_or("unknown")
}

/// The recipe that the gate names. Going on without it would leave out its settings in silence.
pub fn recipe_of(context: &Context, gated: &Gated) -> Result<Option<Recipe>> {
    let Some(name) = &gated.gate.recipe else {
        return Ok(None);
    };
    let hint = "run this in its project, name that with -C DIR, or say --no-recipe";
    let project = context
        .project_if_any()?
        .filter(|project| project.recipe_names().contains(name));
    project
        .ok_or_else(|| {
            bad_input!(
                "the image's settings and probes are in images/{name}.toml, which is not here"
            )
            .hint(hint)
        })?
        .recipe(Some(name))
        .map(Some)
}

fn describe(plan: &Plan) -> String {
    let mirrored = plan
        .mirrored
        .iter()
        .map(|(kind, items)| format!("keeps {kind}: {}", items.join(", ")));
    let drift = plan.drift.iter().map(|drift| {
        let [live, new] =
            [&drift.live, &drift.new].map(|value| value.as_deref().unwrap_or("(unset)"));
        format!("drift {}: {live} -> {new} ({})", drift.variable, drift.why)
    });
    mirrored.chain(drift).collect::<Vec<_>>().join("\n")
}
