//! A step's toolchain: the pinned packages that it runs on.

use std::os::unix::fs::symlink;
use std::path::Path;

use dunnage_inspect::Target;
use dunnage_recipe::pins::{PackageSet, Pin};
use dunnage_recipe::{Processor, StepRecipe, Table};
use dunnage_store::{Context, Digest, FixedFolder, Result, failed};

use super::cross;
use crate::{BuildContext, conda_package};

/// The packages that a step needs for `targets`, in an image for `processor`.
pub(super) fn sets_for(
    step: &StepRecipe,
    targets: &[Target],
    processor: Processor,
) -> Vec<PackageSet> {
    let has_nvidia = targets.iter().any(|target| matches!(target, Target::Sm(_)));
    let python;
    let of_kind: &[&str] = match step.table {
        Table::Python(table) => {
            python = format!("python={}", table.python);
            &["@uv", &python]
        }
        Table::Conda(conda) => {
            let packages = conda.packages.iter().map(String::as_str);
            let sets = PackageSet::group(packages, conda.dependencies).into_iter();
            return sets.map(|set| set.built_for(processor)).collect();
        }
        Table::Cargo(_) if targets.contains(&Target::Metal) => &["@cc", "@rust", "@rust-macos"],
        Table::Cargo(_) => &["@cc", "@rust"],
        Table::Go(go) if go.cgo => &["@cc", "@go"],
        Table::Go(_) => &["@go"],
        Table::Kernels(_) if has_nvidia => &["@clang", "@ptxas"],
        Table::Kernels(_) => &["@clang"],
        Table::Debian(_) => &[],
        Table::Command(_) => &["@cc"],
        Table::Dockerfile(_) | Table::Source(_) => &[],
    };

    let mut wanted = of_kind.to_vec();
    if let Some(shared) = step.shared() {
        if shared.toolchain.iter().any(|spec| is_of_uv(spec)) {
            wanted.retain(|set| *set != "@uv");
        }
        wanted.extend(shared.toolchain.iter().map(String::as_str));
    }
    if cross::processor_of(step, processor) == Processor::Arm64 {
        wanted = cross::sets(wanted);
    }
    PackageSet::group(wanted, true)
}

/// A project may insist on its own version.
fn is_of_uv(spec: &str) -> bool {
    spec.split([' ', '=', '<', '>', '~', '!']).next() == Some("uv")
}

/// The packages that a step can need in an image for `processor`, or for macOS.
pub(crate) fn sets_for_any_target(step: &StepRecipe, processor: Processor) -> Vec<PackageSet> {
    // Every NVIDIA target needs the same packages, and AMD's and the CPU need no others.
    let mut sets = sets_for(step, &[Target::Sm(90)], processor);
    if step.payload_arch.any_of(&[Target::Metal]) {
        sets.extend(sets_for(step, &[Target::Metal], Processor::Amd64));
    }
    sets
}

/// Returns the prefix that holds the packages, and unpacks them unless they are there untouched.
pub(super) fn install(context: BuildContext, pins: &[Pin]) -> Result<FixedFolder> {
    let can_run_them = cfg!(all(target_os = "linux", target_arch = "x86_64"));
    if !pins.is_empty() && !can_run_them {
        return Err(failed!("the pinned toolchains run on x86-64 Linux only")
            .hint("build in Dockerfiles/builder"));
    }

    let digests: Vec<_> = pins.iter().map(|pin| pin.content.digest).collect();
    let name = format!("tools-{}", Digest::of_value(&digests).short());
    context.store().fixed_folder(&name, |prefix| {
        conda_package::install_all(pins, context, prefix)?;
        link_nvvm(prefix)?;
        cross::link_cuda_target(prefix)
    })
}

/// nvcc looks for `nvvm` beside its headers. The package that makes this link would bring gcc.
fn link_nvvm(prefix: &Path) -> Result<()> {
    let link = prefix.join("targets/x86_64-linux/nvvm");
    if prefix.join("nvvm").exists() && !link.exists() {
        symlink("../../nvvm", &link).or_failed(link.display())?;
    }
    Ok(())
}
