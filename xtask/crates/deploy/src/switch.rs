//! Hands a name from one container to another. Deploying and rolling back are the same switch.
//!
//! The journal is written before each step that it must be able to undo. Whoever finds one undoes the switch, or
//! finishes it if the checks had passed, and both can be repeated any number of times.

use std::fs::File;
use std::time::{Duration, Instant};

use bollard::models::{ContainerUpdateBody, NetworkConnectRequest, RestartPolicy};
use bollard::query_parameters::RenameContainerOptions;
use dunnage_store::{Context, Digest, Result, Store, bad_input, disk, progress, refused};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Plan, Settings};
use dunnage_remote::docker::{Container, Engine, defer_interrupts};

const JOURNALS: &str = "deploy-journal";

/// How to tell that a container works.
pub trait Health {
    /// Called last thing before the live container is stopped.
    fn before(&mut self, live: &Container) -> Result<()>;
    /// Returns as soon as the new container answers.
    fn await_service(&self, new: &Container) -> Result<()>;
    fn check(&self, new: &Container) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
struct Journal {
    outgoing: String,
    was_running: bool,
    restart: RestartPolicy,
    /// `None` until Docker has said what it created.
    incoming: Option<String>,
    is_rollback: bool,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stage {
    Prepared,
    Switching,
    Checked,
}

/// A container's name, held against other deployments for as long as this lives.
pub struct Slot<'a> {
    engine: &'a Engine,
    store: &'a Store,
    name: &'a str,
    key: String,
    _lock: File,
}

impl<'a> Slot<'a> {
    pub fn take(engine: &'a Engine, store: &'a Store, name: &'a str) -> Result<Self> {
        if name.is_empty()
            || !name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        {
            return Err(bad_input!("`{name}` is not a container's name"));
        }
        let key = format!("{} {name}", engine.id()?);
        // Not in the store, since two users have two stores. The second may only read the first's file.
        let path = format!("/tmp/dunnage-deploy-{}.lock", Digest::of(&key).short());
        let file = File::create_new(&path)
            .or_else(|_| File::open(&path))
            .or_failed(&path)?;
        Ok(Self {
            engine,
            store,
            name,
            key,
            _lock: disk::lock(file, &format!("the container {name}"))?,
        })
    }

    /// The name of a container in one of the roles `next`, `outgoing` and `previous`.
    fn role(&self, role: &str) -> String {
        format!("{}.dunnage-{role}", self.name)
    }

    pub fn previous_name(&self) -> String {
        self.role("previous")
    }

    fn by_id(&self, id: &str) -> Container<'a> {
        Container {
            engine: self.engine,
            id: id.into(),
        }
    }

    fn live(&self) -> Result<Container<'a>> {
        let hint = "there must be one to mirror: start the first with `docker run`";
        self.engine
            .container(self.name)?
            .ok_or_else(|| bad_input!("there is no container `{}`", self.name).hint(hint))
    }

    /// Finishes or undoes a switch that was cut short. Says whether there was one.
    pub fn recover(&self) -> Result<bool> {
        let Some(journal) = self.store.record::<Journal>(JOURNALS, &self.key)? else {
            let outgoing = self.role("outgoing");
            return match self.engine.container(&outgoing)? {
                None => Ok(false),
                Some(_) => {
                    Err(refused!("a switch of {} was cut short, and its journal is in another store", self.name).hint(
                        format!(
                            "run this as the same user with the same DUNNAGE_CACHE; the old container is {outgoing}"
                        ),
                    ))
                }
            };
        };
        let verb = if journal.stage == Stage::Checked {
            "finishing"
        } else {
            "undoing"
        };
        progress::note(format!(
            "{verb} a switch of {} that was cut short",
            self.name
        ));
        self.settle(&journal).map(|()| true)
    }

    pub fn plan(&self, settings: &Settings) -> Result<Plan> {
        let live = self.live()?.describe()?;
        let image = self
            .engine
            .image(live["Image"].as_str().unwrap_or_default())?;
        Plan::new(
            &live,
            &json!(image.and_then(|image| image.config)),
            settings,
        )
        .map_err(|error| error.within(self.name))
    }

    /// Replaces the live container with one of the image `id`, known as `name`, and returns the time without service.
    pub fn deploy(
        &self,
        plan: &Plan,
        (id, name): (&str, &str),
        health: &mut dyn Health,
    ) -> Result<Duration> {
        let create = || {
            self.remove_role("next")?;
            let mut body = plan.body.clone();
            body["Image"] = name.into();
            // Until it has passed, a restart of the engine must not start it.
            body["HostConfig"]["RestartPolicy"] = json!({"Name": "no"});
            let next = self.engine.create(Some(&self.role("next")), body)?;
            for (network, endpoint) in &plan.more_networks {
                let endpoint_config =
                    serde_json::from_value(endpoint.clone()).or_failed(network)?;
                let request = NetworkConnectRequest {
                    container: next.id.clone(),
                    endpoint_config,
                };
                self.engine.wait(
                    "connect a network",
                    self.engine.docker.connect_network(network, request),
                )?;
            }
            match &next.describe()?["Image"] {
                image if image == id => Ok(next),
                other => Err(refused!("the new container runs {other}, not {id}")),
            }
        };
        self.switch(false, create, health)
    }

    /// The live container, if it is running and `plan` with the image `id` would only make another like it.
    pub fn already_as(&self, plan: &Plan, id: &str) -> Result<Option<Container<'a>>> {
        let live = self.live()?;
        let described = live.describe()?;
        Ok((described["Image"] == id
            && described["State"]["Running"] == true
            && !plan.changes_a_variable)
            .then_some(live))
    }

    /// The ID of the image that a rollback would go back to.
    pub fn previous_image(&self) -> Result<String> {
        Ok(self.previous()?.describe()?["Image"]
            .as_str()
            .unwrap_or_default()
            .into())
    }

    fn previous(&self) -> Result<Container<'a>> {
        self.engine
            .container(&self.previous_name())?
            .ok_or_else(|| bad_input!("no earlier container of `{}` was kept", self.name))
    }

    /// Brings back the previous container. The live one takes its place, so a second rollback undoes the first.
    pub fn roll_back(&self, health: &mut dyn Health) -> Result<Duration> {
        let previous = self.previous()?;
        self.switch(true, || Ok(previous), health)
    }

    fn switch(
        &self,
        is_rollback: bool,
        incoming: impl FnOnce() -> Result<Container<'a>>,
        health: &mut dyn Health,
    ) -> Result<Duration> {
        let live = self.live()?;
        let described = live.inspect()?.unwrap_or_default();
        let was_running = described.state.and_then(|state| state.running) == Some(true);
        let restart = described
            .host_config
            .and_then(|host| host.restart_policy)
            .unwrap_or_default();
        let mut journal = Journal {
            outgoing: live.id.clone(),
            was_running,
            restart,
            incoming: None,
            is_rollback,
            stage: Stage::Prepared,
        };
        self.store
            .set_record_durably(JOURNALS, &self.key, &journal)?;
        let attempt = || {
            let incoming = incoming()?;
            // What is being fled from is no measure of what is gone back to.
            if was_running && !is_rollback {
                health.before(&live)?;
            }
            (journal.incoming, journal.stage) = (Some(incoming.id.clone()), Stage::Switching);
            self.store
                .set_record_durably(JOURNALS, &self.key, &journal)?;
            defer_interrupts()?;
            self.set_restart(&live, None)?;
            let stopped = Instant::now();
            live.stop()?;
            self.rename(&live, &self.role("outgoing"))?;
            self.rename(&incoming, self.name)?;
            incoming.start()?;
            health.await_service(&incoming)?;
            let without_service = stopped.elapsed();
            health.check(&incoming)?;
            incoming.require_running()?;
            journal.stage = Stage::Checked;
            self.store
                .set_record_durably(JOURNALS, &self.key, &journal)
                .map(|()| without_service)
        };
        let outcome = attempt();
        let disturbed = journal.stage == Stage::Switching;
        match (outcome, self.settle(&journal)) {
            (Ok(without_service), settled) => settled.map(|()| without_service),
            (Err(error), Ok(())) if disturbed => {
                Err(error.hint("the old container is back in service"))
            }
            (Err(error), Ok(())) => Err(error.hint("the live container was not touched")),
            (Err(error), Err(worse)) => Err(worse
                .within(format_args!(
                    "{error}\nand then, restoring the old container"
                ))
                .hint("run the command again to retry that")),
        }
    }

    fn settle(&self, journal: &Journal) -> Result<()> {
        let (outgoing, incoming) = (
            self.by_id(&journal.outgoing),
            journal.incoming.as_deref().map(|id| self.by_id(id)),
        );
        let exists = |container: &Container| container.inspect().map(|found| found.is_some());
        let is_ours = |holder: &Container| {
            holder.id == journal.outgoing || Some(&holder.id) == journal.incoming.as_ref()
        };
        match incoming {
            Some(incoming)
                if self
                    .engine
                    .container(self.name)?
                    .is_some_and(|holder| !is_ours(&holder)) =>
            {
                progress::note(format!(
                    "someone has started another {} since, which stays",
                    self.name
                ));
                incoming.stop()?;
                self.keep_as_previous(&outgoing)?;
            }
            Some(incoming)
                if exists(&incoming)?
                    && (journal.stage == Stage::Checked || !exists(&outgoing)?) =>
            {
                self.rename(&incoming, self.name)?;
                self.set_restart(&incoming, Some(&journal.restart))?;
                incoming.start()?;
                self.keep_as_previous(&outgoing)?;
            }
            Some(incoming) if exists(&outgoing)? => {
                // A stuck container can still be renamed, and must not keep the old one from being tried.
                let stopped = if journal.is_rollback {
                    incoming.stop()
                } else {
                    incoming.remove(false)
                };
                self.rename(
                    &incoming,
                    &self.role(if journal.is_rollback {
                        "previous"
                    } else {
                        "next"
                    }),
                )?;
                // A stop that is still under way would otherwise end it again after this start.
                outgoing.stop()?;
                self.rename(&outgoing, self.name)?;
                self.set_restart(&outgoing, Some(&journal.restart))?;
                journal.was_running.then(|| outgoing.start()).transpose()?;
                stopped?;
            }
            _ => self.remove_role("next")?,
        }
        self.store.remove_record(JOURNALS, &self.key)
    }

    fn keep_as_previous(&self, outgoing: &Container) -> Result<()> {
        let older = self
            .engine
            .container(&self.previous_name())?
            .filter(|previous| previous.id != outgoing.id);
        if older.is_some() && outgoing.inspect()?.is_some() {
            self.remove_role("previous")?;
        }
        self.rename(outgoing, &self.previous_name())
    }

    fn remove_role(&self, role: &str) -> Result<()> {
        self.engine
            .container(&self.role(role))?
            .map_or(Ok(()), |container| container.remove(false))
    }

    /// Does nothing if it has the name already, or is gone.
    fn rename(&self, container: &Container, name: &str) -> Result<()> {
        if container
            .inspect()?
            .is_none_or(|found| found.name == Some(format!("/{name}")))
        {
            return Ok(());
        }
        self.engine.wait(
            "rename a container",
            self.engine
                .docker
                .rename_container(&container.id, RenameContainerOptions { name: name.into() }),
        )
    }

    fn set_restart(&self, container: &Container, policy: Option<&RestartPolicy>) -> Result<()> {
        let never = RestartPolicy {
            name: Some(bollard::models::RestartPolicyNameEnum::NO),
            maximum_retry_count: None,
        };
        let update = ContainerUpdateBody {
            restart_policy: Some(policy.cloned().unwrap_or(never)),
            ..Default::default()
        };
        self.engine.wait(
            "set a restart policy",
            self.engine.docker.update_container(&container.id, update),
        )
    }
}
