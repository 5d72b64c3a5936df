//! Hands a name from one container to another. Deploying and rolling back are the same switch.
//!
//! The journal is written before each step that it must be able to undo. Whoever finds one undoes
//! the switch, or finishes it if the checks had passed, and both can be repeated any number of
//! times.

use std::fs::File;
use std::time::{Duration, Instant};

use bollard::models::{
    ContainerUpdateBody, NetworkConnectRequest, RestartPolicy, RestartPolicyNameEnum,
};
use bollard::query_parameters::RenameContainerOptions;
use dunnage_oci::ImageName;
use dunnage_remote::docker::{Container, Engine, defer_interrupts};
use dunnage_store::{Context, Digest, Result, Store, bad_input, disk, failed, progress, refused};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Mirror;
use crate::health::Health;

const JOURNALS: &str = "deploy-journal";

const OLDEST_PODMAN: [u32; 2] = [5, 1];

#[derive(Serialize, Deserialize)]
struct Journal {
    outgoing: String,
    was_running: bool,
    /// The outgoing container's policy, which goes to whichever stays in service.
    restart: RestartPolicy,
    /// `None` until Docker has said what it created.
    incoming: Option<String>,
    is_rollback: bool,
    #[serde(rename = "stage")]
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Phase {
    /// The live container has not been touched.
    Prepared,
    Switching,
    /// The incoming container has passed its checks.
    Checked,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Back,
}

/// What a container is while it does not have the slot's own name.
#[derive(Clone, Copy)]
enum Role {
    /// Created, and not yet in service.
    Next,
    /// Stopped for a switch that is under way.
    Outgoing,
    /// Kept for a rollback.
    Previous,
}

/// A container's name, held against other deployments for as long as this lives.
pub struct Slot<'a> {
    engine: &'a Engine,
    store: &'a Store,
    name: &'a str,
    key: String,
    lock: File,
}

impl<'a> Slot<'a> {
    pub fn take(engine: &'a Engine, store: &'a Store, name: &'a str) -> Result<Self> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if name.is_empty() || !name.chars().all(is_allowed) {
            return Err(bad_input!("`{name}` is not a container's name"));
        }
        let key = format!("{} {name}", engine.id()?);
        // The lock is not in the store, since each user has their own. Another user's lock file can
        // only be opened to read, which is enough to lock it.
        let path = format!("/tmp/dunnage-deploy-{}.lock", Digest::of(&key).short());
        let file = File::create_new(&path)
            .or_else(|_| File::open(&path))
            .or_failed(&path)?;
        Ok(Self {
            engine,
            store,
            name,
            key,
            lock: disk::lock(file, &format!("the container {name}"))?,
        })
    }

    pub fn engine(&self) -> &'a Engine {
        self.engine
    }

    pub fn store(&self) -> &'a Store {
        self.store
    }

    pub fn name(&self) -> &str {
        self.name
    }

    /// Names the slot among those of all engines.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The slot stays held for as long as this file is open, in any process.
    pub fn share_lock(&self) -> Result<File> {
        self.lock.try_clone().or_failed("cannot share a lock")
    }

    /// A name keeps an image through `docker image prune`, and says in `docker ps` what runs.
    pub fn image_name(&self, tag: &str) -> Result<ImageName> {
        let repository = self.name.to_lowercase();
        format!("{}:{tag}", repository.trim_matches(['_', '.', '-'])).parse()
    }

    /// The name of the container in a role.
    fn name_of(&self, role: Role) -> String {
        let role = match role {
            Role::Next => "next",
            Role::Outgoing => "outgoing",
            Role::Previous => "previous",
        };
        format!("{}.dunnage-{role}", self.name)
    }

    pub fn previous_name(&self) -> String {
        self.name_of(Role::Previous)
    }

    pub fn by_id(&self, id: &str) -> Container<'a> {
        Container {
            engine: self.engine,
            id: id.into(),
        }
    }

    pub fn live(&self) -> Result<Container<'a>> {
        let hint = "there must be one to mirror: start the first with `docker run`";
        self.engine
            .container(self.name)?
            .ok_or_else(|| bad_input!("there is no container `{}`", self.name).hint(hint))
    }

    /// Finishes or undoes a switch that was cut short. Says whether there was one.
    pub fn recover(&self) -> Result<bool> {
        let Some(journal) = self.store.record::<Journal>(JOURNALS, &self.key)? else {
            self.require_no_switch_from_another_store()?;
            return Ok(false);
        };
        let verb = match journal.phase {
            Phase::Checked => "finishing",
            Phase::Prepared | Phase::Switching => "undoing",
        };
        let name = self.name;
        progress::note(format!("{verb} a switch of {name} that was cut short"));
        self.settle(&journal)?;
        Ok(true)
    }

    fn require_no_switch_from_another_store(&self) -> Result<()> {
        let outgoing = self.name_of(Role::Outgoing);
        if self.engine.container(&outgoing)?.is_none() {
            return Ok(());
        }
        let error = refused!(
            "a switch of {} was cut short, and its journal is in another store",
            self.name
        );
        Err(error.hint(format!(
            "run this as the same user with the same DUNNAGE_CACHE; the old container is {outgoing}"
        )))
    }

    /// Replaces the live container with one of the image `id`, known as `name`, and returns the
    /// time without service.
    pub fn deploy(
        &self,
        plan: &Mirror,
        id: &str,
        name: &ImageName,
        health: &mut Health,
    ) -> Result<Duration> {
        self.switch(
            Direction::Forward,
            || self.create_next(plan, id, name),
            health,
        )
    }

    fn create_next(
        &self,
        plan: &Mirror,
        image_id: &str,
        image_name: &ImageName,
    ) -> Result<Container<'a>> {
        self.remove(Role::Next)?;
        let mut body = plan.body.clone();
        body["Image"] = image_name.to_string().into();
        // Until it has passed, a restart of the engine must not start it.
        body["HostConfig"]["RestartPolicy"] = json!({"Name": "no"});
        let next = self.engine.create(Some(&self.name_of(Role::Next)), body)?;

        for (network, endpoint) in &plan.more_networks {
            let request = NetworkConnectRequest {
                container: next.id.clone(),
                endpoint_config: serde_json::from_value(endpoint.clone()).or_failed(network)?,
            };
            let call = self.engine.docker.connect_network(network, request);
            self.engine.wait("connect a network", call)?;
        }

        let described = next.describe()?;
        plan.require_same_gpus(&described)?;
        let runs = &described["Image"];
        if runs != image_id {
            return Err(refused!("the new container runs {runs}, not {image_id}"));
        }
        Ok(next)
    }

    /// The live container, if it is running and `plan` with the image `id` would only make another
    /// like it.
    pub fn already_as(&self, plan: &Mirror, id: &str) -> Result<Option<Container<'a>>> {
        let live = self.live()?;
        let described = live.describe()?;
        let runs_the_image = described["Image"] == id && described["State"]["Running"] == true;
        Ok((runs_the_image && plan.changed_variables.is_empty()).then_some(live))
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

    /// Brings back the previous container. The live one takes its place, so a second rollback
    /// undoes the first.
    pub fn roll_back(&self, health: &mut Health) -> Result<Duration> {
        let previous = self.previous()?;
        self.switch(Direction::Back, || Ok(previous), health)
    }

    fn switch(
        &self,
        direction: Direction,
        incoming: impl FnOnce() -> Result<Container<'a>>,
        health: &mut Health,
    ) -> Result<Duration> {
        self.require_changeable_restart_policy()?;
        let live = self.live()?;
        let described = live.inspect()?.unwrap_or_default();
        let mut journal = Journal {
            outgoing: live.id.clone(),
            was_running: described.state.and_then(|state| state.running) == Some(true),
            restart: described
                .host_config
                .and_then(|host| host.restart_policy)
                .unwrap_or_default(),
            incoming: None,
            is_rollback: direction == Direction::Back,
            phase: Phase::Prepared,
        };
        self.write(&journal)?;

        let outcome =
            incoming().and_then(|incoming| self.hand_over(&live, &incoming, &mut journal, health));
        let settled = self.settle(&journal);
        let error = match outcome {
            Ok(without_service) => return settled.map(|()| without_service),
            Err(error) => error,
        };

        Err(match settled {
            Ok(()) if journal.phase == Phase::Switching => {
                error.hint("the old container is back in service")
            }
            Ok(()) => error.hint("the live container was not touched"),
            Err(worse) => worse
                .within(format_args!(
                    "{error}\nand then, restoring the old container"
                ))
                .hint("run the command again to retry that"),
        })
    }

    fn require_changeable_restart_policy(&self) -> Result<()> {
        let release = self.engine.release()?;
        let numbers: Vec<u32> = release.split('.').map_while(|it| it.parse().ok()).collect();
        if self.engine.is_podman()? && numbers[..] < OLDEST_PODMAN[..] {
            return Err(failed!(
                "Podman {release} cannot change a restart policy, so it cannot switch safely"
            )
            .hint("use Podman 5.1 or later"));
        }
        Ok(())
    }

    /// Puts `incoming` in service and checks it. Returns the time without service.
    fn hand_over(
        &self,
        live: &Container,
        incoming: &Container,
        journal: &mut Journal,
        health: &mut Health,
    ) -> Result<Duration> {
        if journal.was_running {
            health.before(live)?;
        }

        journal.incoming = Some(incoming.id.clone());
        journal.phase = Phase::Switching;
        self.write(journal)?;
        defer_interrupts()?;
        self.set_restart(live, None)?;

        let stopped = Instant::now();
        live.stop()?;
        self.rename(live, &self.name_of(Role::Outgoing))?;
        self.rename(incoming, self.name)?;
        incoming.start()?;
        health.await_service(incoming)?;
        let without_service = stopped.elapsed();

        health.check(incoming)?;
        incoming.require_running()?;
        journal.phase = Phase::Checked;
        self.write(journal)?;
        Ok(without_service)
    }

    fn write(&self, journal: &Journal) -> Result<()> {
        self.store.set_record_durably(JOURNALS, &self.key, journal)
    }

    /// Finishes or undoes a switch, and removes its journal.
    fn settle(&self, journal: &Journal) -> Result<()> {
        match &journal.incoming {
            Some(incoming) => self.settle_containers(journal, &self.by_id(incoming))?,
            None => self.remove(Role::Next)?,
        }
        self.store.remove_record(JOURNALS, &self.key)
    }

    fn settle_containers(&self, journal: &Journal, incoming: &Container) -> Result<()> {
        let outgoing = self.by_id(&journal.outgoing);
        if let Some(holder) = self.engine.container(self.name)?
            && holder.id != outgoing.id
            && holder.id != incoming.id
        {
            let name = self.name;
            progress::note(format!(
                "someone has started another {name} since, which stays"
            ));
            incoming.stop()?;
            return self.keep_as_previous(&outgoing);
        }

        let has_incoming = incoming.inspect()?.is_some();
        let has_outgoing = outgoing.inspect()?.is_some();
        if has_incoming && (journal.phase == Phase::Checked || !has_outgoing) {
            self.finish(journal, incoming, &outgoing)
        } else if has_outgoing {
            self.undo(journal, incoming, &outgoing)
        } else {
            self.remove(Role::Next)
        }
    }

    fn finish(&self, journal: &Journal, incoming: &Container, outgoing: &Container) -> Result<()> {
        self.rename(incoming, self.name)?;
        self.set_restart(incoming, Some(&journal.restart))?;
        incoming.start()?;
        self.keep_as_previous(outgoing)
    }

    fn undo(&self, journal: &Journal, incoming: &Container, outgoing: &Container) -> Result<()> {
        // A stuck container can still be renamed. Its error waits until the old one has been tried.
        let (stopped, role) = if journal.is_rollback {
            (incoming.stop(), Role::Previous)
        } else {
            (incoming.remove(false), Role::Next)
        };
        self.rename(incoming, &self.name_of(role))?;

        // A stop that is still under way would otherwise end it again after the start below.
        outgoing.stop()?;
        self.rename(outgoing, self.name)?;
        self.set_restart(outgoing, Some(&journal.restart))?;
        if journal.was_running {
            outgoing.start()?;
        }
        stopped
    }

    fn keep_as_previous(&self, outgoing: &Container) -> Result<()> {
        let older = self
            .engine
            .container(&self.previous_name())?
            .filter(|previous| previous.id != outgoing.id);
        if older.is_some() && outgoing.inspect()?.is_some() {
            self.remove(Role::Previous)?;
        }
        self.rename(outgoing, &self.previous_name())
    }

    fn remove(&self, role: Role) -> Result<()> {
        match self.engine.container(&self.name_of(role))? {
            Some(container) => container.remove(false),
            None => Ok(()),
        }
    }

    /// Does nothing if it has the name already, or is gone.
    fn rename(&self, container: &Container, name: &str) -> Result<()> {
        let found = container.inspect()?;
        if found.is_none_or(|found| found.name == Some(format!("/{name}"))) {
            return Ok(());
        }
        let options = RenameContainerOptions { name: name.into() };
        let call = self.engine.docker.rename_container(&container.id, options);
        self.engine.wait("rename a container", call)
    }

    /// With no policy, it never restarts.
    fn set_restart(&self, container: &Container, policy: Option<&RestartPolicy>) -> Result<()> {
        let never = RestartPolicy {
            name: Some(RestartPolicyNameEnum::NO),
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
