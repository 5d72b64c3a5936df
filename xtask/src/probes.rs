//! Puts a recipe's probes to a container.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dunnage_deploy::Health;
use dunnage_recipe::{Probe, Service};
use dunnage_remote::docker::Container;
use dunnage_store::{Result, progress, refused};
use serde_json::Value;

/// Long enough to load a model from a slow disk.
const ANSWER_LIMIT: Duration = Duration::from_secs(600);
/// With no service to ask, a container must stay up for this long.
const SETTLING: Duration = Duration::from_secs(1);

pub struct Prober<'a> {
    pub service: Option<&'a Service>,
    /// The stamp that the container must report.
    pub version: &'a str,
    pub start_limit: Duration,
    pub idle_limit: Option<Duration>,
    /// Lengths of lists in the container that is being replaced, by probe.
    pub counts_before: BTreeMap<usize, usize>,
}

/// The start of a text that may be long.
pub fn excerpt(text: &str) -> String {
    text.trim().chars().take(300).collect()
}

impl Prober<'_> {
    fn probes(&self) -> impl Iterator<Item = (usize, &Probe)> {
        self.service
            .into_iter()
            .flat_map(|service| &service.probes)
            .enumerate()
    }

    fn answer(&self, container: &Container, probe: &Probe, limit: Duration) -> Result<Value> {
        let port = self
            .service
            .map(|service| service.port)
            .ok_or_else(|| refused!("the recipe has no [service] to ask"))?;
        let answer = container
            .ask(port, &probe.path, probe.body.as_deref(), limit)
            .map_err(|error| refused!("{error}"))?;
        if !(200..300).contains(&answer.status) {
            return Err(refused!(
                "{} answered {}: {}",
                probe.path,
                answer.status,
                excerpt(&answer.body)
            ));
        }
        let parsed = serde_json::from_str(&answer.body).unwrap_or(Value::from(answer.body.trim()));
        let field = probe.field.as_deref().unwrap_or_default();
        parsed.pointer(field).cloned().ok_or_else(|| {
            refused!(
                "{} has no {field} in its answer: {}",
                probe.path,
                excerpt(&answer.body)
            )
        })
    }

    fn count(probe: &Probe, found: &Value) -> Result<usize> {
        // Go writes an empty list as null.
        let count = found
            .as_array()
            .map(Vec::len)
            .or(found.is_null().then_some(0));
        count.ok_or_else(|| {
            refused!(
                "{} gave no list to count: {}",
                probe.path,
                excerpt(&found.to_string())
            )
        })
    }

    pub fn put(
        &self,
        container: &Container,
        probe: &Probe,
        count_before: Option<usize>,
    ) -> Result<()> {
        let found = self.answer(container, probe, ANSWER_LIMIT)?;
        let text = found.as_str().map_or(found.to_string(), str::to_owned);
        let stamped = |wanted: &String| wanted.replace("{version}", self.version);
        if let Some(wanted) = probe
            .equals
            .as_ref()
            .map(stamped)
            .filter(|wanted| text != *wanted)
        {
            return Err(refused!(
                "{} gave `{}`, not `{wanted}`",
                probe.path,
                excerpt(&text)
            ));
        }
        if let Some(wanted) = probe
            .contains
            .as_ref()
            .map(stamped)
            .filter(|wanted| !text.contains(wanted))
        {
            return Err(refused!(
                "{} gave `{}`, which lacks `{wanted}`",
                probe.path,
                excerpt(&text)
            ));
        }
        for wanted in probe.count.into_iter().chain(count_before) {
            let count = Self::count(probe, &found)?;
            if count != wanted {
                return Err(refused!("{} lists {count}, not {wanted}", probe.path));
            }
        }
        Ok(())
    }
}

impl Health for Prober<'_> {
    fn before(&mut self, live: &Container) -> Result<()> {
        // If the mirror could not be reached either, that is better found out while there is still a service.
        self.service
            .map(|service| live.address(service.port))
            .transpose()?;
        if let (Some(limit), Some(idle)) = (
            self.idle_limit,
            self.service.and_then(|service| service.idle.as_ref()),
        ) {
            let (started, _spinner) = (
                Instant::now(),
                progress::waiting("waiting for the service to be idle"),
            );
            while let Err(busy) = self.put(live, idle, None) {
                if started.elapsed() > limit {
                    return Err(busy.within(format_args!(
                        "the service was not idle within {} s",
                        limit.as_secs()
                    )));
                }
                std::thread::sleep(Duration::from_millis(250));
            }
        }
        // A broken service is a good reason to deploy, so one that does not answer only leaves nothing to compare with.
        let count = |(number, probe): (usize, &Probe)| {
            let counted = self
                .answer(live, probe, Duration::from_secs(10))
                .and_then(|found| Self::count(probe, &found));
            counted
                .inspect_err(|error| {
                    progress::note(format!(
                        "note: not compared with the live container: {error}"
                    ))
                })
                .ok()
                .map(|count| (number, count))
        };
        self.counts_before = self
            .probes()
            .filter(|(_, probe)| probe.same_count)
            .filter_map(count)
            .collect();
        Ok(())
    }

    fn await_service(&self, new: &Container) -> Result<()> {
        let Some(service) = self.service else {
            return new.require_running();
        };
        let path = service
            .probes
            .iter()
            .find(|probe| probe.body.is_none())
            .map_or("/", |probe| &probe.path);
        new.address(service.port)
            .or_else(|error| new.require_running().and(Err(error)))?;
        // 503 is how a server says that it is still loading.
        new.await_ready(self.start_limit, || {
            new.ask(service.port, path, None, Duration::from_secs(2))
                .is_ok_and(|answer| answer.status != 503)
        })
    }

    fn check(&self, new: &Container) -> Result<()> {
        if self.service.is_none() {
            std::thread::sleep(SETTLING);
        }
        self.probes().try_for_each(|(number, probe)| {
            self.put(new, probe, self.counts_before.get(&number).copied())
        })
    }
}
