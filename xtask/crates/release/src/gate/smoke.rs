//! A recipe's smoke test: the image is started in Docker, and asked what the recipe says to ask.

use std::path::Path;
use std::time::Duration;

use dunnage_inspect::{Status, Target};
use dunnage_oci::{Opened, Platform};
use dunnage_recipe::{ImageRecipe, Service, SmokeCommand};
use dunnage_remote::Places;
use dunnage_remote::docker::{Engine, Setting, Trial};
use dunnage_store::{Context, Fault, Result, bad_input, failed, progress, refused};

use super::criteria::{Candidate, Outcome};
use crate::probes::{Prober, excerpt};

const SERVICE: &str = "smoke: service";
const PROMPT: &str = "smoke: prompt";
/// The exit status by which a test says that it could not run, as in Automake.
const SKIPPED: i64 = 77;
const START_LIMIT: Duration = Duration::from_secs(120);
const COMMAND_LIMIT: Duration = Duration::from_secs(1800);

pub(crate) struct SmokeTest<'a> {
    pub recipe: &'a ImageRecipe,
    pub candidate: &'a Candidate<'a>,
    /// That of the image.
    pub platform: &'a Platform,
    /// What `--model` names on the host.
    pub model: Option<&'a Path>,
}

fn check_name(command: &str) -> String {
    format!("smoke: {command}")
}

impl SmokeTest<'_> {
    /// Every test that the recipe has.
    pub fn checks(&self) -> Vec<String> {
        let smoke = &self.recipe.smoke;
        let mut checks: Vec<_> = smoke.commands.keys().map(|it| check_name(it)).collect();
        if self.recipe.service.is_some() {
            checks.push(SERVICE.into());
        }
        if !smoke.prompts.is_empty() {
            checks.push(PROMPT.into());
        }
        checks
    }

    /// Adds each outcome as it is known, so that an error later on cannot lose a failure.
    pub fn run(&self, places: &Places, opened: &Opened, outcomes: &mut Vec<Outcome>) -> Result<()> {
        let model = self
            .model
            .map(|model| model.canonicalize().or_bad_input(model.display()));
        let model = model.transpose()?;
        let mount = match (&model, &self.recipe.smoke.model) {
            (Some(from), Some(to)) => Some((from.as_path(), to.as_str())),
            (Some(_), None) => {
                let error = bad_input!("the recipe does not say where a model goes");
                return Err(error.hint("set `model` under [smoke]"));
            }
            (None, _) => None,
        };
        if self.checks().is_empty() || opened.image.platform().os != "linux" {
            return Ok(());
        }

        let engine = places
            .engine()
            .map_err(|error| error.hint("--no-smoke gates without the smoke test"))?;
        let id = places.load(opened, None)?;
        let _spinner = progress::waiting("smoke test");
        if let Some(service) = &self.recipe.service {
            self.try_service(engine, &id, service, self.setting(mount), outcomes)?;
        }
        for (name, command) in &self.recipe.smoke.commands {
            let check = check_name(name);
            outcomes.push(self.try_command(engine, &id, &check, command, self.setting(mount))?);
        }
        Ok(())
    }

    fn version(&self) -> &str {
        self.candidate.version.unwrap_or_default()
    }

    fn setting<'a>(&self, mount: Option<(&'a Path, &'a str)>) -> Setting<'a> {
        let variables = self.recipe.service.iter().flat_map(|service| &service.env);
        let targets = &self.candidate.targets;
        Setting {
            mount,
            env: variables
                .map(|(key, value)| format!("{key}={value}"))
                .collect(),
            nvidia: targets.iter().any(|target| matches!(target, Target::Sm(_))),
            amd: targets
                .iter()
                .any(|target| matches!(target, Target::Gfx(_))),
            ..Setting::default()
        }
    }

    /// An engine that cannot run another processor's programs has found no fault in them.
    fn require_emulator(&self, engine: &Engine, trial: &Trial) -> Result<()> {
        let native = engine.platform()?;
        if native.architecture == self.platform.architecture || !trial.could_not_be_executed() {
            return Ok(());
        }
        let platform = self.platform;
        let error = failed!("Docker is on {native}, and has no emulator for {platform}");
        Err(error.hint(
            "gate it on a machine of that platform, install qemu-user-static, or use --no-smoke",
        ))
    }

    fn try_service(
        &self,
        engine: &Engine,
        id: &str,
        service: &Service,
        mut setting: Setting,
        outcomes: &mut Vec<Outcome>,
    ) -> Result<()> {
        setting.port = Some(service.port);
        let trial = engine.try_out(id, &setting)?;
        let container = &trial.0;
        let prober = Prober {
            service,
            version: self.version(),
        };

        let probed = prober
            .await_answer(container, START_LIMIT)
            .and_then(|()| prober.put_all(container, &service.probes));
        if probed.is_err() {
            self.require_emulator(engine, &trial)?;
        }
        let status = status_of(SERVICE, probed.map(|()| Status::Passed))?;
        outcomes.push(self.candidate.outcome_of_probes(SERVICE, status));

        let prompts = &self.recipe.smoke.prompts;
        if status == Status::Passed && setting.mount.is_some() && !prompts.is_empty() {
            let answered = prober.put_all(container, prompts);
            let status = status_of(PROMPT, answered.map(|()| Status::Passed))?;
            outcomes.push(self.candidate.outcome_of_probes(PROMPT, status));
        }
        Ok(())
    }

    fn try_command<'a>(
        &self,
        engine: &Engine,
        id: &str,
        check: &str,
        command: &'a SmokeCommand,
        mut setting: Setting<'a>,
    ) -> Result<Outcome> {
        setting.command = Some(&command.run);
        let wanted = command.contains.as_deref().unwrap_or_default();
        let wanted = wanted.replace("{version}", self.version());

        let mut printed = String::new();
        let trial = engine.try_out(id, &setting)?;
        let finished = trial.finish(COMMAND_LIMIT);
        self.require_emulator(engine, &trial)?;
        let result = finished.and_then(|(exit_status, output)| {
            printed = output;
            match exit_status {
                SKIPPED => Ok(Status::NotRun),
                0 if printed.contains(&wanted) => Ok(Status::Passed),
                0 => Err(refused!(
                    "it printed `{}`, which lacks `{wanted}`",
                    excerpt(&printed)
                )),
                _ => {
                    let last_line = excerpt(printed.lines().last().unwrap_or_default());
                    Err(refused!("it exited with status {exit_status}: {last_line}"))
                }
            }
        });
        let status = status_of(check, result)?;
        Ok(self
            .candidate
            .outcome_of_command(check, status, command, &printed))
    }
}

/// What the image does wrong is a result. What Docker does wrong is an error.
fn status_of(check: &str, result: Result<Status>) -> Result<Status> {
    match result {
        Err(error) if error.fault == Fault::Refused => {
            progress::note(format!("{check}: {error}"));
            Ok(Status::Failed)
        }
        other => other,
    }
}
