//! Asks a pinned micromamba which packages answer some specifications. A solver is far too heavy to
//! link into every first build.

use std::path::Path;
use std::process::{Command, Output};

use dunnage_recipe::pins::{PackageSet, PinnedPackage, Pins};
use dunnage_recipe::{Processor, urls};
use dunnage_store::{Context, Error, Fault, Result, progress};
use serde::Deserialize;
use serde_json::Value;

use super::PinnedPackages;
use crate::{BuildContext, conda_package};

const CHANNEL: &str = "conda-forge";

/// A package in micromamba's answer.
#[derive(Deserialize)]
struct Solved {
    #[serde(rename = "fn")]
    file: String,
    subdir: String,
    size: u64,
    sha256: String,
}

pub(super) fn solve(
    specs: &[String],
    dependencies: bool,
    processor: Processor,
    context: BuildContext,
) -> Result<PinnedPackages> {
    let pins = Pins::built_in().packages_for(&[PackageSet::BuiltIn("@micromamba".into())])?;
    let printed = context
        .store()
        .with_work_folder("solver", |prefix, intact| {
            if !intact {
                conda_package::install_all(&pins, context, prefix)?;
            }
            let _spinner = progress::waiting(&format!("solving {}", specs.join(", ")));
            let mut micromamba = dry_run(prefix, processor, context.conda_mirror);
            if !dependencies {
                micromamba.arg("--no-deps");
            }
            Ok(micromamba.arg("--").args(specs).output())
        })?;
    let printed = printed.or_failed("cannot run the solver")?;

    let answer: Value = serde_json::from_slice(&printed.stdout).unwrap_or_default();
    if !printed.status.success() {
        let specs = specs.join(", ");
        let subdir = processor.conda_subdir();
        let subject = format!("cannot pin {specs} from {CHANNEL} for {subdir}");
        return Err(failure(&printed, &answer).within(subject));
    }
    let mut solved =
        Vec::<Solved>::deserialize(&answer["actions"]["LINK"]).or_failed("the solver's answer")?;
    solved.sort_by(|a, b| a.file.cmp(&b.file));

    let mut packages = Vec::new();
    for package in solved {
        let pinned = PinnedPackage {
            channel: CHANNEL.into(),
            subdir: package.subdir,
            size: package.size,
            sha256: package.sha256,
        };
        packages.push((pinned.key(&package.file), pinned));
    }
    Ok(packages)
}

fn dry_run(prefix: &Path, processor: Processor, mirror: Option<&str>) -> Command {
    let mut micromamba = Command::new(prefix.join("bin/micromamba"));
    micromamba
        .args(["create", "--dry-run", "--json", "--name=pins"])
        .args([
            "--platform",
            processor.conda_subdir(),
            "--override-channels",
        ])
        .args(["--channel", CHANNEL, "--root-prefix"])
        .arg(prefix.join("root"));
    if let Some(mirror) = mirror {
        micromamba.arg(format!("--channel-alias={mirror}"));
    }
    // The answer must suit every build host, not only this one.
    micromamba
        .env("CONDA_OVERRIDE_GLIBC", "2.28")
        .env("CONDA_OVERRIDE_CUDA", "")
        .env("CONDA_OVERRIDE_ARCHSPEC", processor.machine());
    micromamba
}

fn failure(printed: &Output, answer: &Value) -> Error {
    let complaint = String::from_utf8_lossy(&printed.stderr);
    let logged = answer["log_history"][0]["message"].as_str();
    let fault = if answer["solver_problems"].is_array() {
        Fault::Input
    } else {
        Fault::Environment
    };
    Error::new(fault, urls::redact(logged.unwrap_or(&complaint)))
}
