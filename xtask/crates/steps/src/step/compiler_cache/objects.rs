//! The objects of one step: where they lie, and how they travel in shared caches.
//!
//! A shared cache holds those of the last run that succeeded. A run that is under way adds numbered
//! checkpoints beside them, so that its work outlasts its machine. They replace those of an earlier
//! run, and so the first of them takes that run's objects along.

use std::collections::BTreeSet;
use std::path::PathBuf;

use dunnage_recipe::Project;
use dunnage_store::{Digest, Result, disk};
use serde::{Deserialize, Serialize};

use super::Entries;
use super::journal::Tally;
use crate::step::sandbox::Sandbox;
use crate::step::{BEHAVIOUR, Reuse, Reused, Step, targets};
use crate::{BuildContext, shared_cache};

/// Change this with the rules for a hit, so that no entry of older rules is trusted.
const RULES: u32 = 5;

const LAST_RUN_MEMO: &str = "objects-of-run";
/// The entries that came from a shared cache.
const FETCHED_MEMO: &str = "objects-fetched";
/// The fingerprints of the `host_paths` with which a run began, until it ends.
const UNFINISHED_MEMO: &str = "objects-unfinished-run";

#[derive(Serialize, Deserialize)]
struct LastRun {
    entries: BTreeSet<String>,
    local_hits: usize,
    shared_hits: usize,
}

pub(in crate::step) struct Objects<'a> {
    context: BuildContext<'a>,
    step: &'a Step,
    /// The step's scope in this project. No other project's script can write there.
    own_scope: Digest,
}

impl<'a> Objects<'a> {
    pub fn of(context: BuildContext<'a>, project: &Project, step: &'a Step) -> Self {
        let root = project.root().to_string_lossy();
        Self {
            context,
            step,
            own_scope: Digest::of_value(&(scope(context, step), root)),
        }
    }

    pub(super) fn folder(&self) -> PathBuf {
        let store = self.context.store();
        store.objects_folder(&self.step.label, self.own_scope)
    }

    /// Drops them all, since one may have come from a compiler that changed under it.
    pub fn forget(&self) -> Result<()> {
        disk::remove_folder(&self.folder())
    }

    /// A run that was killed never saw whether its `host_paths` changed under it. They may have
    /// changed back since, so their content does not tell.
    pub(super) fn begin_run(&self) -> Result<()> {
        let store = self.context.store();
        let host_paths = self.step.host_paths.iter();
        let fingerprints: Vec<_> = host_paths.map(|it| it.fingerprint()).collect();
        let unfinished = store.recall::<Option<Vec<Digest>>>(UNFINISHED_MEMO, self.own_scope);
        if unfinished
            .flatten()
            .is_some_and(|then| then != fingerprints)
        {
            self.forget()?;
        }
        store.remember(UNFINISHED_MEMO, self.own_scope, &Some(fingerprints), &[])
    }

    /// For a run whose `host_paths` stayed as they were.
    pub(super) fn end_run(&self) -> Result<()> {
        let store = self.context.store();
        store.remember(UNFINISHED_MEMO, self.own_scope, &None::<Vec<Digest>>, &[])
    }

    /// Takes what each shared cache holds for the step. Returns the entries of the checkpoints.
    pub(super) fn fetch(&self) -> Result<BTreeSet<String>> {
        let mut of_checkpoints = BTreeSet::new();
        for cache_from in self.context.cache_from.chunks(1) {
            let context = BuildContext {
                cache_from,
                ..self.context
            };
            self.fetch_one(context, None)?;
            let mut number = 0;
            while let Some(names) = self.fetch_one(context, Some(number))? {
                of_checkpoints.extend(names);
                number += 1;
            }
        }
        Ok(of_checkpoints)
    }

    /// Returns the entries that the shared cache has there.
    fn fetch_one(
        &self,
        context: BuildContext,
        checkpoint: Option<u32>,
    ) -> Result<Option<Vec<String>>> {
        let key = self.shared_key(checkpoint);
        let entries = self.entries();
        let Some(got) = shared_cache::get_objects(context, key, &entries)? else {
            return Ok(None);
        };
        let mut fetched = self.fetched();
        // The memo is in use at every run, so no trim would ever shorten it.
        fetched.retain(|name| entries.has(name));
        fetched.extend(got.new);
        let store = self.context.store();
        store.remember(FETCHED_MEMO, self.own_scope, &fetched, &[])?;
        Ok(Some(got.all))
    }

    pub(super) fn share_checkpoint(&self, number: u32, names: &BTreeSet<String>) -> Result<()> {
        self.put(Some(number), names)
    }

    /// Sends those of the step's last whole run, and ends the chain of checkpoints.
    pub fn share(&self) -> Result<()> {
        let Some(run) = self.last_run() else {
            return Ok(());
        };
        let entries = self.entries();
        if run.entries.iter().any(|name| entries.has(name)) {
            self.put(None, &run.entries)?;
            self.put(Some(0), &BTreeSet::new())?;
        }
        Ok(())
    }

    /// What the step's last whole run did not compile itself.
    pub fn reused(&self) -> Vec<Reused> {
        let Some(run) = self.last_run() else {
            return Vec::new();
        };
        let hits = [
            (run.local_hits, Reuse::LocalCache),
            (run.shared_hits, Reuse::SharedCache),
        ];
        let reused = |(count, from)| Reused {
            what: format!("{count} of the objects of {}", self.step.label),
            from,
        };
        hits.into_iter().filter(|it| it.0 > 0).map(reused).collect()
    }

    pub(super) fn record_whole_run(&self, tally: &Tally) -> Result<()> {
        let fetched = self.fetched();
        let shared_hits = tally.hits.iter().filter(|it| fetched.contains(*it)).count();
        let run = LastRun {
            entries: tally.entries(),
            local_hits: tally.hits.len() - shared_hits,
            shared_hits,
        };
        let store = self.context.store();
        store.remember(LAST_RUN_MEMO, self.last_run_key(), &run, &[])
    }

    pub(super) fn entries(&self) -> Entries {
        Entries::in_folder(&self.folder())
    }

    /// Images, and machines that build for other targets, must not replace each other's objects.
    pub(super) fn shared_key(&self, checkpoint: Option<u32>) -> Digest {
        let step = self.step;
        let targets = step.keyed.get(targets::INPUT);
        Digest::of_value(&(
            "objects",
            scope(self.context, step),
            &step.image,
            targets,
            checkpoint,
        ))
    }

    fn put(&self, checkpoint: Option<u32>, names: &BTreeSet<String>) -> Result<()> {
        let key = self.shared_key(checkpoint);
        shared_cache::put_objects(self.context, key, &self.entries(), names, &self.step.label)
    }

    fn fetched(&self) -> BTreeSet<String> {
        let recalled = self.context.store().recall(FETCHED_MEMO, self.own_scope);
        recalled.unwrap_or_default()
    }

    fn last_run(&self) -> Option<LastRun> {
        let store = self.context.store();
        store.recall(LAST_RUN_MEMO, self.last_run_key())
    }

    fn last_run_key(&self) -> Digest {
        Digest::of_value(&(self.own_scope, self.step.key()))
    }
}

/// All that decides an object and that the launcher does not look at. What was compiled unconfined
/// never reaches a confined run.
fn scope(context: BuildContext, step: &Step) -> Digest {
    let toolchain: Vec<_> = step.toolchain.iter().map(|pin| pin.content).collect();
    let host_paths = step.digest_of_inputs(|name| name.starts_with("(host path "));
    let is_confined = Sandbox::of_step(step, context).limits_files;
    let versions = (BEHAVIOUR, RULES);
    Digest::of_value(&(versions, &step.label, toolchain, host_paths, is_confined))
}
