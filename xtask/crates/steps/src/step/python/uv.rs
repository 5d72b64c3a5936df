//! Has the pinned uv turn `uv.lock` or a requirements file into a `pylock.toml`.
//!
//! It runs in the project with the user's settings, so it knows their indexes, and calls a lock
//! stale exactly when `uv sync --locked` would.

use std::process::Command;

use dunnage_store::{Error, Fault, Result, disk, path};

use super::Install;
use crate::process;
use crate::step::WorkFolder;

/// Set for development, they would skip the check of the lock or change what is exported.
const IGNORED_VARIABLES: [&str; 5] = [
    "UV_FROZEN",
    "UV_LOCKED",
    "UV_MANAGED_PYTHON",
    "UV_PROJECT",
    "UV_DEV",
];

pub(super) fn export(install: &Install, work: &WorkFolder) -> Result<String> {
    let table = &install.table;
    let mut uv = command(install, work, &["export", "--locked"]);
    uv.args(["--no-emit-project", "--no-default-groups"]);
    uv.args(table.package.iter().map(|it| format!("--package={it}")));
    uv.args(table.extras.iter().map(|it| format!("--extra={it}")));
    uv.args(table.groups.iter().map(|it| format!("--group={it}")));

    let hint = "if the lock is stale, run `uv lock` and commit it; \
        otherwise check `python`, `extras` and `groups`";
    process::output(&mut uv).map_err(|error| of_input(error, hint))
}

/// Looks each of the `requirements` up in its index. Nothing is resolved or built.
pub(super) fn look_up(install: &Install, work: &WorkFolder, requirements: &str) -> Result<String> {
    let mut uv = command(install, work, &["pip", "compile", "-"]);
    let glibc = glibc_that_uv_knows(install.platform.glibc_minor);
    let machine = install.platform.processor.machine();
    uv.args(["--no-deps", "--no-build"])
        .arg(format!("--python-platform={machine}-manylinux_2_{glibc}"));

    let printed = process::output_with(&mut uv, requirements.as_bytes())
        .map_err(|error| of_input(error, super::select::NO_WHEEL_HINT))?;
    Ok(String::from_utf8_lossy(&printed).into_owned())
}

/// Rounded up, since the wheels that uv lists are held to the real version afterwards.
fn glibc_that_uv_knows(minor: u32) -> u32 {
    match minor {
        ..=28 => 28,
        later => later.clamp(31, 40),
    }
}

fn command(install: &Install, work: &WorkFolder, verb: &[&str]) -> Command {
    let folder = disk::host_path(work.project.root(), path::parent(&install.lock));
    let mut uv = Command::new(work.toolchain.join("bin/uv"));
    uv.current_dir(folder)
        .args(verb)
        .args(["--format=pylock.toml", "--no-header", "--color=never"])
        .args(["--no-python-downloads", "--python"])
        .arg(work.toolchain.join("bin/python3"))
        .arg("--cache-dir")
        .arg(work.path("tmp/uv"))
        // Asking the interpreter about itself must not write into the toolchain.
        .env("PYTHONDONTWRITEBYTECODE", "1");
    for name in IGNORED_VARIABLES {
        uv.env_remove(name);
    }
    uv
}

fn of_input(error: Error, hint: &str) -> Error {
    let hint = match error.message.contains("Required uv version") {
        true => r#"name that uv in the step, as in toolchain = ["uv=0.9"], and run `dunnage lock`"#,
        false => hint,
    };
    Error::new(Fault::Input, error.message).hint(hint)
}
