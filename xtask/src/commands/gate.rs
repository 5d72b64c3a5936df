use std::path::PathBuf;

use dunnage_oci::Reference;
use dunnage_release::Keys;
use dunnage_release::runs::{Rules, RunFile};
use dunnage_release::verbs::gate::{Claims, Gates, Gating, Recording, Tests, system_clock};
use dunnage_store::Result;
use serde_json::json;

use crate::context::Context;
use crate::options::{Declared, hinted};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "REF", value_parser = hinted::<Reference>)]
    image: Reference,
    /// A preflight run or a JUnit report of this image. TARGET is what it ran on, if it does not say
    #[arg(long, value_name = "[TARGET=]FILE", value_parser = hinted::<RunFile>)]
    run: Vec<RunFile>,
    /// Your own tests, as a shell command. It finds the image in $DUNNAGE_IMAGE, $DUNNAGE_DIGEST,
    /// $DUNNAGE_PLATFORM and $DUNNAGE_VERSION
    #[arg(long, value_name = "CMD")]
    exec: Option<String>,
    /// A model for the smoke test's prompts
    #[arg(long, value_name = "PATH", conflicts_with = "no_smoke")]
    model: Option<PathBuf>,
    /// Record the recipe's smoke test as not run
    #[arg(long)]
    no_smoke: bool,
    /// Gate the image although nothing ran on one of its GPU targets, and record that
    #[arg(long)]
    allow_untested: bool,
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
    /// Also write the record here, for committing. May hold {platform}
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Sign the record and the image with this private key
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let project = context.project_if_any()?;
        let rules = match self.run.is_empty() {
            true => Rules::default(),
            false => Rules::load(context.project_or_folder()?.root())?,
        };
        let gating = Gating {
            image: &self.image,
            project: project.as_ref(),
            rules: &rules,
            keys: &Keys::private(self.key.as_deref())?,
            claims: Claims {
                declared: self.declared.options()?,
                front: self.front.as_deref(),
                recipe: self.recipe.as_deref(),
                commit: self.commit.as_deref(),
                version: self.stamp.as_deref(),
            },
            tests: Tests {
                runs: &self.run,
                exec: self.exec.as_deref(),
                model: self.model.as_deref(),
                no_smoke: self.no_smoke,
                allow_untested: self.allow_untested,
            },
            record: self.record.as_deref(),
            clock: &system_clock,
        };
        let machine = context.machine_for_several_platforms()?;
        let Gates { each, index } = gating.run(machine, &context.platforms())?;

        let mut outputs = Vec::new();
        for (platform, checked) in each {
            let output = match checked {
                Ok(Ok(recording)) => output(&recording),
                Ok(Err(report)) => Output::rejected(&report, "gated"),
                Err(error) => {
                    Output::of_error(error).and(vec!["it was not gated".into()], json!({}))
                }
            };
            outputs.push((platform.to_string(), output));
        }
        let lines = index.iter().flat_map(|index| index.lines()).collect();
        let whole = index.map(|index| json!({"index": index.to_json()}));
        let whole = whole.unwrap_or_default();
        Ok(match <[_; 1]>::try_from(outputs) {
            Ok([(_, only)]) => only.and(lines, whole),
            Err(several) => Output::of_index(several, lines, whole),
        })
    }
}

fn output(recording: &Recording) -> Output {
    let Recording {
        image,
        digest,
        gate,
        overruled,
    } = recording;
    let mut lines = Vec::new();
    for (name, status) in &gate.checks {
        lines.push(format!("{:8} {name}", status.to_string()));
    }
    lines.extend(gate.tested().lines());
    if *overruled > 0 {
        lines.push(format!("it overrules {overruled} failed gate(s)"));
    }
    lines.push(match gate.passed() {
        true => format!("gated {image}"),
        false => format!("failed its gate: {image}"),
    });

    let json = json!({
        "digest": image,
        "gate": digest,
        "passed": gate.passed(),
        "checks": gate.checks,
        "tested": gate.tested(),
    });
    Output::lines(lines, json).passed_if(gate.passed())
}
