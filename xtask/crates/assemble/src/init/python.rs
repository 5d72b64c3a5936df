//! Recipes for a Python project: the interpreter, the environment of `uv.lock`, and the sources.

use std::fs;

use dunnage_recipe::Project;
use dunnage_steps::step::python_satisfies;
use dunnage_store::{Context, Result, bad_input, disk, progress};
use serde::Deserialize;

use super::{Draft, quoted, setting, simple_name};

const MANIFEST: &str = "pyproject.toml";
/// Where the project does not choose, the first of these that it allows is taken.
const PYTHON_VERSIONS: [&str; 5] = ["3.12", "3.13", "3.14", "3.11", "3.10"];

#[derive(Deserialize)]
struct Manifest {
    project: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Metadata {
    name: String,
    #[serde(default)]
    requires_python: String,
    #[serde(default)]
    scripts: toml::Table,
}

/// An entry of `[project.scripts]`.
struct Script<'a> {
    name: &'a str,
    module: &'a str,
    function: &'a str,
}

pub(super) fn draft(project: &Project) -> Result<Draft> {
    let text = fs::read_to_string(project.root().join(MANIFEST)).or_bad_input(MANIFEST)?;
    let manifest: Manifest = toml::from_str(&text).or_bad_input(MANIFEST)?;
    let metadata = manifest.project;
    if !project.root().join("uv.lock").exists() {
        return Err(bad_input!("there is no uv.lock").hint("run `uv lock`, and commit that file"));
    }
    let script = Script::main_of(&metadata)?;
    progress::note(format!("found the script {}", script.name));

    let version = python_version(project, &metadata)?;
    let image = include_str!("python/image.toml").replace("{call}", &quoted(&script.call()));
    let python = include_str!("python/python.toml").replace("{python}", &version);
    let packages = include_str!("python/packages.toml").replace("{python}", &version);
    let glibc = include_str!("glibc.toml").to_owned() + include_str!("python/glibc.toml");
    Ok(Draft {
        name: simple_name(&metadata.name),
        image,
        payloads: vec![
            ("glibc".into(), glibc),
            ("python".into(), python),
            ("packages".into(), packages),
            ("app".into(), application(project, script.module)?),
        ],
    })
}

impl<'a> Script<'a> {
    /// The one with the project's name, or else the first.
    fn main_of(metadata: &'a Metadata) -> Result<Self> {
        let is_other = |name: &str| simple_name(name) != simple_name(&metadata.name);
        let best = metadata
            .scripts
            .iter()
            .min_by_key(|(name, _)| is_other(name));
        let Some((name, target)) = best else {
            let error = bad_input!("{MANIFEST} has no [project.scripts]");
            return Err(error.hint(r#"add one, such as serve = "my_package.server:main""#));
        };
        let Some((module, function)) = target.as_str().and_then(|it| it.split_once(':')) else {
            return Err(bad_input!("the script `{name}` is not MODULE:FUNCTION"));
        };
        Ok(Self {
            name,
            module: module.trim(),
            function: function.split('[').next().unwrap_or(function).trim(),
        })
    }

    /// What the script of an installer would do, on one line.
    fn call(&self) -> String {
        let Self {
            name,
            module,
            function,
        } = self;
        let imported = function.split('.').next().unwrap_or(function);
        format!(
            "import sys; sys.argv[0] = '{name}'; \
             from {module} import {imported}; sys.exit({function}())"
        )
    }
}

fn python_version(project: &Project, metadata: &Metadata) -> Result<String> {
    if let Some(chosen) = disk::read_if_present(&project.root().join(".python-version"))? {
        let chosen = String::from_utf8_lossy(&chosen);
        let mut words = chosen.split(|c: char| !c.is_ascii_digit() && c != '.');
        if let Some(version) = words.find(|word| word.starts_with("3.")) {
            return Ok(version.into());
        }
    }
    for version in PYTHON_VERSIONS {
        // The solver takes the latest patch.
        if python_satisfies(&format!("{version}.99"), &metadata.requires_python)? {
            return Ok(version.into());
        }
    }
    let error = bad_input!("cannot choose a Python for {}", metadata.requires_python);
    Err(error.hint("write the version in .python-version"))
}

/// The payload that puts the sources of `module` in /app.
fn application(project: &Project, module: &str) -> Result<String> {
    let top = module.split('.').next().unwrap_or(module);
    let has = |name: String| project.root().join(name).exists();
    let (from, to) = if has(format!("src/{top}")) || has(format!("src/{top}.py")) {
        ("src", "/app".into())
    } else if project.root().join(top).is_dir() {
        (top, format!("/app/{top}"))
    } else if has(format!("{top}.py")) {
        ("*.py", "/app".into())
    } else {
        let error = bad_input!("the module `{top}` is neither in src/ nor beside {MANIFEST}");
        return Err(error.hint("write the recipes by hand, as docs/python.md shows"));
    };

    let mut recipe = String::from("[[files]]\n");
    recipe += &setting("from", from);
    recipe += &setting("to", &to);
    recipe += "exclude = [\"**/__pycache__\", \"*.egg-info\"]\n";
    Ok(recipe)
}
