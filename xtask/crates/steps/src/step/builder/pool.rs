//! The builders of a build. Each runs one step at a time.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::process::Command;
use std::sync::{Condvar, Mutex, OnceLock};

use dunnage_store::{Error, Result, failed};

use super::Builder;
use crate::process;

pub struct Builders {
    names: Vec<String>,
    /// They are looked up only once a step has to run.
    found: OnceLock<Result<Vec<Builder>>>,
    busy: Mutex<BTreeSet<String>>,
    freed: Condvar,
}

/// A builder that is one step's, until this is dropped.
pub(in crate::step) struct Lease<'a> {
    pool: &'a Builders,
    builder: &'a Builder,
}

impl Builders {
    /// `None` if there are no `names`.
    pub fn named(names: &[String]) -> Option<Self> {
        (!names.is_empty()).then(|| Self {
            names: names.into(),
            found: OnceLock::new(),
            busy: Mutex::default(),
            freed: Condvar::new(),
        })
    }

    /// Fails if buildx does not know one of them.
    pub(in crate::step) fn all(&self) -> Result<&[Builder]> {
        let found = self.found.get_or_init(|| {
            let version = process::output(Command::new("docker").args(["buildx", "version"]));
            version.map_err(|error| error.hint("--builder needs docker and its buildx plug-in"))?;
            self.names.iter().map(|name| Builder::find(name)).collect()
        });
        found.as_deref().map_err(Clone::clone)
    }

    /// Waits for a free builder, and takes the `preferred` one if that is free too.
    pub(in crate::step) fn take(&self, preferred: Option<&str>) -> Result<Lease<'_>> {
        let all = self.all()?;
        let mut busy = self.busy.lock().expect("not poisoned");
        loop {
            if all.iter().all(Builder::is_lost) {
                return Err(none_left(all));
            }
            let free = all
                .iter()
                .filter(|builder| !builder.is_lost() && !busy.contains(&builder.name));
            if let Some(builder) = free.min_by_key(|it| Some(it.name.as_str()) != preferred) {
                busy.insert(builder.name.clone());
                return Ok(Lease {
                    pool: self,
                    builder,
                });
            }
            busy = self.freed.wait(busy).expect("not poisoned");
        }
    }

    pub(in crate::step) fn count_busy(&self) -> usize {
        self.busy.lock().expect("not poisoned").len()
    }
}

fn none_left(all: &[Builder]) -> Error {
    let mut message = String::from("no builder is left");
    for builder in all {
        let reason = builder.lost.get().map_or("", String::as_str);
        message += &format!("\n  {}: {reason}", builder.name);
    }
    failed!("{message}").hint("the steps that finished are kept, and will not run again")
}

impl Deref for Lease<'_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        self.builder
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut busy = self.pool.busy.lock().expect("not poisoned");
        busy.remove(&self.builder.name);
        self.pool.freed.notify_all();
    }
}
