//! Steps for linux/arm64. They run on x86-64, where `cc` and `c++` then compile for the image, and
//! `build-cc` and `build-c++` for the programs that the build itself runs.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::Path;

use dunnage_recipe::{Processor, Recipe, StepRecipe, Table};
use dunnage_store::{Context, Result, bad_input, disk};

pub(super) const RUST_TARGET: &str = "aarch64-unknown-linux-gnu";

const CMAKE_FILE: &str = "toolchain.cmake";
const CMAKE_SETTINGS: &str = "set(CMAKE_SYSTEM_NAME Linux)\nset(CMAKE_SYSTEM_PROCESSOR aarch64)\n";

/// What tells each build tool that it is cross-compiling.
const VARIABLES: [(&str, &str); 10] = [
    // Autoconf.
    ("build_alias", "x86_64-linux-gnu"),
    ("host_alias", "aarch64-linux-gnu"),
    ("CC_FOR_BUILD", "build-cc"),
    ("CXX_FOR_BUILD", "build-c++"),
    // Cargo and the `cc` crate, to which the host is the machine that builds.
    ("CARGO_BUILD_TARGET", RUST_TARGET),
    ("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "build-cc"),
    ("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "cc"),
    ("HOST_CC", "build-cc"),
    ("HOST_CXX", "build-c++"),
    ("GOARCH", "arm64"),
];

/// What the compilers of a step make programs for. GPU code, sources and bytecode are the same on
/// every platform, so the steps that make them are shared.
pub(super) fn processor_of(step: &StepRecipe, image: Processor) -> Processor {
    match step.table {
        Table::Cargo(_) | Table::Go(_) | Table::Command(_) => image,
        _ => Processor::Amd64,
    }
}

/// Refuses to compile for a Linux that there is no toolchain for.
pub(super) fn require_toolchain(step: &StepRecipe, recipe: &Recipe) -> Result<()> {
    let platform = recipe.platform_or_default();
    let is_compiled = matches!(step.table, Table::Cargo(_) | Table::Go(_));
    let has_toolchain = platform.architecture == recipe.processor().architecture();
    if !is_compiled || has_toolchain || platform.os != "linux" {
        return Ok(());
    }
    let error = bad_input!("it compiles for linux/amd64 and linux/arm64, not {platform}");
    Err(error.hint("build the program in a `dockerfile` step"))
}

/// The sets of a toolchain that stand in for those `wanted` on x86-64.
pub(super) fn sets(wanted: Vec<&str>) -> Vec<&str> {
    let mut sets = Vec::new();
    for set in wanted {
        match set {
            "@cc" => sets.extend(["@cc", "@cc-arm64"]),
            "@rust" => sets.push("@rust-arm64"),
            other => sets.push(other),
        }
    }
    sets
}

/// nvcc turns to `targets/aarch64-linux` when `c++` compiles for arm64. CUDA's headers and tools are
/// the same for every processor. Its libraries are not, and come with conda's packages for `sbsa`.
pub(super) fn link_cuda_target(prefix: &Path) -> Result<()> {
    let target = prefix.join("targets/aarch64-linux");
    let is_cross_toolchain = prefix.join("aarch64-conda-linux-gnu").exists();
    if !is_cross_toolchain || !prefix.join("nvvm").exists() || target.exists() {
        return Ok(());
    }
    disk::make_folder(&target)?;
    let links = [
        ("bin", "x86_64-linux"),
        ("include", "x86_64-linux"),
        ("nvvm", "x86_64-linux"),
        ("lib", "sbsa-linux"),
    ];
    for (name, from) in links {
        symlink(format!("../{from}/{name}"), target.join(name)).or_failed(target.display())?;
    }
    Ok(())
}

/// Writes into `bin` the file that [`variables`] names.
pub(super) fn write_settings(bin: &Path, processor: Processor) -> Result<()> {
    match processor {
        Processor::Amd64 => Ok(()),
        Processor::Arm64 => disk::replace(&bin.join(CMAKE_FILE), CMAKE_SETTINGS.as_bytes()),
    }
}

pub(super) fn variables(bin: &Path, processor: Processor) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![("DUNNAGE_PROCESSOR", processor.architecture().into())];
    if processor == Processor::Arm64 {
        variables.extend(VARIABLES.map(|(name, value)| (name, value.into())));
        variables.push(("CMAKE_TOOLCHAIN_FILE", bin.join(CMAKE_FILE).into()));
    }
    variables
}
