//! `[python.NAME]`, on wheels that the tests make and serve.

mod built;
mod damage;
mod index;
mod installing;
mod starting;
mod streams;

use std::fs;

use crate::support::{APP_IMAGE, Project, repository};
use index::{Index, Wheel};

const BUILD: &str = "VERSION=1 dunnage image --arch cpu";
/// The peer, on the Python 3.12 that is among the peers too.
const UV: &str = "UV_PYTHON=$(command -v python3) uv --quiet --no-cache --no-python-downloads";
const SITE: &str = "opt/venv/lib/python3.12/site-packages";

/// An empty project that has the example's pins, so that nothing is solved.
fn pinned_project() -> Project {
    let project = Project::with_toolchains();
    let pins = "checksums/linux-64.toml";
    let example = repository().join("examples/python-service");
    project.write(pins, fs::read(example.join(pins)).unwrap());
    project
}

/// An image that holds only the environment of `lock`. `more` goes into the step's table.
fn environment_of(lock: &str, more: &str) -> Project {
    let project = pinned_project();
    project.write("images/app.toml", APP_IMAGE);
    let files = "[[files]]\nstep = 'env'\nto = '/'";
    let step = format!("[python.env]\nlock = '{lock}'\npython = '3.12'\n{more}");
    project.write("payloads/app.toml", format!("{files}\n{step}\n"));
    project
}

fn from_pylock(index: &Index, wheels: &[Wheel]) -> Project {
    let project = environment_of("pylock.toml", "");
    project.write("pylock.toml", index.pylock(wheels));
    project
}

/// Builds the image, and unpacks it to `../bundle/rootfs`.
fn unpack(project: &Project) {
    project.sh(&format!(
        "rm -rf ../layout ../bundle
        {BUILD} --to oci:../layout:it
        umoci unpack --rootless --image ../layout:it ../bundle"
    ));
}

fn installed_packages(project: &Project) -> String {
    unpack(project);
    project.sh(&format!(
        "cd ../bundle/rootfs/{SITE}; echo *.dist-info | sed 's/.dist-info//g'"
    ))
}
