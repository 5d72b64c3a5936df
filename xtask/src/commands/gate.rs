use std::path::{Path, PathBuf};
use std::process::Command;

use clap::builder::NonEmptyStringValueParser;
use dunnage_assemble::evidence::Description;
use dunnage_inspect::Status;
use dunnage_oci::{Opened, Reference};
use dunnage_recipe::Project;
use dunnage_recipe::Recipe;
use dunnage_release::matrix::{Rules, Run};
use dunnage_release::{Candidate, Gate, Gated, Native};
use dunnage_steps::Fetcher;
use dunnage_store::{Context as _, Result, bad_input, disk, progress, refused, text};
use serde_json::json;

use super::check::Declared;
use crate::context::{Context, reference};
use crate::output::Outcome;
use crate::publish::Keys;
use crate::smoke;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "REF", value_parser = reference)]
    image: Reference,
    /// A preflight run of this version, which must have passed and finished
    #[arg(long, value_name = "FILE")]
    run: Vec<PathBuf>,
    /// Your own tests, as a shell command. It finds the image in $DUNNAGE_IMAGE, $DUNNAGE_DIGEST and $DUNNAGE_VERSION
    #[arg(long, value_name = "CMD", value_parser = NonEmptyStringValueParser::new())]
    exec: Option<String>,
    /// A model for the smoke test's prompts
    #[arg(long, value_name = "PATH", conflicts_with = "no_smoke")]
    model: Option<PathBuf>,
    /// Record the recipe's smoke test as not run
    #[arg(long)]
    no_smoke: bool,
    /// The program that a swap replaces [default: the entrypoint]
    #[arg(long, value_name = "PATH")]
    front: Option<String>,
    #[command(flatten)]
    declared: Declared,
    /// For another builder's image: the commit that it was built from
    #[arg(long, value_name = "REV")]
    commit: Option<String>,
    /// For another builder's image: the recipe with its native paths and smoke test
    #[arg(long, value_name = "NAME")]
    recipe: Option<String>,
    /// For an image with no version label: the version that it is
    #[arg(long, value_name = "VERSION")]
    stamp: Option<String>,
    /// Also write the record here, for committing
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Sign the record and the image with this private key
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Outcome> {
        let (places, store, project) = (
            context.places()?,
            context.store()?,
            context.project_if_any()?,
        );
        let (opened, keys) = (
            context.open(&self.image)?,
            Keys::private(self.key.as_deref())?,
        );
        // A layout or a registry also keeps the provenance of earlier builds of this digest. The store has the last.
        let stored = places.local().open(&opened.image.digest().into()).ok();
        let built = stored
            .iter()
            .chain([&opened])
            .find_map(|image| Description::of(image).transpose())
            .transpose()?;
        let earlier = Gated::behind(&opened, &|_, _| Ok(()))
            .ok()
            .filter(|gated| gated.opened.image.digest() != opened.image.digest());
        let earlier = earlier.map(|gated| gated.gate);
        let known_as = built
            .as_ref()
            .map(|built| built.recipe.clone())
            .or_else(|| earlier.as_ref()?.recipe.clone());
        let recipe = self.recipe(context, project.as_ref(), known_as.as_ref())?;
        let version = match (self.stamp.as_deref(), &built) {
            (Some(stamp), Some(built)) if stamp != built.version => {
                return Err(bad_input!(
                    "the image was stamped {}, not {stamp}",
                    built.version
                ));
            }
            (stamp, _) => stamp.or(opened.image.version()),
        };
        let runs = self
            .run
            .iter()
            .map(|file| read_run(file, version, project.as_ref()))
            .collect::<Result<Vec<_>>>()?;

        let listed = || {
            Some(
                recipe
                    .as_ref()?
                    .declared(self.declared.targets().unwrap_or_default()),
            )
        };
        let options = built
            .as_ref()
            .map(|built| built.check.clone())
            .or_else(|| Some(earlier.as_ref()?.options.clone()))
            .or_else(listed);
        let options = self.declared.on_top_of(options.unwrap_or_default());
        let front = self
            .front
            .clone()
            .or_else(|| earlier.as_ref()?.front.clone());
        let recipe_name = recipe
            .as_ref()
            .map(|recipe| recipe.name.clone())
            .or(known_as);
        let native = match (built, &self.commit, project.as_ref().zip(recipe.as_ref())) {
            (_, Some(commit), Some((project, recipe))) => {
                Native::listed(project, recipe, commit, store)?
            }
            (Some(built), ..) => Native::Derived(Box::new(built)),
            _ => earlier.map_or(Native::Unknown, |gate| gate.native),
        };
        let mut candidate = Candidate::new(&opened, options, front.as_deref(), native, store)?;
        if !candidate.report.passed() {
            let text = format!(
                "{}\nThe image was not gated.",
                candidate.report.to_text().trim_end()
            );
            return Ok(Outcome::new(text, json!({"check": candidate.report})).passed_if(false));
        }
        (
            candidate.gate.version,
            candidate.gate.recipe,
            candidate.gate.runs,
        ) = (version.map(str::to_owned), recipe_name, runs);
        self.gather_evidence(context, &opened, recipe.as_ref(), &mut candidate.gate)?;

        let (statement, evidence) = candidate.record(places.local())?;
        let (gate, passed) = (
            &statement.predicate,
            statement.predicate.failed_checks().is_empty(),
        );
        let signed = [
            Some(&evidence.manifest),
            passed.then(|| opened.image.manifest()),
        ]
        .into_iter()
        .flatten();
        let signatures = signed
            .map(|subject| keys.sign(places.local(), subject))
            .collect::<Result<Vec<_>>>()?;
        [&evidence]
            .into_iter()
            .chain(signatures.iter().flatten())
            .try_for_each(|new| places.attach(&new.manifest, &self.image))?;
        if matches!(
            self.image,
            Reference::OciArchive(..) | Reference::DockerArchive(..)
        ) {
            progress::note(
                "note: the gate is in the store; `copy` the archive to get one that holds it",
            );
        }
        if let Some(file) = &self.record {
            disk::replace(file, format!("{:#}\n", json!(statement)).as_bytes())?;
        }
        let lines: String = gate
            .checks
            .iter()
            .map(|(name, status)| format!("{:8} {name}\n", status.to_string()))
            .collect();
        let text = format!(
            "{lines}{} {}",
            if passed { "gated" } else { "failed its gate:" },
            opened.image.digest()
        );
        let json = json!({"digest": opened.image.digest(), "gate": evidence.manifest.digest(), "passed": passed, "checks": gate.checks});
        Ok(Outcome::new(text, json).passed_if(passed))
    }

    /// The recipe that was named or that built the image. Another builder's image has none unless it is being adopted.
    fn recipe(
        &self,
        context: &Context,
        project: Option<&Project>,
        known_as: Option<&String>,
    ) -> Result<Option<Recipe>> {
        match (project, known_as) {
            _ if self.recipe.is_some() || self.commit.is_some() => {
                context.project()?.recipe(self.recipe.as_deref()).map(Some)
            }
            (Some(project), Some(name)) if project.recipe_names().contains(name) => {
                project.recipe(Some(name)).map(Some)
            }
            _ if self.model.is_some() => Err(bad_input!("--model needs a recipe's smoke test")
                .hint("use -C DIR and --recipe NAME")),
            _ => Ok(None),
        }
    }

    fn gather_evidence(
        &self,
        context: &Context,
        opened: &Opened,
        recipe: Option<&Recipe>,
        gate: &mut Gate,
    ) -> Result<()> {
        let mut behaviour = match recipe {
            Some(recipe) if self.no_smoke => smoke::not_run(&recipe.image),
            Some(recipe) => smoke::run(
                context.places()?,
                opened,
                &recipe.image,
                gate,
                self.model.as_deref(),
            )?,
            None => Default::default(),
        };
        if let Some(script) = &self.exec {
            let mut shell = Command::new("/bin/sh");
            shell
                .args(["-c", script])
                .env("DUNNAGE_IMAGE", self.image.to_string())
                .stdout(std::io::stderr());
            shell
                .env("DUNNAGE_DIGEST", opened.image.digest().to_string())
                .env(
                    "DUNNAGE_VERSION",
                    gate.version.as_deref().unwrap_or_default(),
                );
            let passed = shell.status().or_failed("cannot run --exec")?.success();
            behaviour.insert(
                "exec".into(),
                if passed {
                    Status::Passed
                } else {
                    Status::Failed
                },
            );
        }
        let runs = if gate.runs.iter().all(|run| run.failures().is_empty()) {
            Status::Passed
        } else {
            Status::Failed
        };
        behaviour.extend(gate.runs.first().map(|_| ("preflight runs".into(), runs)));
        if behaviour.values().all(|status| *status == Status::NotRun) {
            return Err(
                refused!("nothing has shown that the image works, so there is no gate").hint(
                    "give --run FILE or --exec CMD, or add [service] or [smoke] to the recipe",
                ),
            );
        }
        gate.checks.extend(behaviour);
        Ok(())
    }
}

/// A run of this version that failed is kept, so that the gate fails. One that shows nothing is an error.
fn read_run(file: &Path, version: Option<&str>, project: Option<&Project>) -> Result<Run> {
    let (run, rules, name) = (
        Run::read(file)?,
        Rules::load(project.map(Project::root))?,
        file.display(),
    );
    let version = version.ok_or_else(|| {
        bad_input!("the image has no version label to hold {name} against")
            .hint("say its version with --stamp")
    })?;
    if run.version() != Some(version) {
        return Err(refused!(
            "{name} was measured on {}, and the image is {version}",
            run.version().unwrap_or("no known version")
        ));
    }
    if !run.failures().is_empty() {
        progress::note(format!(
            "{name} did not pass:{}",
            text::listing(run.failures())
        ));
    } else if !run.has_a_pass() {
        return Err(refused!("{name} skipped every check"));
    } else if !run.is_complete(&rules) {
        return Err(refused!(
            "{name} was cut short: it does not end with {}",
            rules.last_check()
        ));
    }
    Ok(run.to_record())
}
