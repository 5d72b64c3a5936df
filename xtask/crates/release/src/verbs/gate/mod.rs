//! `gate`: checks an image, gathers the outcomes of its tests, and binds them to its digest.

mod background;
mod platforms;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_assemble::evidence::store_json;
use dunnage_assemble::{check_image_and_layers, find_front};
use dunnage_inspect::{CheckOptions, Host, Scanner, Status};
use dunnage_oci::{Cache, Evidence, Opened, Platform, Reference, Sink, Statement, layer, media};
use dunnage_recipe::Project;
use dunnage_store::disk::Output;
use dunnage_store::{Context, Digest, Result, bad_input, progress, text};

use super::build::Checked;
use crate::gate::criteria::{self, Candidate, Outcome};
use crate::gate::smoke::SmokeTest;
use crate::gate::{Gate, GateFile, LayerIndex};
use crate::runs::{Recorded, Rules, Run, RunFile};
use crate::{History, Keys, Machine, Trust, host};
use background::Background;
pub use platforms::Gates;

pub struct Gating<'a> {
    pub image: &'a Reference,
    pub project: Option<&'a Project>,
    pub rules: &'a Rules,
    pub keys: &'a Keys,
    /// What the user says of the image, on top of its provenance.
    pub claims: Claims<'a>,
    pub tests: Tests<'a>,
    /// A file to write the record to as well. It may hold `{platform}`.
    pub record: Option<&'a Path>,
    /// The time that the record will show.
    pub clock: &'a dyn Fn() -> jiff::Timestamp,
}

#[derive(Default)]
pub struct Claims<'a> {
    pub declared: CheckOptions,
    pub front: Option<&'a str>,
    pub recipe: Option<&'a str>,
    /// The commit that another builder made it from.
    pub commit: Option<&'a str>,
    pub version: Option<&'a str>,
}

#[derive(Default)]
pub struct Tests<'a> {
    pub runs: &'a [RunFile],
    pub exec: Option<&'a str>,
    pub model: Option<&'a Path>,
    pub no_smoke: bool,
    pub allow_untested: bool,
}

/// A gate that was recorded, whether or not it passed.
pub struct Recording {
    pub image: Digest,
    pub digest: Digest,
    pub gate: Gate,
    /// How many failures that stood it has overruled.
    pub overruled: usize,
}

/// The clock of this machine.
pub fn system_clock() -> jiff::Timestamp {
    jiff::Timestamp::now()
}

impl Gating<'_> {
    /// `exact` names this image and no other, for the user's tests.
    fn gate_one(
        &self,
        machine: &Machine,
        opened: &Opened,
        exact: &Reference,
    ) -> Result<Checked<Recording>> {
        // Gathered before any test, since a gate overrules only what it could see when it began.
        // A failure that another key signed is seen too.
        let history = machine.history(opened, None, &[], &Trust::Anyone)?;
        let background = Background::of(self, machine, opened)?;

        let changes = opened.all_changes::<Scanner>(Cache::Use(machine.store()))?;
        let files = layer::flatten(&changes)?;
        let report = check_image_and_layers(&opened.image, &changes, &files, &background.options);
        if !report.passed() {
            return Ok(Err(report.into()));
        }
        let front = match find_front(&opened.image, &files, background.front.as_deref()) {
            Err(error) if self.claims.front.is_some() => return Err(error),
            found => found.ok(),
        };

        let candidate = Candidate {
            version: background.version.as_deref(),
            has_untracked_inputs: background.has_untracked_inputs,
            targets: criteria::targets_to_test(&background.options.targets, &report),
        };
        let (runs, outcomes) = self.test(machine, opened, exact, &background, &candidate)?;
        let judgement = candidate.judge(&outcomes, self.tests.allow_untested)?;

        let mut checks = report.statuses();
        checks.extend(judgement.checks);
        let seen: BTreeSet<_> = history.gates.iter().map(|record| record.digest).collect();
        let gate = Gate {
            created: (self.clock)()
                .strftime("%Y-%m-%dT%H:%M:%S%.6fZ")
                .to_string(),
            supersedes: Some(seen),
            swap_of: history.lineage(opened.image.digest()).split_off(1),
            version: background.version.clone(),
            platform: Some(opened.image.platform().clone()),
            targets: background.options.targets.clone(),
            tested_by: Some(judgement.tested_by),
            host: host_of_tests(machine),
            recipe: background.recipe_name,
            checks,
            accepted: report.accepted,
            unmatched: report.unmatched,
            runs,
            front,
            options: background.options,
            native: background.native,
            index: Some(LayerIndex::store(&changes, machine.store())?),
            files: Some(Gate::file_list(&files)?),
        };
        self.record(machine, &history, gate).map(Ok)
    }

    fn test(
        &self,
        machine: &Machine,
        opened: &Opened,
        exact: &Reference,
        background: &Background,
        candidate: &Candidate,
    ) -> Result<(Vec<Run>, Vec<Outcome>)> {
        let mut runs = Vec::new();
        let mut outcomes = Vec::new();
        // Every run is read before one is refused, so that a failure in any of them is recorded.
        let mut refusals = Vec::new();
        for file in self.tests.runs {
            match self.read_run(file, candidate) {
                Ok((run, outcome)) => {
                    runs.push(run);
                    outcomes.push(outcome);
                }
                Err(error) => refusals.push(error),
            }
        }

        let smoke_test = background.recipe.as_ref().map(|recipe| SmokeTest {
            recipe: &recipe.image,
            candidate,
            platform: opened.image.platform(),
            model: self.tests.model,
        });
        let mut run_the_rest = || {
            if let Some(error) = refusals.first() {
                return Err(error.clone());
            }
            if let Some(smoke_test) = smoke_test.as_ref().filter(|_| !self.tests.no_smoke) {
                smoke_test.run(&machine.places, opened, &mut outcomes)?;
            }
            if let Some(script) = self.tests.exec {
                let passed = exec(script, opened, exact, candidate)?;
                outcomes.push(candidate.outcome_of_exec(passed));
            }
            Result::Ok(())
        };
        if let Err(error) = run_the_rest() {
            // A failure is recorded even if the tests after it could not be run.
            if outcomes.iter().all(|it| it.status != Status::Failed) {
                return Err(error);
            }
            progress::note(format!(
                "note: the remaining tests could not be run: {error}"
            ));
        }

        for check in smoke_test.iter().flat_map(SmokeTest::checks) {
            if outcomes.iter().all(|outcome| outcome.check != check) {
                outcomes.push(candidate.outcome_of_probes(&check, Status::NotRun));
            }
        }
        Ok((runs, outcomes))
    }

    /// The run as it goes into the record, and what it counts for.
    fn read_run(&self, file: &RunFile, candidate: &Candidate) -> Result<(Run, Outcome)> {
        let name = file.path.display();
        let run = Run::read(&file.path)?;
        let outcome = candidate
            .outcome_of_run(&run, file.target, self.rules)
            .map_err(|error| error.within(&name))?;
        if outcome.status == Status::Failed {
            progress::note(format!(
                "{name} did not pass:{}",
                text::listing(run.failures())
            ));
        }

        // What the user vouched for gives the run its row in the matrix.
        let mut record = run.to_record(self.rules);
        if run.version().is_none() {
            record.meta.version = candidate.version.map(str::to_owned);
        }
        if run.platform().is_none() {
            record.meta.platform = file.target.map(|target| target.to_string());
        }
        Ok((record, outcome))
    }

    /// Where `--record` puts the gate of an image for `platform`.
    fn record_file(&self, platform: &Platform) -> Option<PathBuf> {
        let pattern = self.record?;
        let name = platform
            .to_string()
            .replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        Some(match pattern.to_str() {
            Some(pattern) => pattern.replace("{platform}", &name).into(),
            None => pattern.into(),
        })
    }

    /// Attaches the gate in the store and beside the image, whether or not it passed.
    fn record(&self, machine: &Machine, history: &History, gate: Gate) -> Result<Recording> {
        let local = machine.local();
        let image = history.image.image.manifest();
        let passed = gate.passed();
        let annotations = [(media::ANNOTATION_CREATED.into(), gate.created.clone())].into();
        let index = gate.index.as_ref().map(LayerIndex::descriptor);

        let statement = Statement::new(image.digest(), Gate::PREDICATE, gate);
        let mut blobs = vec![store_json(local.store(), media::IN_TOTO, &statement)?];
        blobs.extend(index);
        let evidence = Evidence::new(local.store(), image, media::GATE, &blobs, &annotations)?;
        let evidence = evidence.manifest;

        // The signature goes first everywhere, so that a failure is never in sight without it.
        let mut manifests = self.keys.sign(local, &evidence)?;
        local.put_manifest(&evidence, None)?;
        local.keep_without_layers(&history.image)?;
        manifests.push(evidence.clone());
        if passed {
            manifests.extend(self.keys.sign(local, image)?);
        }
        for manifest in &manifests {
            machine.places.attach(manifest, self.image)?;
        }
        if matches!(
            self.image,
            Reference::OciArchive(..) | Reference::DockerArchive(..)
        ) {
            progress::note(
                "note: the gate is in the store; `copy` the archive to get one that holds it",
            );
        }

        let file = GateFile::new(statement, evidence.digest());
        let platform = history.image.image.platform();
        if let Some(path) = self.record_file(platform) {
            let json = serde_json::json!(file);
            Output::at(&path)?.write(format!("{json:#}\n").as_bytes())?;
        }
        Ok(Recording {
            image: image.digest(),
            digest: evidence.digest(),
            gate: file.predicate,
            overruled: if passed {
                history.standing_failures().count()
            } else {
                0
            },
        })
    }
}

/// Says whether the user's command passed.
fn exec(script: &str, opened: &Opened, exact: &Reference, candidate: &Candidate) -> Result<bool> {
    let status = Command::new("/bin/sh")
        .args(["-c", script])
        .env("DUNNAGE_IMAGE", exact.to_string())
        .env("DUNNAGE_DIGEST", opened.image.digest().to_string())
        .env("DUNNAGE_PLATFORM", opened.image.platform().to_string())
        .env("DUNNAGE_VERSION", candidate.version.unwrap_or_default())
        .stdout(std::io::stderr())
        .status();
    Ok(status.or_failed("cannot run --exec")?.success())
}

/// An error here must not lose the outcomes of the tests, so it only leaves the host unknown.
fn host_of_tests(machine: &Machine) -> Option<Host> {
    match machine.places.engine_in_use() {
        Some(engine) => host::of_engine(engine).ok(),
        None => Some(host::this_machine()),
    }
}

/// `--record` replaces only an earlier record, and so never a run, a key or a recipe.
fn require_replaceable(file: &Path) -> Result<()> {
    Output::at(file)?;
    let holds_something = file.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
    if !holds_something || matches!(Recorded::read(file), Ok(Recorded::Gate(_))) {
        return Ok(());
    }
    let error = bad_input!("{} is there already, and is no gate record", file.display());
    Err(error.hint("give --record another file"))
}
