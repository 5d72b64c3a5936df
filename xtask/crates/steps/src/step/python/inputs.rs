//! The files of the project that a lock stands on.

use std::collections::BTreeMap;
use std::fs;

use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Context, Result, Tree, bad_input, path, text};
use serde_json::json;
use toml::Value;

use super::{LockFormat, normalize_name, requirements};
use crate::step::Planner;

/// The keys of `[project]` that can make a lock stale.
const LOCKED_KEYS: [&str; 6] = [
    "name",
    "version",
    "requires-python",
    "dependencies",
    "optional-dependencies",
    "dynamic",
];

/// Beside a pyproject.toml, these may say what its `dynamic` dependencies are.
const BACKEND_FILES: [&str; 2] = ["setup.cfg", "setup.py"];
/// So may these tables of `[tool]`, or files that they name.
const BACKEND_TABLES: [&[&str]; 3] = [
    &["setuptools", "dynamic"],
    &["hatch", "metadata"],
    &["poetry"],
];

pub(super) struct Inputs {
    /// The lock, the wheels in the project that it names, and other files that can make it stale.
    pub files: Tree<HostFile>,
    /// What each pyproject.toml declares. Its other tables, such as a linter's, are no inputs.
    pub manifests: BTreeMap<String, String>,
    pub project: Option<OwnPackage>,
}

/// The package whose dependencies are installed, if uv would install it too.
pub(super) struct OwnPackage {
    pub name: String,
    pub version: String,
}

/// Paths relative to the lock's folder.
#[derive(Default)]
struct Named {
    wheels: Vec<String>,
    projects: Vec<String>,
    own: Option<OwnPackage>,
}

/// `member` is the recipe's choice in a workspace.
pub(super) fn find(planner: &Planner, lock: &str, member: Option<&str>) -> Result<Inputs> {
    let root = planner.files.project.root();
    let lock_name = &lock[1..];
    let Some(bytes) = disk::read_if_present(&disk::host_path(root, lock))? else {
        let error = bad_input!("there is no `{lock_name}` in the project");
        return Err(error.hint("write it, for example with `uv lock`, and commit it"));
    };
    let text = text::decode(&bytes);
    let named = match LockFormat::of(lock) {
        LockFormat::Uv => in_uv_lock(&toml::from_str(&text).or_bad_input(lock_name)?, member),
        LockFormat::Pylock => in_pylock(&toml::from_str(&text).or_bad_input(lock_name)?),
        LockFormat::Requirements => Named {
            wheels: requirements::local_paths(&text),
            ..Named::default()
        },
    };

    // What is absent or lies outside the project is a fault only if it is needed.
    let in_project = |relative: &str| {
        let name = path::normalize(&path::join(path::parent(lock), relative)).ok()?;
        let is_there = !relative.starts_with('/') && disk::host_path(root, &name).exists();
        is_there.then_some(name)
    };
    let mut items = vec![lock.to_owned()];
    for name in named.wheels.iter().filter_map(|it| in_project(it)) {
        let at = disk::host_path(root, &name);
        if at.is_file() {
            items.push(name);
            continue;
        }
        for (wheel, _) in disk::walk(&at, &|it| it.ends_with(".whl"))? {
            items.push(path::join(&name, &wheel));
        }
    }

    let mut manifests = BTreeMap::new();
    for folder in named.projects {
        if let Some(name) = in_project(&format!("{folder}/pyproject.toml")) {
            let text = fs::read_to_string(disk::host_path(root, &name)).or_bad_input(&name[1..])?;
            let manifest = toml::from_str(&text).or_bad_input(&name[1..])?;
            manifests.insert(name[1..].to_owned(), declared_in(&manifest));

            let beside = |file: &str| in_project(&format!("{folder}/{file}"));
            let others = files_that_declare(&manifest).into_iter().filter_map(beside);
            items.extend(others.filter(|name| disk::host_path(root, name).is_file()));
        }
    }
    Ok(Inputs {
        files: planner.files.select_all(&items)?,
        manifests,
        project: named.own,
    })
}

fn declared_in(manifest: &Value) -> String {
    let project = LOCKED_KEYS.map(|key| at(manifest, &["project", key]));
    let groups = manifest.get("dependency-groups");
    let uv = at(manifest, &["tool", "uv"]);
    json!([project, groups, uv, backend_tables(manifest)]).to_string()
}

fn has_dynamic_dependencies(manifest: &Value) -> bool {
    let dynamic = manifest.get("project").map(|it| list(it, "dynamic"));
    let mut keys = dynamic.into_iter().flatten().filter_map(Value::as_str);
    keys.any(|key| key.ends_with("dependencies"))
}

fn backend_tables(manifest: &Value) -> Vec<&Value> {
    let tool = manifest.get("tool");
    let tool = tool.filter(|_| has_dynamic_dependencies(manifest));
    let tables = BACKEND_TABLES.iter().filter_map(|keys| at(tool?, keys));
    tables.collect()
}

/// What may name a file beside `manifest` that decides its dependencies.
fn files_that_declare(manifest: &Value) -> Vec<&str> {
    let mut names = vec!["uv.toml"];
    if has_dynamic_dependencies(manifest) {
        names.extend(BACKEND_FILES);
    }
    let mut values = backend_tables(manifest);
    while let Some(value) = values.pop() {
        match value {
            Value::String(text) => names.push(text),
            Value::Array(items) => values.extend(items),
            Value::Table(table) => {
                let others = table.iter().filter(|(key, _)| *key != "readme");
                values.extend(others.map(|(_, value)| value));
            }
            _ => {}
        }
    }
    names
}

fn own_package(package: &Value, member: Option<&str>) -> Option<OwnPackage> {
    let name = text_at(package, &["name"])?;
    let folder = text_at(package, &["source", "editable"])?;
    let is_chosen = member.map_or(folder == ".", |member| normalize_name(member) == name);
    let version = text_at(package, &["version"]).filter(|_| is_chosen)?;
    Some(OwnPackage { name, version })
}

fn in_uv_lock(lock: &Value, member: Option<&str>) -> Named {
    let mut named = Named::default();
    named.projects.push(".".into());
    for package in list(lock, "package") {
        named.own = named.own.or_else(|| own_package(package, member));
        let source = |kind| text_at(package, &["source", kind]);
        let folders = ["editable", "virtual", "directory"].map(source);
        named.projects.extend(folders.into_iter().flatten());
        named.wheels.extend(source("path"));

        let Some(folder) = source("registry") else {
            continue;
        };
        for wheel in list(package, "wheels") {
            if let Some(file) = text_at(wheel, &["path"]) {
                named.wheels.push(format!("{folder}/{file}"));
            }
        }
    }
    named
}

fn in_pylock(lock: &Value) -> Named {
    let mut named = Named::default();
    for package in list(lock, "packages") {
        for file in list(package, "wheels").iter().chain(package.get("archive")) {
            named.wheels.extend(text_at(file, &["path"]));
        }
    }
    named
}

fn at<'a>(table: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    keys.iter().try_fold(table, |table, key| table.get(key))
}

fn text_at(table: &Value, keys: &[&str]) -> Option<String> {
    Some(at(table, keys)?.as_str()?.into())
}

fn list<'a>(table: &'a Value, key: &str) -> &'a [Value] {
    let items = table.get(key).and_then(Value::as_array);
    items.map_or(&[], Vec::as_slice)
}
