//! The files that a Cargo package is made of, from `cargo metadata`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cargo_metadata::{DependencyKind, Metadata, MetadataCommand, Package};
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Context, Result, Tree, bad_input, path};

use crate::files::{ProjectFiles, Selector};

/// How a build script tells Cargo what it reads.
pub(super) const WATCH: &str = "rerun-if-changed=";

const NOT_MODULES: [&str; 4] = ["target", "tests", "benches", "examples"];

pub(super) struct Sources {
    pub package: String,
    /// The workspace's folder in the project.
    pub workspace: String,
    pub files: Tree<HostFile>,
    /// Files that Cargo insists on but does not compile: tests, and the sources of unrelated members.
    pub stand_ins: BTreeSet<String>,
}

pub fn metadata(manifest: &Path) -> Result<Metadata> {
    // Run from the root, so that neither a toolchain file nor the project's aliases have a say.
    MetadataCommand::new()
        .manifest_path(manifest)
        .current_dir("/")
        .no_deps()
        .exec()
        .or_bad_input(manifest.display())
}

pub(super) fn derive(
    files: &ProjectFiles,
    manifest: &Path,
    package: Option<&str>,
) -> Result<Sources> {
    let workspace = metadata(manifest)?;
    let members = workspace.workspace_packages();
    let chosen = match (package, &members[..]) {
        (Some(name), _) => members.iter().find(|member| member.name == name),
        (None, [only]) => Some(only),
        (None, _) => members
            .iter()
            .find(|member| member.manifest_path == manifest),
    };
    let names = || {
        members
            .iter()
            .map(|member| member.name.as_str())
            .collect::<Vec<_>>()
            .join(", ")
    };
    let chosen = chosen.ok_or_else(|| {
        bad_input!("which package?").hint(format!("set `package` to one of: {}", names()))
    })?;
    let root = workspace.workspace_root.as_std_path();
    if !root.join("Cargo.lock").exists() {
        return Err(bad_input!("{} has no Cargo.lock", root.display())
            .hint("run `cargo generate-lockfile`, and commit it"));
    }

    let (package, name) = (chosen.name.to_string(), files.project.name_of(root)?);
    let mut gathered = Gathered {
        files,
        sources: Sources {
            package,
            workspace: name,
            files: Tree::new(),
            stand_ins: BTreeSet::new(),
        },
        packages: Vec::new(),
        scanned: BTreeSet::new(),
    };
    let start: Vec<PathBuf> = [chosen.manifest_path.clone().into()]
        .into_iter()
        .chain(patched_manifests(root)?)
        .collect();
    gathered.add_workspace(workspace.clone())?;
    let (mut pending, mut done) = (start, BTreeSet::new());
    while let Some(manifest) = pending.pop() {
        if done.insert(manifest.clone()) {
            pending.extend(gathered.add_package(&manifest)?);
        }
    }
    // Cargo reads the manifest of every path dependency, even one that only tests or other members have.
    let mut next = 0;
    while let Some(package) = gathered.packages.get(next).cloned() {
        package
            .dependencies
            .iter()
            .filter_map(|dependency| dependency.path.as_ref())
            .try_for_each(|folder| {
                gathered
                    .package_at(folder.join("Cargo.toml").as_std_path())
                    .map(drop)
            })?;
        next += 1;
    }
    Ok(gathered.sources)
}

/// `[patch]` entries with a path, which `cargo metadata --no-deps` does not show.
fn patched_manifests(root: &Path) -> Result<Vec<PathBuf>> {
    let manifest = dunnage_recipe::read_toml::<toml::Table>(root, "Cargo.toml")?.written;
    let registries = manifest["patch"]
        .as_object()
        .into_iter()
        .flat_map(|patches| patches.values());
    let folders = registries
        .filter_map(|crates| crates.as_object())
        .flatten()
        .filter_map(|(_, patch)| patch["path"].as_str());
    folders
        .map(|folder| {
            root.join(folder)
                .join("Cargo.toml")
                .canonicalize()
                .or_bad_input(folder)
        })
        .collect()
}

struct Gathered<'a> {
    files: &'a ProjectFiles<'a>,
    sources: Sources,
    packages: Vec<Package>,
    scanned: BTreeSet<String>,
}

impl Gathered<'_> {
    fn add(&mut self, at: &Path, wanted: &(dyn Fn(&str) -> bool + Sync)) -> Result<()> {
        let selector = Selector {
            fixed: self.files.project.name_of(at)?,
            pattern: None,
        };
        for (name, entry) in self
            .files
            .select(&selector, wanted)?
            .into_iter()
            .filter(|(_, entry)| !entry.is_folder())
        {
            self.sources.files.insert(name, entry);
        }
        Ok(())
    }

    fn add_workspace(&mut self, workspace: Metadata) -> Result<()> {
        let at_root = [
            "Cargo.toml",
            "Cargo.lock",
            ".cargo/config.toml",
            ".cargo/config",
        ]
        .map(|name| workspace.workspace_root.join(name));
        let manifests = workspace
            .packages
            .iter()
            .map(|package| &package.manifest_path);
        at_root
            .iter()
            .filter(|file| file.exists())
            .chain(manifests)
            .try_for_each(|file| self.add(file.as_std_path(), &|_| true))?;
        for target in workspace
            .packages
            .iter()
            .flat_map(|package| &package.targets)
        {
            self.sources
                .stand_ins
                .insert(self.files.project.name_of(target.src_path.as_std_path())?);
        }
        self.packages.extend(workspace.packages);
        Ok(())
    }

    fn package_at(&mut self, manifest: &Path) -> Result<Package> {
        if !self
            .packages
            .iter()
            .any(|package| package.manifest_path == manifest)
        {
            self.add_workspace(metadata(manifest)?)?;
        }
        let found = self
            .packages
            .iter()
            .find(|package| package.manifest_path == manifest);
        found
            .cloned()
            .ok_or_else(|| bad_input!("{} is not the manifest of a package", manifest.display()))
    }

    /// Adds a package's sources, and returns the manifests of the path dependencies that it is built with.
    fn add_package(&mut self, manifest: &Path) -> Result<Vec<PathBuf>> {
        let package = self.package_at(manifest)?;
        let is_source =
            |name: &str| !name.ends_with(".md") && !path::file_name(name).starts_with('.');
        for target in package
            .targets
            .iter()
            .filter(|target| !(target.is_test() || target.is_bench() || target.is_example()))
        {
            let root = target.src_path.as_std_path();
            // A root beside the manifest, as `build.rs` is, does not make the whole project an input.
            let is_module = |name: &str| {
                name.ends_with(".rs")
                    || !path::file_name(name).contains('.')
                        && !NOT_MODULES.contains(&path::file_name(name))
            };
            match root.parent() {
                Some(folder) if Some(folder) != manifest.parent() => {
                    self.add(folder, &is_source)?
                }
                Some(folder) if !target.is_custom_build() => self.add(folder, &is_module)?,
                _ => self.add(root, &is_source)?,
            }
        }
        for file in self.named_files(path::parent(&self.files.project.name_of(manifest)?))? {
            self.add(&file, &|_| true)?;
        }
        let built_with = package
            .dependencies
            .iter()
            .filter(|dependency| dependency.kind != DependencyKind::Development);
        Ok(built_with
            .filter_map(|dependency| Some(dependency.path.as_ref()?.join("Cargo.toml").into()))
            .collect())
    }

    /// What the sources that have not been looked at yet name: with `include_str!("…")` and its kin, as they may a
    /// README, and with `rerun-if-changed` in a build script of the package in `folder`.
    fn named_files(&mut self, folder: &str) -> Result<Vec<PathBuf>> {
        let mut named = Vec::new();
        for (name, file) in self
            .sources
            .files
            .files()
            .filter(|(name, _)| name.ends_with(".rs"))
        {
            if !self.scanned.insert(name.into()) {
                continue;
            }
            let text = String::from_utf8_lossy(&std::fs::read(&file.path).or_bad_input(name)?)
                .into_owned();
            let calls = ["include_str!(", "include_bytes!(", "include!("]
                .iter()
                .flat_map(|call| text.split(call).skip(1));
            let included = calls.filter_map(|rest| {
                Some((path::parent(name), rest.trim_start().strip_prefix('"')?))
            });
            let watched = text.split(WATCH).skip(1).map(|rest| (folder, rest));
            let names = included.chain(watched).filter_map(|(folder, rest)| {
                let literal = rest
                    .split('"')
                    .next()
                    .filter(|literal| path::names(literal).next().is_some())?;
                path::normalize(&path::join(folder, literal))
                    .ok()
                    .filter(|name| !name.contains("/.git"))
            });
            named.extend(
                names
                    .map(|name| disk::host_path(self.files.project.root(), &name))
                    .filter(|at| at.exists()),
            );
        }
        Ok(named)
    }
}
