//! Gets the outputs of steps: from the cache, from a shared cache, or by running them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use dunnage_recipe::Project;
use dunnage_store::{Context, Digest, Result, progress, refused};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use serde::Serialize;

use super::builder::Builder;
use super::compiler_cache::Objects;
use super::host_tools::HostTools;
use super::sandbox::Sandbox;
use super::work_folder::Used;
use super::{Exposure, Output, Step, WorkFolder, together};
use crate::files::{Inputs, changed_inputs};
use crate::{BuildContext, conda_package, shared_cache};

const OUTPUT_MEMO: &str = "step";
const LAST_INPUTS_MEMO: &str = "last-inputs";
const DOWNLOADS_AT_ONCE: usize = 6;
/// How many of the inputs that changed are named as the reason for a run.
const CHANGES_NAMED: usize = 3;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Usual,
    /// Every input must be in git. Every step must be confined, and a cache of the recipe's own
    /// starts empty. A result that was made otherwise is not reused.
    Release,
    /// Not even Docker's cache is used.
    FromNothing,
}

impl Mode {
    pub(crate) fn may_reuse(self, output: &Output) -> bool {
        self != Self::Release || output.exposure.is_fit_for_release()
    }
}

pub struct Runner<'a> {
    pub(super) context: BuildContext<'a>,
    project: &'a Project,
    mode: Mode,
    outputs: BTreeMap<String, Output>,
    pub reused: Vec<Reused>,
}

impl<'a> Runner<'a> {
    pub fn new(context: BuildContext<'a>, project: &'a Project, mode: Mode) -> Self {
        Self {
            context,
            project,
            mode,
            outputs: BTreeMap::new(),
            reused: Vec::new(),
        }
    }

    /// The output of a step that has been through [`Runner::run_all`].
    pub fn output(&self, step: &Step) -> &Output {
        &self.outputs[&step.label]
    }

    /// The labels of the steps that ran where nothing kept them from the host's files. It covers
    /// every step behind the outputs, whether it ran now or its result came from a cache.
    pub fn unconfined_steps(&self) -> Vec<String> {
        self.exposure().unconfined.into_iter().collect()
    }

    /// Likewise those that could reach the network: every `dockerfile` step, and any other where
    /// the host could not cut it off.
    pub fn networked_steps(&self) -> Vec<String> {
        self.exposure().networked.into_iter().collect()
    }

    fn exposure(&self) -> Exposure {
        let mut exposure = Exposure::default();
        for output in self.outputs.values() {
            exposure.add(&output.exposure);
        }
        exposure
    }

    pub fn run_all(&mut self, wanted: &[Arc<Step>]) -> Result<()> {
        let mut to_run = Vec::new();
        for step in wanted {
            self.reuse_or_queue(step, &mut to_run)?;
        }
        for step in &to_run {
            self.require_host_can_run(step)
                .map_err(|error| error.within(&step.label))?;
        }
        if let Some(builders) = self.context.builders
            && !to_run.is_empty()
        {
            builders.all()?;
        }
        self.fetch_packages(&to_run)?;

        // A patch that does not apply should be found before hours of compiling.
        let (compiling, fetching): (Vec<_>, _) = to_run.into_iter().partition(|it| it.compiles());
        self.run_in_turn(&fetching)?;
        match self.context.builders {
            Some(builders) => {
                let outputs = together::run(self, builders, &compiling)?;
                self.outputs.extend(outputs);
            }
            None => self.run_in_turn(&compiling)?,
        }
        for step in &compiling {
            let objects = Objects::of(self.context, self.project, step);
            self.reused.extend(objects.reused());
        }
        Ok(())
    }

    fn run_in_turn(&mut self, steps: &[Arc<Step>]) -> Result<()> {
        for step in steps {
            let used = step.uses.iter().map(|used| (&**used, self.output(used)));
            let output = self.run_and_share(step, &Vec::from_iter(used), None)?;
            self.outputs.insert(step.label.clone(), output);
        }
        Ok(())
    }

    pub(super) fn run_and_share(
        &self,
        step: &Step,
        used: Used,
        builder: Option<&Builder>,
    ) -> Result<Output> {
        let output = self.run(step, used, builder);
        let output = output.map_err(|error| error.within(&step.label))?;
        Objects::of(self.context, self.project, step).share()?;
        // Shared at once, so that hours of work survive a later step's failure.
        shared_cache::put_step(self.context, step, &output)?;
        Ok(output)
    }

    /// Takes the output of `step` from a cache, or else queues it after the steps that it uses.
    fn reuse_or_queue(&mut self, step: &Arc<Step>, to_run: &mut Vec<Arc<Step>>) -> Result<()> {
        let is_queued = to_run.iter().any(|queued| queued.label == step.label);
        if is_queued || self.outputs.contains_key(&step.label) {
            return Ok(());
        }
        if let Some(output) = self.recall(step) {
            return self.reuse(step, output, Reuse::LocalCache);
        }
        if let Some(output) = shared_cache::get_step(self.context, step, self.mode)? {
            progress::note(format!("{}: taken from the shared cache", step.label));
            self.remember(step, &output)?;
            return self.reuse(step, output, Reuse::SharedCache);
        }

        for used in &step.uses {
            self.reuse_or_queue(used, to_run)?;
        }
        to_run.push(step.clone());
        Ok(())
    }

    fn reuse(&mut self, step: &Step, output: Output, from: Reuse) -> Result<()> {
        shared_cache::put_step(self.context, step, &output)?;
        Objects::of(self.context, self.project, step).share()?;
        self.share_used_by(step)?;
        self.reused.push(Reused {
            what: step.label.clone(),
            from,
        });
        self.outputs.insert(step.label.clone(), output);
        Ok(())
    }

    /// A cached step needs none of the steps that it uses, but a build for other targets may.
    fn share_used_by(&self, step: &Step) -> Result<()> {
        if self.context.cache_to.is_empty() {
            return Ok(());
        }
        for used in step.uses.iter().flat_map(Step::with_used) {
            if let Some(output) = self.recall(&used) {
                shared_cache::put_step(self.context, &used, &output)?;
            }
        }
        Ok(())
    }

    fn require_host_can_run(&self, step: &Step) -> Result<()> {
        HostTools::find(&step.host_tools)?;
        let must_be_confined = self.mode == Mode::Release && step.action.runs_in_sandbox();
        if must_be_confined && !Sandbox::of_step(step, self.context).limits_files {
            let error =
                refused!("--release needs every step confined, and nothing here can do that");
            return Err(error.hint(
                "build on Linux 5.19 or later with Landlock enabled; \
                 a container must allow the `landlock_*` system calls",
            ));
        }
        Ok(())
    }

    fn fetch_packages(&self, steps: &[Arc<Step>]) -> Result<()> {
        let mut seen = HashSet::new();
        let mut missing = Vec::new();
        for step in steps {
            for pin in step.toolchain.iter().chain(step.action.packages()) {
                if seen.insert(pin.content) && !self.context.store().has(pin.content) {
                    missing.push(pin);
                }
            }
        }

        let threads = ThreadPoolBuilder::new()
            .num_threads(missing.len().clamp(1, DOWNLOADS_AT_ONCE))
            .build()
            .or_failed("cannot start threads")?;
        let fetch = |pin| conda_package::fetch(pin, self.context);
        threads.install(|| missing.into_par_iter().try_for_each(fetch))
    }

    fn run(&self, step: &Step, used: Used, builder: Option<&Builder>) -> Result<Output> {
        let lock_name = format!("{} {}", step.label, step.key().short());
        let _lock = self.context.store().lock(&lock_name)?;
        if let Some(made_meanwhile) = self.recall(step) {
            return Ok(made_meanwhile);
        }

        let place = builder.map_or(String::new(), |builder| format!(" on {}", builder.name));
        let reason = self.reason(step);
        progress::note(format!("{}: running{place}, {reason}", step.label));
        let started = Instant::now();
        let output = WorkFolder::run(self.context, self.project, step, used, self.mode, builder)?;
        self.remember(step, &output)?;

        let seconds = started.elapsed().as_secs_f32();
        progress::note(format!("{}: done in {seconds:.1} s", step.label));
        Ok(output)
    }

    fn recall(&self, step: &Step) -> Option<Output> {
        let output = self.context.store().recall(OUTPUT_MEMO, step.key());
        output.filter(|output| self.mode.may_reuse(output))
    }

    fn remember(&self, step: &Step, output: &Output) -> Result<()> {
        let store = self.context.store();
        let blobs: Vec<_> = output.blobs().collect();
        store.remember(OUTPUT_MEMO, step.key(), output, &blobs)?;
        store.remember(
            LAST_INPUTS_MEMO,
            self.last_inputs_key(step),
            &step.keyed,
            &[],
        )
    }

    pub(super) fn last_inputs_key(&self, step: &Step) -> Digest {
        let project = self.project.root().to_string_lossy();
        Digest::of_value(&(project, &step.label, step.platform_inputs()))
    }

    /// Why `step` has to run.
    fn reason(&self, step: &Step) -> String {
        let store = self.context.store();
        if store.recall::<Output>(OUTPUT_MEMO, step.key()).is_some() {
            return "as a release cannot reuse what was made unconfined or from a warm cache"
                .into();
        }
        let Some(last) = store.recall::<Inputs>(LAST_INPUTS_MEMO, self.last_inputs_key(step))
        else {
            return "for the first time".into();
        };
        let changed: Vec<_> = changed_inputs(&last, &step.keyed).collect();
        if changed.is_empty() {
            return "as its output is no longer in the cache".into();
        }

        let (named, others) = changed.split_at(changed.len().min(CHANGES_NAMED));
        let named = named.join(", ");
        match others.len() {
            0 => format!("as {named} changed"),
            more => format!("as {named} and {more} more changed"),
        }
    }
}
