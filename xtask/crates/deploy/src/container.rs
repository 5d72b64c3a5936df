//! `deploy --container` and `rollback --container`.

use std::collections::BTreeMap;
use std::time::Duration;

use dunnage_inspect::Host;
use dunnage_oci::{Image, Opened, Reference};
use dunnage_recipe::{Project, Recipe, Service};
use dunnage_release::gate::Gate;
use dunnage_release::verbs::verify::{Admitted, admit};
use dunnage_release::{Failure, Gated, History, Machine, Trust, Verdict, verdict};
use dunnage_store::{Result, bad_input, progress, refused};
use serde_json::{Value, json};

use crate::compose::{self, ComposeService, NamedImage};
use crate::health::Health;
use crate::mirror::podman;
use crate::switch::Slot;
use crate::{Deployed, Mirror, Settings, host, release_name, version_of};

pub struct ContainerDeployment<'a> {
    pub container: &'a str,
    pub image: &'a Reference,
    pub trust: &'a Trust,
    pub project: Option<&'a Project>,
    /// Go on without the recipe's settings and probes.
    pub no_recipe: bool,
    /// Variables to set, or with `None` to drop.
    pub variables: BTreeMap<String, Option<String>>,
    /// Takes the place of the profile that would be measured.
    pub host: Option<Host>,
    pub start_limit: Duration,
    pub idle_limit: Option<Duration>,
    pub dry_run: bool,
}

pub struct ContainerChange {
    pub mirror: Mirror,
    /// `None` for a dry run, and for a container that ran this image with these variables already.
    pub downtime: Option<Duration>,
    /// How many passed, if the recipe has a service.
    pub probes: Option<usize>,
    /// The name that the old container is kept under. Compose keeps none.
    pub previous_name: Option<String>,
}

impl ContainerDeployment<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Deployed<ContainerChange>> {
        let slot = Slot::take(machine.places.engine()?, machine.store(), self.container)?;
        if !self.dry_run {
            recover(&slot)?;
        }
        let declared = self.host.as_ref().map(host::platform_of).transpose()?;
        let of_engine = machine.places.engine()?.platform()?;
        let platform = declared.flatten().unwrap_or(of_engine);
        let image = admit(machine, self.image, Some(&platform), self.trust)?;

        let recipe = match self.no_recipe {
            true => None,
            false => recipe_of(&image.gated.gate, self.project)?,
        };
        let service = service_of(recipe.as_ref());
        if self.idle_limit.is_some() && service.is_none_or(|service| service.idle.is_none()) {
            return Err(bad_input!(
                "--wait-idle needs `idle` under the recipe's [service]"
            ));
        }
        let settings = Settings {
            declared: service.map(|it| it.env.clone()).unwrap_or_default(),
            given: self.variables.clone(),
        };
        let live = slot.live()?.describe()?;
        let compose = ComposeService::of(&live);
        let mirror = mirror_of(machine, &live, &image.opened.image, &settings)
            .map_err(|error| error.within(self.container))?;
        if let Some(service) = &compose {
            service.require_replaceable(&slot, &live)?;
            mirror.require_no_new_variable()?;
        }
        self.require_suitable_host(machine, &image, &mirror.body)?;

        let mut change = ContainerChange {
            mirror,
            downtime: None,
            probes: service.map(|service| service.probes.len()),
            previous_name: compose.is_none().then(|| slot.previous_name()),
        };
        if self.dry_run {
            return Ok(Deployed::new(&image, change));
        }
        progress::note(change.mirror.to_string());

        let name = slot.image_name(&release_name(&image))?;
        let id = machine.places.load(&image.opened, Some(&name))?;
        let mut health = Health::new(service, version_of(&image), self.start_limit);
        health.idle_limit = self.idle_limit;
        match slot.already_as(&change.mirror, &id)? {
            // A switch would gain nothing, and would cost the container that `rollback` goes back to.
            Some(live) => {
                health.await_service(&live)?;
                health.check(&live)?;
            }
            None => {
                change.downtime = Some(match &compose {
                    Some(service) => {
                        service.switch(&slot, &NamedImage::new(&id, &name), &mut health)?
                    }
                    None => slot.deploy(&change.mirror, &id, &name, &mut health)?,
                });
            }
        }
        Ok(Deployed::new(&image, change))
    }

    /// `container` is the request that will create the new container.
    fn require_suitable_host(
        &self,
        machine: &Machine,
        image: &Admitted,
        container: &Value,
    ) -> Result<()> {
        let own_env = host::vendors_variables(container);
        let profile = match &self.host {
            Some(given) => given.clone(),
            None => {
                let measured = dunnage_release::host::of_engine(machine.places.engine()?)?;
                host::as_seen_by(container, &image.opened.image.strings("Env"), measured)
            }
        };
        host::require_suitable(image, &profile, &own_env)
    }
}

fn recover(slot: &Slot) -> Result<bool> {
    Ok(compose::recover(slot)? || slot.recover()?)
}

fn mirror_of(machine: &Machine, live: &Value, new: &Image, settings: &Settings) -> Result<Mirror> {
    let engine = machine.places.engine()?;
    let id = live["Image"].as_str().unwrap_or_default();

    // Without it, all that the container inherited would pass for its own, even its entrypoint.
    let Some(old) = engine.image(id)? else {
        let error = refused!(
            "the engine no longer has the image {id} that it runs, so its own settings cannot be told from that image's"
        );
        return Err(error.hint("load or pull that image again, or make the new container by hand"));
    };
    let inherited = json!(old.config);
    // Compose makes the container from its files, so it needs no account of the devices.
    let live = match engine.is_podman()? {
        true if ComposeService::of(live).is_some() => podman::with_own_variables(live, &inherited),
        true => podman::as_docker_describes(live, &inherited)?,
        false => live.clone(),
    };
    Mirror::new(&live, &inherited, new.run_config(), settings)
}

pub struct ContainerRollback<'a> {
    pub container: &'a str,
    /// Where the recipe with the probes may be.
    pub project: Option<&'a Project>,
    pub start_limit: Duration,
}

pub struct RolledBack {
    /// The ID of the image that runs again.
    pub image: String,
    pub version: String,
    pub downtime: Duration,
    pub was_probed: bool,
}

impl ContainerRollback<'_> {
    /// `None` if a switch that was cut short was settled instead. That may be all the going back
    /// that was wanted.
    pub fn run(&self, machine: &Machine) -> Result<Option<RolledBack>> {
        let slot = Slot::take(machine.places.engine()?, machine.store(), self.container)?;
        if recover(&slot)? {
            return Ok(None);
        }

        let live = slot.live()?.describe()?;
        let compose = match ComposeService::of(&live) {
            Some(service) => Some((service, compose::previous(&slot)?)),
            None => None,
        };
        let image = match &compose {
            Some((_, previous)) => previous.id.clone(),
            None => slot.previous_image()?,
        };
        let opened = match machine.places.known_in_docker(&image)? {
            true => Some(machine.places.open(&Reference::Daemon(image.parse()?))?),
            false => None,
        };
        let gated = opened
            .as_ref()
            .and_then(|opened| gate_if_any(machine, opened));
        let version = opened.as_ref().and_then(|opened| match &gated {
            Some(gated) => gated.version_of(&opened.image),
            None => opened.image.version(),
        });
        let version = version.unwrap_or(&image).to_owned();

        let recipe = gated.and_then(|it| recipe_of(&it.gate, self.project).ok().flatten());
        let service = service_of(recipe.as_ref());
        let mut health = Health::new(service, &version, self.start_limit);
        health.ignores_live = true;
        let downtime = match &compose {
            Some((service, previous)) => {
                service.require_replaceable(&slot, &live)?;
                service.switch(&slot, previous, &mut health)?
            }
            None => slot.roll_back(&mut health)?,
        };
        Ok(Some(RolledBack {
            image,
            version,
            downtime,
            was_probed: service.is_some(),
        }))
    }
}

/// What served before is let back whatever its verdict. A gate only says which recipe can probe it.
fn gate_if_any(machine: &Machine, opened: &Opened) -> Option<Gated> {
    let history = History::gather(opened, machine.local(), &Trust::Anyone).ok()?;
    match verdict(&history).ok()? {
        Verdict::Fit(gated) => Some(*gated),
        Verdict::Failed(Failure(error)) => {
            progress::note(format!(
                "warning: the image to go back to is not fit: {error}"
            ));
            None
        }
        Verdict::Ungated(_) => None,
    }
}

/// The recipe that the gate names. Going on without it would leave out its settings in silence.
fn recipe_of(gate: &Gate, project: Option<&Project>) -> Result<Option<Recipe>> {
    let Some(name) = &gate.recipe else {
        return Ok(None);
    };
    match project {
        Some(project) if project.recipe_names().contains(name) => {
            project.recipe(Some(name)).map(Some)
        }
        _ => {
            let error = bad_input!(
                "the image's settings and probes are in images/{name}.toml, which is not here"
            );
            Err(error.hint("run this in its project, name that with -C DIR, or say --no-recipe"))
        }
    }
}

fn service_of(recipe: Option<&Recipe>) -> Option<&Service> {
    recipe?.image.service.as_ref()
}
