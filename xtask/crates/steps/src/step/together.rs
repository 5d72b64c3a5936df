//! Runs steps at the same time, each on the first builder that is free.
//!
//! Every step has a thread, which waits for the steps that it uses and then for a builder.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use dunnage_store::{Error, Result, progress};

use super::work_folder::Used;
use super::{Builders, Output, Runner, Step};

/// The builder that a step last ran on. It still has most of the step's files.
const LAST_BUILDER_MEMO: &str = "last-builder";

struct Together<'a> {
    runner: &'a Runner<'a>,
    builders: &'a Builders,
    /// By label. `None` for a step that failed, or never started.
    outputs: BTreeMap<&'a str, OnceLock<Option<Output>>>,
    /// Held by a step that cannot run on a builder.
    this_machine: Mutex<()>,
    first_failure: OnceLock<Error>,
}

/// Returns the outputs by label. After a failure no step starts, and those that are running finish.
pub(super) fn run(
    runner: &Runner,
    builders: &Builders,
    steps: &[Arc<Step>],
) -> Result<Vec<(String, Output)>> {
    let labels = steps.iter().map(|step| step.label.as_str());
    let together = Together {
        runner,
        builders,
        outputs: labels.map(|label| (label, OnceLock::new())).collect(),
        this_machine: Mutex::default(),
        first_failure: OnceLock::new(),
    };
    thread::scope(|scope| {
        for step in steps {
            scope.spawn(|| together.output_of(step));
        }
    });

    if let Some(error) = together.first_failure.into_inner() {
        return Err(error);
    }
    let outputs = together.outputs.into_iter();
    let outputs = outputs.filter_map(|(label, output)| Some((label.into(), output.into_inner()??)));
    Ok(outputs.collect())
}

impl Together<'_> {
    /// Waits for the step, or runs it if no other thread has begun to.
    fn output_of(&self, step: &Step) -> Option<&Output> {
        let Some(output) = self.outputs.get(step.label.as_str()) else {
            return Some(self.runner.output(step));
        };
        output.get_or_init(|| self.run_when_ready(step)).as_ref()
    }

    fn run_when_ready(&self, step: &Step) -> Option<Output> {
        let mut used = Vec::new();
        for step in &step.uses {
            used.push((&**step, self.output_of(step)?));
        }
        if step.action.runs_on_builder() {
            return self.run_on_builder(step, &used);
        }
        let _turn = self.this_machine.lock().expect("not poisoned");
        if self.has_failed() {
            return None;
        }
        let outcome = self.runner.run_and_share(step, &used, None);
        outcome.map_err(|error| self.fail(error, 0)).ok()
    }

    fn run_on_builder(&self, step: &Step, used: Used) -> Option<Output> {
        let store = self.runner.context.store();
        let key = self.runner.last_inputs_key(step);
        let last: Option<String> = store.recall(LAST_BUILDER_MEMO, key);
        loop {
            let builder = self.builders.take(last.as_deref());
            let builder = builder.map_err(|error| self.fail(error, 0)).ok()?;
            if self.has_failed() {
                return None;
            }
            let outcome = store
                .remember(LAST_BUILDER_MEMO, key, &builder.name, &[])
                .and_then(|()| self.runner.run_and_share(step, used, Some(&builder)));
            match (outcome, builder.loss()) {
                (Err(_), Some(loss)) => progress::note(format!("{}: {loss}", step.label)),
                // The builder is still held, so no step that waits for it can miss the failure.
                (outcome, _) => return outcome.map_err(|error| self.fail(error, 1)).ok(),
            }
        }
    }

    fn has_failed(&self) -> bool {
        self.first_failure.get().is_some()
    }

    /// Other steps may run for hours yet, so then the error is shown at once. The failed step itself
    /// holds `own_builders` of those that are busy.
    fn fail(&self, error: Error, own_builders: usize) {
        let message = error.message.clone();
        if self.first_failure.set(error).is_ok() && self.builders.count_busy() > own_builders {
            progress::note(format!(
                "{message}\nthe steps that are running finish first"
            ));
        }
    }
}
