//! How to tell that a container works.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use dunnage_recipe::Service;
use dunnage_release::probes::Prober;
use dunnage_remote::docker::Container;
use dunnage_store::{Result, progress};

/// With no service to ask, a container must stay up for this long.
const SETTLING: Duration = Duration::from_secs(1);
const IDLE_POLL: Duration = Duration::from_millis(250);
const COUNT_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Health<'a> {
    prober: Option<Prober<'a>>,
    start_limit: Duration,
    pub idle_limit: Option<Duration>,
    /// A rollback leaves a container that may be broken, so nothing is asked of it.
    pub ignores_live: bool,
    /// The lengths of lists in the container that is being replaced, by the number of the probe.
    earlier_counts: BTreeMap<usize, usize>,
}

impl<'a> Health<'a> {
    pub fn new(service: Option<&'a Service>, version: &'a str, start_limit: Duration) -> Self {
        Self {
            prober: service.map(|service| Prober { service, version }),
            start_limit,
            idle_limit: None,
            ignores_live: false,
            earlier_counts: BTreeMap::new(),
        }
    }

    /// Called last thing before the live container is stopped.
    pub fn before(&mut self, live: &Container) -> Result<()> {
        let Some(prober) = self.prober.filter(|_| !self.ignores_live) else {
            return Ok(());
        };
        // Its mirror could not be reached either, which is better known while there is a service.
        live.address(prober.service.port)?;
        self.await_idle(prober, live)?;

        let probes = prober.service.probes.iter().enumerate();
        for (number, probe) in probes.filter(|(_, probe)| probe.same_count) {
            match prober.count(live, probe, COUNT_LIMIT) {
                Ok(count) => drop(self.earlier_counts.insert(number, count)),
                // A broken service is a good reason to deploy.
                Err(error) => {
                    progress::note(format!(
                        "note: not compared with the live container: {error}"
                    ));
                }
            }
        }
        Ok(())
    }

    fn await_idle(&self, prober: Prober, live: &Container) -> Result<()> {
        let (Some(limit), Some(idle)) = (self.idle_limit, &prober.service.idle) else {
            return Ok(());
        };
        let started = Instant::now();
        let _spinner = progress::waiting("waiting for the service to be idle");
        while let Err(busy) = prober.put(live, idle, None) {
            if started.elapsed() > limit {
                let seconds = limit.as_secs();
                return Err(busy.within(format!("the service was not idle within {seconds} s")));
            }
            sleep(IDLE_POLL);
        }
        Ok(())
    }

    /// Returns as soon as the new container answers.
    pub fn await_service(&self, new: &Container) -> Result<()> {
        match self.prober {
            Some(prober) => prober.await_answer(new, self.start_limit),
            None => new.require_running(),
        }
    }

    pub fn check(&self, new: &Container) -> Result<()> {
        let Some(prober) = self.prober else {
            sleep(SETTLING);
            return Ok(());
        };
        for (number, probe) in prober.service.probes.iter().enumerate() {
            prober.put(new, probe, self.earlier_counts.get(&number).copied())?;
        }
        Ok(())
    }
}
