//! Finds the program that a Cargo or Go project makes.

use std::process::Command;

use dunnage_store::{Context, Result, bad_input, disk, path};

use super::quoted;
use dunnage_recipe::Project;
use dunnage_steps::process;
use dunnage_steps::step::cargo_metadata;

pub(super) struct Program {
    pub name: String,
    kind: &'static str,
    /// The lines of its step's table.
    keys: String,
}

impl Program {
    pub(super) fn find(project: &Project) -> Result<Option<Self>> {
        if project.root().join("Cargo.toml").exists() {
            Self::cargo(project).map(Some)
        } else if project.root().join("go.mod").exists() {
            Self::go(project).map(Some)
        } else {
            Ok(None)
        }
    }

    fn cargo(project: &Project) -> Result<Self> {
        let metadata = cargo_metadata(&project.root().join("Cargo.toml"))?;
        if metadata.workspace_root != project.root() {
            return Err(bad_input!("this is a member of a workspace")
                .hint(format!("run this in {}", metadata.workspace_root)));
        }
        if !metadata.workspace_root.join("Cargo.lock").exists() {
            process::output(
                Command::new("cargo")
                    .arg("generate-lockfile")
                    .current_dir(project.root()),
            )?;
        }
        let packages = metadata.workspace_default_packages();
        let programs = packages.iter().flat_map(|package| {
            package
                .targets
                .iter()
                .filter(|target| target.is_bin())
                .map(move |target| (package, target))
        });
        let is_main = |package: &cargo_metadata::Package, name: &str| {
            package.default_run.as_deref().unwrap_or(&package.name) == name
        };
        let (package, target) = programs
            .min_by_key(|(package, target)| !is_main(package, &target.name))
            .ok_or_else(|| bad_input!("Cargo.toml has no program"))?;
        Ok(Self {
            name: target.name.clone(),
            kind: "cargo",
            keys: format!("package = {}\n", quoted(&package.name)),
        })
    }

    fn go(project: &Project) -> Result<Self> {
        let is_source = |name: &str| {
            !path::file_name(name).starts_with(['.', '_'])
                && !["vendor", "testdata"].contains(&path::file_name(name))
        };
        let mut sources = Vec::new();
        for (name, file) in disk::walk(project.root(), &is_source)?
            .files()
            .filter(|(name, _)| name.ends_with(".go") && !name.ends_with("_test.go"))
        {
            let text = String::from_utf8_lossy(&std::fs::read(&file.path).or_bad_input(name)?)
                .into_owned();
            if !text.contains("//go:build ignore") {
                sources.push((path::parent(name).to_owned(), text));
            }
        }
        let has_line = |text: &str, start: &str| text.lines().any(|line| line.starts_with(start));
        let manifest =
            std::fs::read_to_string(project.root().join("go.mod")).or_bad_input("go.mod")?;
        let module = manifest
            .lines()
            .find(|line| line.starts_with("module"))
            .unwrap_or_default()
            .trim();
        let mains = sources
            .iter()
            .filter(|(_, text)| has_line(text, "func main()"))
            .map(|(folder, _)| folder);
        let folder = mains
            .min_by_key(|folder| {
                (
                    *folder != "/" && !module.ends_with(path::file_name(folder)),
                    path::names(folder).count(),
                )
            })
            .ok_or_else(|| bad_input!("the module has no `func main`"))?;
        let mut keys = format!(
            "package = {}\n",
            quoted(format!(".{folder}").trim_end_matches('/'))
        );
        if sources.iter().any(|(at, text)| {
            at == folder && (has_line(text, "var version") || has_line(text, "\tversion "))
        }) {
            keys += "ldflags = \"-X main.version={version}\"\n";
        }
        if sources
            .iter()
            .any(|(_, text)| has_line(text, "import \"C\""))
        {
            keys += "cgo = true\n";
        }
        let name = disk::host_path(project.root(), folder)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        Ok(Self {
            name,
            kind: "go",
            keys,
        })
    }

    /// The recipe of a payload that builds it in the step `step`, and puts it at `to`.
    pub(super) fn payload(&self, step: &str, to: &str) -> String {
        let made = if self.kind == "go" { step } else { &self.name };
        format!(
            "[{}.{step}]\n{}\n[[files]]\nstep = {}\nfrom = {}\nto = {}\n",
            self.kind,
            self.keys,
            quoted(step),
            quoted(made),
            quoted(to)
        )
    }
}
