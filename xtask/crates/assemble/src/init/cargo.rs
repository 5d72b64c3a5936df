//! Finds the program of a Cargo workspace.

use std::process::Command;

use cargo_metadata::{Metadata, Package, Target};
use dunnage_recipe::Project;
use dunnage_steps::process;
use dunnage_steps::step::cargo_metadata;
use dunnage_store::{Result, bad_input};

use super::program::{Program, Tool};
use super::setting;

pub(super) fn program(project: &Project, entrypoint: Option<&str>) -> Result<Program> {
    let metadata = cargo_metadata(&project.root().join("Cargo.toml"))?;
    if metadata.workspace_root != project.root() {
        let error = bad_input!("this is a member of a workspace");
        return Err(error.hint(format!("run this in {}", metadata.workspace_root)));
    }
    if !metadata.workspace_root.join("Cargo.lock").exists() {
        let mut cargo = Command::new("cargo");
        process::output(cargo.arg("generate-lockfile").current_dir(project.root()))?;
    }

    let (package, target) = main_program(&metadata, entrypoint)?;
    let sources = if builds_native_library(&metadata) {
        // Any other source may be the library's.
        vec![project.name_of(target.src_path.as_std_path())?]
    } else {
        vec![
            "**/*.rs".into(),
            "**/Cargo.toml".into(),
            "Cargo.lock".into(),
        ]
    };
    Ok(Program {
        name: target.name.clone(),
        tool: Tool::Cargo,
        settings: setting("package", &package.name),
        sources,
        embedded: Vec::new(),
    })
}

/// The one with the entrypoint's name, or else one that `cargo run` would take, or else the first.
fn main_program<'a>(
    metadata: &'a Metadata,
    entrypoint: Option<&str>,
) -> Result<(&'a Package, &'a Target)> {
    let mut programs = Vec::new();
    for package in metadata.workspace_default_packages() {
        for target in package.targets.iter().filter(|target| target.is_bin()) {
            programs.push((package, target));
        }
    }

    let best = programs.into_iter().min_by_key(|(package, target)| {
        let is_entrypoint = entrypoint == Some(&target.name);
        let is_default = package.default_run.as_deref().unwrap_or(&package.name) == target.name;
        (!is_entrypoint, !is_default)
    });
    best.ok_or_else(|| bad_input!("Cargo.toml has no program"))
}

fn builds_native_library(metadata: &Metadata) -> bool {
    let packages = metadata.workspace_packages();
    let mut targets = packages.iter().flat_map(|package| &package.targets);
    targets.any(|target| target.is_cdylib() || target.is_dylib() || target.is_staticlib())
}
