//! `[python.NAME]`: a virtual environment, from a lock.
//!
//! Each wheel is unpacked straight into the store and compiled by itself, and both results are
//! remembered. So a changed lock costs only the wheels that changed.

mod bytecode;
mod environment;
mod inputs;
mod install;
mod markers;
mod netrc;
mod pylock;
mod requirements;
mod select;
mod tags;
mod unzip;
mod uv;
mod wheel;

use dunnage_inspect::Target;
use dunnage_recipe::pins::Pin;
use dunnage_recipe::{Processor, PythonTable};
use dunnage_store::{Digest, Result, bad_input, path};

pub use markers::satisfies;

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder};
use crate::Package;
use install::Layout;

const DEFAULT_PREFIX: &str = "/opt/venv";
/// That of the built-in set `@glibc`.
const DEFAULT_GLIBC: &str = "2.34";

struct Install {
    table: PythonTable,
    /// The lock's path in the project.
    lock: String,
    platform: Platform,
    layout: Layout,
    /// The package of the Python that compiles the bytecode.
    compiler: Digest,
    project: Option<inputs::OwnPackage>,
}

/// What the wheels must run on.
struct Platform {
    /// Such as `3.12.7`.
    python: String,
    python_minor: u32,
    glibc_minor: u32,
    processor: Processor,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LockFormat {
    Uv,
    Pylock,
    Requirements,
}

impl LockFormat {
    fn of(lock: &str) -> Self {
        match path::file_name(lock) {
            "uv.lock" => Self::Uv,
            name if name.ends_with(".toml") => Self::Pylock,
            _ => Self::Requirements,
        }
    }
}

pub(super) fn derive(
    planner: &Planner,
    table: &PythonTable,
    targets: &[Target],
    toolchain: &[Pin],
) -> Result<Derived> {
    if targets.contains(&Target::Metal) {
        let error = bad_input!("wheels are installed for Linux only");
        return Err(error.hint(r#"set arch = ["cpu", "sm_*", "gfx*"]"#));
    }
    let lock = path::normalize(&table.lock)?;
    require_keys_fit(table, LockFormat::of(&lock))?;

    let Some(python) = toolchain.iter().find(|pin| pin.name == "python") else {
        return Err(bad_input!("no Python is pinned").hint("run `dunnage lock --update`"));
    };
    let platform = Platform {
        python: python.version.clone(),
        python_minor: minor_of(&python.version)?,
        glibc_minor: minor_of(table.glibc.as_deref().unwrap_or(DEFAULT_GLIBC))?,
        processor: planner.recipe.processor(),
    };
    let python_name = format!("python3.{}", platform.python_minor);
    let default_interpreter = format!("/opt/python/bin/{python_name}");
    let layout = Layout {
        prefix: table.prefix.as_deref().unwrap_or(DEFAULT_PREFIX).into(),
        interpreter: table.interpreter.clone().unwrap_or(default_interpreter),
        python_name,
    };

    let inputs = inputs::find(planner, &lock, table.package.as_deref())?;
    let install = Install {
        table: table.clone(),
        lock,
        platform,
        layout,
        compiler: python.content.digest,
        project: inputs.project,
    };
    let mut derived = Derived::new(inputs.files, install);
    if planner.recipe.processor() != Processor::Amd64 {
        derived = derived.with_setting("processor", planner.recipe.processor().machine());
    }
    for (manifest, declared) in inputs.manifests {
        derived = derived.with_setting(&format!("dependencies in {manifest}"), declared);
    }
    Ok(derived)
}

fn require_keys_fit(table: &PythonTable, format: LockFormat) -> Result<()> {
    if table.package.is_some() && format != LockFormat::Uv {
        return Err(bad_input!("`package` goes with uv.lock only"));
    }
    let chooses = !table.extras.is_empty() || !table.groups.is_empty();
    if chooses && format == LockFormat::Requirements {
        let error = bad_input!("a requirements file has no `extras` or `groups`");
        return Err(error.hint("choose them when you write that file"));
    }
    Ok(())
}

fn minor_of(version: &str) -> Result<u32> {
    let minor = version.split('.').nth(1).and_then(|it| it.parse().ok());
    minor.ok_or_else(|| bad_input!("`{version}` is not a version"))
}

/// The one spelling of the name of a package, an extra or a group.
fn normalize_name(name: &str) -> String {
    let words = name.split(['-', '_', '.']).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_lowercase()
}

impl Action for Install {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let store = work.context.store();
        let wheels = select::wheels(self, work)?;

        let mut installed = Vec::new();
        for unpacked in wheel::unpack_all(work.context, wheels)? {
            let one = install::install(store, &self.layout, &unpacked);
            installed.push(one.map_err(|error| error.within(&unpacked.name.file))?);
        }
        bytecode::add(work, self, &mut installed)?;

        let (files, packages) = environment::join(store, self, installed)?;
        work.deliver_stored(files);
        Ok(packages)
    }

    /// It must wait for the steps that build its wheels.
    fn compiles(&self) -> bool {
        !self.table.uses.is_empty()
    }

    /// It only installs, from this machine's store.
    fn runs_on_builder(&self) -> bool {
        false
    }

    fn runs_in_sandbox(&self) -> bool {
        true
    }
}
