//! Gets the outputs of steps: from the cache, from a shared cache, or by running them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use dunnage_store::{Context, Digest, Result, progress};
use rayon::prelude::*;
use serde::Serialize;

use super::{Output, Step, WorkFolder};
use crate::BuildContext;
use crate::files::{Inputs, changed_inputs};
use crate::shared_cache;
use dunnage_recipe::Project;

/// Something that was not made by this run.
#[derive(Clone, Debug, Serialize)]
pub struct Reused {
    pub what: String,
    pub from: Reuse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reuse {
    LocalCache,
    SharedCache,
}

pub struct Runner<'a> {
    context: BuildContext<'a>,
    project: &'a Project,
    /// Tells Docker, whose cache is not in the store, to build from nothing.
    from_nothing: bool,
    outputs: BTreeMap<String, Output>,
    pub reused: Vec<Reused>,
}

impl<'a> Runner<'a> {
    pub fn new(context: BuildContext<'a>, project: &'a Project, from_nothing: bool) -> Self {
        Self {
            context,
            project,
            from_nothing,
            outputs: BTreeMap::new(),
            reused: Vec::new(),
        }
    }

    /// The output of a step that has been through [`Runner::run_all`].
    pub fn output(&self, step: &Step) -> &Output {
        &self.outputs[&step.label]
    }

    pub fn run_all(&mut self, wanted: &[Arc<Step>]) -> Result<()> {
        let mut to_run = Vec::new();
        wanted
            .iter()
            .try_for_each(|step| self.find_work(step, &mut to_run))?;

        let mut seen = HashSet::new();
        let pins = to_run
            .iter()
            .flat_map(|step| step.toolchain.iter().chain(step.action.packages()));
        let missing: Vec<_> = pins
            .filter(|pin| seen.insert(pin.content) && !self.context.store().has(pin.content))
            .collect();
        let downloads = rayon::ThreadPoolBuilder::new()
            .num_threads(missing.len().clamp(1, 6))
            .build();
        downloads.or_failed("cannot start threads")?.install(|| {
            missing
                .par_iter()
                .try_for_each(|pin| crate::conda_package::fetch(pin, self.context))
        })?;

        to_run.sort_by_key(|step| step.compiles());
        for step in &to_run {
            let output = self.run(step).map_err(|error| error.within(&step.label))?;
            // Shared at once, so that hours of work survive a later step's failure.
            shared_cache::put_step(self.context, step, &output)?;
            self.outputs.insert(step.label.clone(), output);
        }
        Ok(())
    }

    /// Adds what must run for `step` to `to_run`, each after what it uses.
    fn find_work(&mut self, step: &Arc<Step>, to_run: &mut Vec<Arc<Step>>) -> Result<()> {
        if self.outputs.contains_key(&step.label)
            || to_run.iter().any(|queued| queued.label == step.label)
        {
            return Ok(());
        }
        let found = match self.context.store().recall("step", step.key()) {
            Some(output) => Some((output, Reuse::LocalCache)),
            None => shared_cache::get_step(self.context, step)?
                .map(|output| (output, Reuse::SharedCache)),
        };
        let Some((output, from)) = found else {
            step.uses
                .iter()
                .try_for_each(|used| self.find_work(used, to_run))?;
            to_run.push(step.clone());
            return Ok(());
        };
        if from == Reuse::SharedCache {
            progress::note(format!("{}: taken from the shared cache", step.label));
            self.remember(step, &output)?;
        }
        shared_cache::put_step(self.context, step, &output)?;
        self.share_used_by(step)?;
        self.reused.push(Reused {
            what: step.label.clone(),
            from,
        });
        self.outputs.insert(step.label.clone(), output);
        Ok(())
    }

    /// A step that is in a cache needs none of those that it uses, but a build for other architectures may.
    fn share_used_by(&self, step: &Step) -> Result<()> {
        if self.context.cache_to.is_empty() {
            return Ok(());
        }
        for used in step.uses.iter().flat_map(Step::with_used) {
            if let Some(output) = self.context.store().recall("step", used.key()) {
                shared_cache::put_step(self.context, &used, &output)?;
            }
        }
        Ok(())
    }

    fn run(&self, step: &Step) -> Result<Output> {
        let store = self.context.store();
        let _only_one = store.lock(&format!("{} {}", step.label, step.key().short()))?;
        if let Some(made_meanwhile) = store.recall("step", step.key()) {
            return Ok(made_meanwhile);
        }
        progress::note(format!("{}: running, {}", step.label, self.reason(step)));
        let started = Instant::now();
        let used: Vec<_> = step
            .uses
            .iter()
            .map(|used| (used.name.as_str(), self.output(used)))
            .collect();
        let output = WorkFolder::run(self.context, self.project, step, &used, self.from_nothing)?;
        self.remember(step, &output)?;
        progress::note(format!(
            "{}: done in {:.1} s",
            step.label,
            started.elapsed().as_secs_f32()
        ));
        Ok(output)
    }

    fn remember(&self, step: &Step, output: &Output) -> Result<()> {
        self.context.store().remember(
            "step",
            step.key(),
            output,
            &output.blobs().collect::<Vec<_>>(),
        )?;
        self.context
            .store()
            .remember("last-inputs", self.history_key(step), &step.inputs, &[])
    }

    fn history_key(&self, step: &Step) -> Digest {
        Digest::of(format!("{} {}", self.project.root().display(), step.label))
    }

    fn reason(&self, step: &Step) -> String {
        let Some(last) = self
            .context
            .store()
            .recall::<Inputs>("last-inputs", self.history_key(step))
        else {
            return "for the first time".into();
        };
        match changed_inputs(&last, &step.inputs).collect::<Vec<_>>()[..] {
            [] => "as its output is no longer in the cache".into(),
            [first, second, third, _, ref more @ ..] => {
                format!(
                    "as {first}, {second}, {third} and {} more changed",
                    more.len() + 1
                )
            }
            ref few => format!("as {} changed", few.join(", ")),
        }
    }
}
