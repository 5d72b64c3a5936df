//! Recipes for a Python project: the interpreter, the environment of `uv.lock`, and the sources.

use std::fs;

use dunnage_recipe::Project;
use dunnage_steps::step::python_satisfies;
use dunnage_store::{Context, Result, bad_input, disk, progress, text};
use serde::Deserialize;

use super::{Draft, quoted, setting, simple_name};

const MANIFEST: &str = "pyproject.toml";
/// Where the project does not choose, the first of these that it allows is taken.
const PYTHON_VERSIONS: [&str; 5] = ["3.12", "3.13", "3.14", "3.11", "3.10"];

#[derive(Deserialize)]
struct Manifest {
    project: Metadata,
    tool: Option<toml::Value>,
}

impl Manifest {
    /// The step's line that pins the uv which the project insists on, or nothing.
    fn own_uv(&self) -> Option<String> {
        let version = self
            .tool
            .as_ref()?
            .get("uv")?
            .get("required-version")?
            .as_str()?;
        let spec = format!("uv {}", version.replace(' ', ""));
        Some(format!("toolchain = [{}]\n", quoted(&spec)))
    }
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
    let own_uv = manifest.own_uv().unwrap_or_default();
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
    let packages = packages.replace("{uv}", &own_uv);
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
    let file = disk::read_if_present(&project.root().join(".python-version"))?;
    let file = text::decode(file.as_deref().unwrap_or_default());
    let lines = file.lines().filter(|it| !it.trim_start().starts_with('#'));
    let mut words = lines.flat_map(|it| it.split(|c: char| !c.is_ascii_digit() && c != '.'));
    let choices = match words.find(|word| word.starts_with("3.")) {
        Some(chosen) => vec![chosen],
        None => PYTHON_VERSIONS.into(),
    };
    for version in choices {
        // The solver takes the latest patch.
        let latest = match version.matches('.').count() {
            1 => format!("{version}.99"),
            _ => version.into(),
        };
        if python_satisfies(&latest, &metadata.requires_python)? {
            return Ok(version.into());
        }
    }
    let error = bad_input!("cannot choose a Python for {}", metadata.requires_python);
    Err(error.hint("write a version that it allows in .python-version"))
}

/// The payload that puts the sources of `module` in /app.
fn application(project: &Project, module: &str) -> Result<String> {
    let top = module.split('.').next().unwrap_or(module);
    let has = |name: String| project.root().join(name).exists();
    if has(format!("src/{top}")) || has(format!("src/{top}.py")) {
        return Ok(rule_for_sources("src", "/app"));
    }

    let mut rules = Vec::new();
    if has(format!("{top}.py")) {
        rules.push(rule_for_sources("*.py", "/app"));
    } else if !project.root().join(top).is_dir() {
        let error = bad_input!("the module `{top}` is neither in src/ nor beside {MANIFEST}");
        return Err(error.hint("write the recipes by hand, as docs/python.md shows"));
    }
    for package in packages_beside_manifest(project, top)? {
        rules.push(rule_for_sources(&package, &format!("/app/{package}")));
    }
    Ok(rules.join("\n"))
}

/// The script's own, and the others that it may import.
fn packages_beside_manifest(project: &Project, own: &str) -> Result<Vec<String>> {
    const NO_PART_OF_A_SERVICE: [&str; 4] = ["docs", "examples", "test", "tests"];

    let mut packages = Vec::new();
    for child in fs::read_dir(project.root()).or_failed(MANIFEST)? {
        let child = child.or_failed(MANIFEST)?;
        let name = child.file_name().to_string_lossy().into_owned();
        let is_package = child.path().join("__init__.py").exists();
        let is_wanted = is_package && !NO_PART_OF_A_SERVICE.contains(&name.as_str());
        if is_wanted || (name == own && child.path().is_dir()) {
            packages.push(name);
        }
    }
    packages.sort();
    Ok(packages)
}

fn rule_for_sources(from: &str, to: &str) -> String {
    let mut rule = String::from("[[files]]\n");
    rule += &setting("from", from);
    rule += &setting("to", to);
    rule + "exclude = [\"**/__pycache__\", \"*.egg-info\"]\n"
}
