//! A recipe's smoke test: the image is started in Docker and asked what the recipe says to ask.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use dunnage_deploy::Health;
use dunnage_inspect::{Status, Target};
use dunnage_oci::Opened;
use dunnage_recipe::{ImageRecipe, SmokeCommand};
use dunnage_release::Gate;
use dunnage_remote::Places;
use dunnage_remote::docker::{Engine, Setting};
use dunnage_store::{Context, Fault, Result, bad_input, progress, refused};

use crate::probes::{Prober, excerpt};

const SERVICE: &str = "smoke: service";
const PROMPT: &str = "smoke: prompt";
/// The status by which a test says that it could not run, as in Automake.
const SKIPPED: i64 = 77;

/// Every test that the recipe has, as not run.
pub fn not_run(recipe: &ImageRecipe) -> BTreeMap<String, Status> {
    let service = recipe.service.iter().map(|_| SERVICE.to_owned());
    let prompt = recipe.smoke.prompts.first().map(|_| PROMPT.to_owned());
    let commands = recipe
        .smoke
        .commands
        .keys()
        .map(|name| format!("smoke: {name}"));
    service
        .chain(prompt)
        .chain(commands)
        .map(|name| (name, Status::NotRun))
        .collect()
}

pub fn run(
    places: &Places,
    opened: &Opened,
    recipe: &ImageRecipe,
    gate: &Gate,
    model: Option<&Path>,
) -> Result<BTreeMap<String, Status>> {
    let mut statuses = not_run(recipe);
    let model = model
        .map(|model| model.canonicalize().or_bad_input(model.display()))
        .transpose()?;
    let mount = match (&model, &recipe.smoke.model) {
        (Some(_), None) => {
            return Err(bad_input!("the recipe does not say where a model goes")
                .hint("set `model` under [smoke]"));
        }
        (from, to) => from.as_deref().zip(to.as_deref()),
    };
    if statuses.is_empty() || opened.image.platform().os != "linux" {
        return Ok(statuses);
    }
    let engine = places
        .engine()
        .map_err(|error| error.hint("--no-smoke gates without the smoke test"))?;
    let (id, version) = (
        places.load(opened, None)?,
        gate.version.as_deref().unwrap_or_default(),
    );
    let setting = || Setting {
        mount,
        env: recipe
            .service
            .iter()
            .flat_map(|service| &service.env)
            .map(|(key, value)| format!("{key}={value}"))
            .collect(),
        nvidia: gate
            .targets
            .iter()
            .any(|target| matches!(target, Target::Sm(_))),
        amd: gate
            .targets
            .iter()
            .any(|target| matches!(target, Target::Gfx(_))),
        ..Setting::default()
    };
    // What the image does wrong is a result. What Docker does wrong is an error, and records nothing.
    let mut record = |name: &str, outcome: Result<Status>| {
        let status = match outcome {
            Err(error) if error.fault == Fault::Refused => {
                progress::note(format!("{name}: {error}"));
                Status::Failed
            }
            other => other?,
        };
        statuses.insert(name.into(), status);
        Result::Ok(status)
    };
    let _spinner = progress::waiting("smoke test");
    if let Some(service) = &recipe.service {
        let trial = engine.try_out(
            &id,
            &Setting {
                port: Some(service.port),
                ..setting()
            },
        )?;
        let prober = Prober {
            service: Some(service),
            version,
            start_limit: Duration::from_secs(120),
            idle_limit: None,
            counts_before: BTreeMap::new(),
        };
        let is_up = record(
            SERVICE,
            prober
                .await_service(&trial.0)
                .and_then(|()| prober.check(&trial.0))
                .map(|()| Status::Passed),
        )?;
        if is_up == Status::Passed && mount.is_some() && !recipe.smoke.prompts.is_empty() {
            record(
                PROMPT,
                recipe
                    .smoke
                    .prompts
                    .iter()
                    .try_for_each(|prompt| prober.put(&trial.0, prompt, None))
                    .map(|()| Status::Passed),
            )?;
        }
    }
    for (name, command) in &recipe.smoke.commands {
        record(
            &format!("smoke: {name}"),
            run_command(engine, &id, command, version, setting()),
        )?;
    }
    Ok(statuses)
}

fn run_command(
    engine: &Engine,
    id: &str,
    command: &SmokeCommand,
    version: &str,
    setting: Setting,
) -> Result<Status> {
    let trial = engine.try_out(
        id,
        &Setting {
            command: Some(&command.run),
            ..setting
        },
    )?;
    let wanted = command
        .contains
        .as_deref()
        .unwrap_or_default()
        .replace("{version}", version);
    match trial.finish(Duration::from_secs(1800))? {
        (SKIPPED, _) => Ok(Status::NotRun),
        (0, output) if output.contains(&wanted) => Ok(Status::Passed),
        (0, output) => Err(refused!(
            "it printed `{}`, which lacks `{wanted}`",
            excerpt(&output)
        )),
        (status, output) => Err(refused!(
            "it exited with status {status}: {}",
            excerpt(output.lines().last().unwrap_or_default())
        )),
    }
}
