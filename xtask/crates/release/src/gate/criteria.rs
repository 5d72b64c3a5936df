//! What counts as a gate. Every rule for which tests count, for which targets, and how many are
//! enough is in this file.

use std::collections::BTreeMap;

use dunnage_assemble::stamp;
use dunnage_inspect::{Coverage, Report, Status, Target};
use dunnage_recipe::SmokeCommand;
use dunnage_store::{Error, Result, bad_input, refused};

use crate::runs::{Format, Rules, Run, names_version};

/// What a gate knows of the image before any test runs.
pub struct Candidate<'a> {
    pub version: Option<&'a str>,
    /// Git did not track all of its inputs, so other trees have the same version.
    pub has_untracked_inputs: bool,
    pub targets: Vec<Target>,
}

/// One test of how the image behaves.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub check: String,
    pub status: Status,
    /// The targets that it ran on.
    pub targets: Vec<Target>,
}

/// What a gate records of its tests.
#[derive(Debug)]
pub struct Judgement {
    pub checks: BTreeMap<String, Status>,
    pub tested_by: BTreeMap<Target, Vec<String>>,
}

/// The targets that an image must be tested on: those that were declared, or else the CPU and every
/// GPU that it holds code for.
pub fn targets_to_test(declared: &[Target], report: &Report) -> Vec<Target> {
    let mut targets = declared.to_vec();
    if targets.is_empty() {
        targets.push(Target::Cpu);
        for (target, coverage) in report.gpu.values().flatten() {
            if *coverage != Coverage::None {
                targets.push(*target);
            }
        }
    }
    targets.sort();
    targets.dedup();
    targets
}

/// A shell runs a script of blanks and comments, and reports success.
pub fn require_a_command(option: &str, script: &str) -> Result<()> {
    let mut lines = script.lines().map(str::trim);
    if lines.all(|line| line.is_empty() || line.starts_with('#')) {
        let error = bad_input!("{option} is blank, so it would succeed without doing anything");
        return Err(error.hint("give it a command, or leave the option out"));
    }
    Ok(())
}

impl Candidate<'_> {
    /// The user's own command is their word for every target.
    pub fn outcome_of_exec(&self, passed: bool) -> Outcome {
        Outcome {
            check: "exec".into(),
            status: status_of(passed),
            targets: self.targets.clone(),
        }
    }

    /// A service answers its probes and prompts whether or not it found a GPU.
    pub fn outcome_of_probes(&self, check: &str, status: Status) -> Outcome {
        Outcome {
            check: check.into(),
            status,
            targets: vec![Target::Cpu],
        }
    }

    /// A smoke command counts for each GPU that it says it has tested.
    pub fn outcome_of_command(
        &self,
        check: &str,
        status: Status,
        command: &SmokeCommand,
        printed: &str,
    ) -> Outcome {
        let mut targets = vec![Target::Cpu];
        if let Some(pattern) = &command.gpu_line {
            let was_named = |target: &Target| {
                let line = pattern.replace("{arch}", &target.to_string());
                printed.lines().any(|found| found.trim() == line.trim())
            };
            targets = self.targets.iter().copied().filter(was_named).collect();
        }
        Outcome {
            check: check.into(),
            status,
            targets,
        }
    }

    /// Refuses a run that is not of this image, or that shows nothing. One that failed is accepted,
    /// so that the gate fails. `said_to_be_on` is the target that the user named for it.
    pub fn outcome_of_run(
        &self,
        run: &Run,
        said_to_be_on: Option<Target>,
        rules: &Rules,
    ) -> Result<Outcome> {
        self.require_same_version(run)?;
        let targets = self.targets_of_run(run, said_to_be_on, rules)?;

        let passed = run.failures().is_empty();
        if passed && !run.has_a_pass() {
            return Err(refused!("it skipped every check"));
        }
        if passed && !run.is_finished(rules) {
            let error = refused!("it {}", rules.why_unfinished());
            return Err(error.hint(Rules::HOW_TO_FINISH));
        }

        let check = match run.format() {
            Format::Preflight => "preflight runs",
            Format::JUnit => "JUnit reports",
        };
        Ok(Outcome {
            check: check.into(),
            status: status_of(passed),
            targets,
        })
    }

    /// A version is all that ties a run to an image, so it must be one that no other tree has.
    fn require_same_version(&self, run: &Run) -> Result<()> {
        if let Some(version) = self.version
            && (stamp::is_shared(version) || self.has_untracked_inputs)
        {
            let reason = match self.has_untracked_inputs {
                true => "git did not track all of this image's inputs, so other builds also get",
                false => "any number of trees get",
            };
            let error = refused!("{reason} the version {version}, which cannot tie a run to it");
            return Err(error.hint("commit everything and build again, or test it with --exec"));
        }
        // JUnit has no field for a version. Like `--exec`, such a report is the user's word.
        if run.format() == Format::JUnit && run.version().is_none() {
            return Ok(());
        }

        let Some(version) = self.version else {
            let error = bad_input!("the image has no version label to hold it against");
            return Err(error.hint("say its version with --stamp"));
        };
        match run.version() {
            Some(measured) if names_version(version, measured) => Ok(()),
            measured => Err(refused!(
                "it was measured on {}, and the image is {version}",
                measured.unwrap_or("no known version")
            )),
        }
    }

    fn targets_of_run(
        &self,
        run: &Run,
        said_to_be_on: Option<Target>,
        rules: &Rules,
    ) -> Result<Vec<Target>> {
        let possible = match said_to_be_on {
            Some(target) if self.targets.contains(&target) => vec![target],
            Some(target) => return Err(self.on_another_platform(&target.to_string())),
            None => self.targets.clone(),
        };
        let Some(platform) = run.platform() else {
            return match (said_to_be_on, run.format()) {
                (Some(target), _) => Ok(vec![target]),
                (None, Format::JUnit) => Ok(vec![Target::Cpu]),
                (None, Format::Preflight) => Err(refused!("it names no platform")
                    .hint("say which target it ran on, as in --run sm_90=FILE")),
            };
        };
        let Some(patterns) = rules.targets_of(platform) else {
            let error = refused!("it was measured on `{platform}`, which is no known platform");
            return Err(error.hint("say which targets that is, under [targets] in matrix.toml"));
        };

        let matches: Vec<_> = patterns.iter().map(|it| it.select(&possible)).collect();
        if matches.iter().all(Vec::is_empty) {
            return Err(self.on_another_platform(platform));
        }
        // `sm_*` does not say which of two NVIDIA targets ran, so it counts for neither.
        let unambiguous = matches.into_iter().filter(|targets| targets.len() == 1);
        Ok(unambiguous.flatten().collect())
    }

    fn on_another_platform(&self, platform: &str) -> Error {
        let targets = list(&self.targets);
        refused!("it was measured on {platform}, and the image is for {targets}")
    }

    /// Whether the outcomes are enough for a gate. A failure always is, so that it is recorded.
    pub fn judge(&self, outcomes: &[Outcome], allow_untested: bool) -> Result<Judgement> {
        let mut checks = BTreeMap::new();
        let mut tested_by: BTreeMap<Target, Vec<String>> =
            self.targets.iter().map(|it| (*it, Vec::new())).collect();
        for outcome in outcomes {
            let status = checks
                .entry(outcome.check.clone())
                .or_insert(outcome.status);
            if outcome.status == Status::Failed {
                *status = Status::Failed;
            }
            for (target, by) in &mut tested_by {
                let ran_on_it =
                    outcome.status != Status::NotRun && outcome.targets.contains(target);
                if ran_on_it && !by.contains(&outcome.check) {
                    by.push(outcome.check.clone());
                }
            }
        }

        let any_is = |status| outcomes.iter().any(|outcome| outcome.status == status);
        if any_is(Status::Failed) {
            return Ok(Judgement { checks, tested_by });
        }
        if !any_is(Status::Passed) {
            let error = refused!("nothing has shown that the image works, so there is no gate");
            return Err(error
                .hint("give --run FILE or --exec CMD, or add [service] or [smoke] to the recipe"));
        }

        let untested_gpus: Vec<_> = tested_by
            .iter()
            .filter(|(target, by)| **target != Target::Cpu && by.is_empty())
            .map(|(target, _)| *target)
            .collect();
        if !untested_gpus.is_empty() && !allow_untested {
            let error = refused!(
                "nothing ran on {}, so there is no gate",
                list(&untested_gpus)
            );
            return Err(error.hint(format!(
                "gate it on that GPU, or give --run {}=FILE or --exec CMD; \
                 --allow-untested gates it as untested there",
                untested_gpus[0]
            )));
        }
        Ok(Judgement { checks, tested_by })
    }
}

fn status_of(passed: bool) -> Status {
    match passed {
        true => Status::Passed,
        false => Status::Failed,
    }
}

fn list(targets: &[Target]) -> String {
    let names: Vec<_> = targets.iter().map(Target::to_string).collect();
    names.join(", ")
}
