//! Writes the pins.

use std::collections::BTreeSet;
use std::process::Command;

use dunnage_store::{Context, Digest, Error, Fault, Result, bad_input, disk, progress};
use serde::Deserialize;

use crate::BuildContext;
use crate::step;
use dunnage_recipe::Project;
use dunnage_recipe::Table;
use dunnage_recipe::pins::{Checksum, FORMAT, LOCK_FILE, PinnedPackage, Pins, Request};

const CHANNEL: &str = "conda-forge";

/// Pins what the project's recipes need and drops what they do not. A pin that is there stays, unless `update`.
pub fn lock(project: &Project, context: BuildContext, update: bool) -> Result<Pins> {
    let old = if update {
        Pins::default()
    } else {
        Pins::load(project)?
    };
    let mut pins = Pins {
        format: FORMAT,
        ..Pins::default()
    };
    let (mut requests, mut images) = (BTreeSet::new(), Vec::new());
    for name in project.recipe_names() {
        let recipe = project.recipe(Some(&name))?;
        images.extend(recipe.image.base()?);
        for step in recipe.steps()?.values() {
            requests.extend(step::all_requests(step));
            match step.table {
                Table::Dockerfile(table) => images.extend(
                    table
                        .images
                        .values()
                        .map(|image| image.parse())
                        .collect::<Result<Vec<_>>>()?,
                ),
                Table::Source(dunnage_recipe::Source {
                    url: Some(url),
                    sha256,
                    ..
                }) => {
                    let pinned = pin_archive(url, sha256.as_deref(), &old, context)
                        .map_err(|error| error.within(step.heading()))?;
                    pins.archives.insert(url.clone(), pinned);
                }
                _ => {}
            }
        }
    }
    for reference in images {
        let open = || {
            context
                .fetcher
                .open(&reference.relative_to(project.root()))
                .map(|opened| opened.image.digest())
        };
        pins.images.insert(
            reference.to_string(),
            old.image(&reference)
                .map(|pinned| pinned.digest)
                .or_else(|_| open())?,
        );
    }
    for request in requests {
        let key = request.key();
        let known = [old.clone(), Pins::built_in()]
            .into_iter()
            .find(|known| known.packages_for(std::slice::from_ref(&request)).is_ok());
        let packages = match (known, &request) {
            (Some(known), _) => known.sets[&key]
                .iter()
                .map(|file| (file.clone(), known.packages[file].clone()))
                .collect(),
            (
                None,
                Request::Solved {
                    specs,
                    dependencies,
                },
            ) => solve(specs, *dependencies, context)?,
            (None, Request::BuiltIn(_)) => {
                let sets: Vec<_> = Pins::built_in().sets.into_keys().collect();
                return Err(bad_input!("there is no built-in set `{key}`")
                    .hint(format!("there are {}", sets.join(", "))));
            }
        };
        pins.sets
            .insert(key, packages.iter().map(|(file, _)| file.clone()).collect());
        pins.packages.extend(packages);
    }
    let text = format!(
        "# Written by `dunnage lock`.\n{}",
        toml::to_string_pretty(&pins).or_failed(LOCK_FILE)?
    );
    disk::replace(&project.root().join(LOCK_FILE), text.as_bytes())?;
    Ok(pins)
}

fn pin_archive(
    url: &str,
    declared: Option<&str>,
    old: &Pins,
    context: BuildContext,
) -> Result<Checksum> {
    let content = match old.archive(url, declared) {
        Ok(content) => content,
        Err(_) => context.store().put_stream(
            context
                .fetcher
                .download(url, None, dunnage_store::path::file_name(url))?,
            None,
        )?,
    };
    match declared.map(Digest::from_hex).transpose()? {
        Some(declared) if declared != content.digest => Err(bad_input!(
            "digest mismatch: the recipe says {declared}, and the download is {}",
            content.digest
        )
        .hint("find out why before you change the recipe")),
        _ => Ok(Checksum {
            size: content.size,
            sha256: content.digest.hex(),
        }),
    }
}

/// Asks a pinned micromamba, since a solver is far too heavy to link into every first build.
fn solve(
    specs: &[String],
    dependencies: bool,
    context: BuildContext,
) -> Result<Vec<(String, PinnedPackage)>> {
    #[derive(Deserialize)]
    struct Record {
        r#fn: String,
        subdir: String,
        size: u64,
        sha256: String,
    }
    let solver = Pins::built_in().packages_for(&[Request::BuiltIn("@micromamba".into())])?;
    let printed = context
        .store()
        .with_work_folder("solver", |folder, intact| {
            if !intact {
                crate::conda_package::install_all(&solver, context, folder)?;
            }
            let _spinner = progress::waiting(&format!("solving {}", specs.join(", ")));
            let mut micromamba = Command::new(folder.join("bin/micromamba"));
            micromamba.args([
                "create",
                "--dry-run",
                "--json",
                "--name=pins",
                "--platform=linux-64",
                "--override-channels",
            ]);
            micromamba
                .args(["--channel", CHANNEL, "--root-prefix"])
                .arg(folder.join("root"));
            micromamba.args(
                context
                    .conda_mirror
                    .map(|mirror| format!("--channel-alias={mirror}")),
            );
            // The answer must suit every build host, not this one.
            micromamba
                .env("CONDA_OVERRIDE_GLIBC", "2.28")
                .env("CONDA_OVERRIDE_CUDA", "")
                .env("CONDA_OVERRIDE_ARCHSPEC", "x86_64");
            Ok(micromamba
                .args((!dependencies).then_some("--no-deps"))
                .arg("--")
                .args(specs)
                .output())
        })?;
    let printed = printed.or_failed("cannot run the solver")?;
    let answer: serde_json::Value = serde_json::from_slice(&printed.stdout).unwrap_or_default();
    if !printed.status.success() {
        let complaint = String::from_utf8_lossy(&printed.stderr);
        let cause = answer["log_history"][0]["message"]
            .as_str()
            .unwrap_or(&complaint);
        let fault = if answer["solver_problems"].is_array() {
            Fault::Input
        } else {
            Fault::Environment
        };
        return Err(Error::new(
            fault,
            format!("cannot pin {} from {CHANNEL}: {cause}", specs.join(", ")),
        ));
    }
    let mut records =
        Vec::<Record>::deserialize(&answer["actions"]["LINK"]).or_failed("the solver's answer")?;
    records.sort_by(|a, b| a.r#fn.cmp(&b.r#fn));
    let pinned = |Record {
                      r#fn,
                      subdir,
                      size,
                      sha256,
                  }| {
        (
            r#fn,
            PinnedPackage {
                channel: CHANNEL.into(),
                subdir,
                size,
                sha256,
            },
        )
    };
    Ok(records.into_iter().map(pinned).collect())
}
