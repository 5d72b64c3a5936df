//! The files that a Cargo package is made of, from `cargo metadata`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use cargo_metadata::{DependencyKind, Metadata, MetadataCommand, Package, Target};
use dunnage_recipe::read_toml;
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Context, Result, Tree, bad_input, path};

use super::mentions;
use super::settings::Settings;
use crate::files::{Patterns, ProjectFiles, Selector};

/// The files at the root of a workspace that Cargo reads.
const WORKSPACE_FILES: [&str; 4] = [
    "Cargo.toml",
    "Cargo.lock",
    ".cargo/config.toml",
    ".cargo/config",
];

/// Folders beside a manifest that hold no modules.
const NOT_MODULES: [&str; 4] = ["target", "tests", "benches", "examples"];

/// Hidden files that git, editors and file browsers leave in source folders.
const LITTER_NAMES: [&str; 5] = [
    ".DS_Store",
    ".gitattributes",
    ".gitignore",
    ".gitkeep",
    ".keep",
];

pub(super) struct PackageInputs {
    pub package: String,
    /// The workspace's folder in the project.
    pub workspace: String,
    pub files: Tree<HostFile>,
    /// The root file of every target. Cargo insists on them all, even on those of tests and of
    /// unrelated members, so the ones that are not inputs get an empty stand-in.
    pub target_roots: BTreeSet<String>,
    pub settings: Settings,
}

pub fn metadata(manifest: &Path) -> Result<Metadata> {
    // Cargo would wait for ever on a pipe.
    HostFile::at(manifest.into())?;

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
    excluded: &Patterns,
) -> Result<PackageInputs> {
    let workspace = metadata(manifest)?;
    let chosen = choose_package(&workspace, manifest, package)?;
    let root = workspace.workspace_root.as_std_path();
    if !root.join("Cargo.lock").exists() {
        let error = bad_input!("{} has no Cargo.lock", root.display());
        return Err(error.hint("run `cargo generate-lockfile`, and commit it"));
    }

    let settings = Settings::find(files.project, manifest.parent().unwrap_or(root), root)?;
    let mut collector = Collector {
        project_files: files,
        excluded,
        inputs: PackageInputs {
            package: chosen.name.to_string(),
            workspace: files.project.name_of(root)?,
            files: Tree::new(),
            target_roots: BTreeSet::new(),
            settings,
        },
        packages: Vec::new(),
        scanned: BTreeSet::new(),
    };
    collector.add_workspace(&workspace)?;

    let mut pending = vec![chosen.manifest_path.clone().into()];
    pending.extend(patched_manifests(root)?);
    let mut done = BTreeSet::new();
    while let Some(manifest) = pending.pop() {
        if done.insert(manifest.clone()) {
            pending.extend(collector.add_package(&manifest)?);
        }
    }
    collector.add_manifests_of_all_dependencies()?;
    collector.add_settings()?;
    Ok(collector.inputs)
}

fn choose_package<'a>(
    workspace: &'a Metadata,
    manifest: &Path,
    name: Option<&str>,
) -> Result<&'a Package> {
    let members = workspace.workspace_packages();
    let chosen = match (name, &members[..]) {
        (Some(name), _) => members.iter().find(|member| member.name == name),
        (None, [only]) => Some(only),
        (None, _) => members
            .iter()
            .find(|member| member.manifest_path == manifest),
    };
    chosen.copied().ok_or_else(|| {
        let names: Vec<_> = members.iter().map(|member| member.name.as_str()).collect();
        bad_input!("which package?").hint(format!("set `package` to one of: {}", names.join(", ")))
    })
}

/// `[patch]` entries with a path, which `cargo metadata --no-deps` does not show.
fn patched_manifests(root: &Path) -> Result<Vec<PathBuf>> {
    let manifest = read_toml::<toml::Table>(root, "Cargo.toml")?.written;
    let mut manifests = Vec::new();
    for registry in values_of(&manifest["patch"]) {
        for folder in values_of(registry).filter_map(|patch| patch["path"].as_str()) {
            let manifest = root.join(folder).join("Cargo.toml");
            manifests.push(manifest.canonicalize().or_bad_input(folder)?);
        }
    }
    Ok(manifests)
}

/// The values of a table, or none if it is anything else.
pub(super) fn values_of(table: &serde_json::Value) -> impl Iterator<Item = &serde_json::Value> {
    table
        .as_object()
        .into_iter()
        .flat_map(|table| table.values())
}

struct Collector<'a> {
    project_files: &'a ProjectFiles<'a>,
    /// What is no input although a build script seems to name it.
    excluded: &'a Patterns,
    inputs: PackageInputs,
    /// Every package of every workspace seen so far.
    packages: Vec<Package>,
    /// The Rust files that have been searched for the names of other files.
    scanned: BTreeSet<String>,
}

impl Collector<'_> {
    fn name_of(&self, at: impl AsRef<Path>) -> Result<String> {
        self.project_files.project.name_of(at.as_ref())
    }

    fn add(&mut self, at: impl AsRef<Path>, wanted: &(dyn Fn(&str) -> bool + Sync)) -> Result<()> {
        self.add_selected(&Selector::exactly(self.name_of(at)?), wanted)
    }

    fn add_selected(
        &mut self,
        selector: &Selector,
        wanted: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<()> {
        for (name, entry) in self.project_files.select(selector, wanted)? {
            if !entry.is_folder() {
                self.inputs.files.insert(name, entry);
            }
        }
        Ok(())
    }

    fn add_settings(&mut self) -> Result<()> {
        let settings = &self.inputs.settings;
        for name in [
            &settings.files[..],
            &settings.included,
            &settings.crate_folders,
        ]
        .concat()
        {
            self.add_selected(&Selector::exactly(name), &|_| true)?;
        }
        Ok(())
    }

    fn add_workspace(&mut self, workspace: &Metadata) -> Result<()> {
        for name in WORKSPACE_FILES {
            let file = workspace.workspace_root.join(name);
            if file.exists() {
                self.add(file, &|_| true)?;
            }
        }
        for package in &workspace.packages {
            self.add(&package.manifest_path, &|_| true)?;
            for target in &package.targets {
                let root = self.name_of(&target.src_path)?;
                self.inputs.target_roots.insert(root);
            }
            self.packages.push(package.clone());
        }
        Ok(())
    }

    /// Adds the package's workspace too, if that is a new one.
    fn package_at(&mut self, manifest: &Path) -> Result<Package> {
        let is_it = |package: &Package| package.manifest_path == manifest;
        if !self.packages.iter().any(is_it) {
            self.add_workspace(&metadata(manifest)?)?;
        }
        let found = self.packages.iter().find(|package| is_it(package)).cloned();
        found.ok_or_else(|| bad_input!("{} is not the manifest of a package", manifest.display()))
    }

    /// Cargo reads the manifest of every path dependency, even one that only tests or other members
    /// have.
    fn add_manifests_of_all_dependencies(&mut self) -> Result<()> {
        // The list grows while it is gone through.
        let mut next = 0;
        while let Some(package) = self.packages.get(next).cloned() {
            for dependency in &package.dependencies {
                if let Some(folder) = &dependency.path {
                    self.package_at(folder.join("Cargo.toml").as_std_path())?;
                }
            }
            next += 1;
        }
        Ok(())
    }

    /// Adds a package's files, and returns the manifests of the path dependencies that it links.
    fn add_package(&mut self, manifest: &Path) -> Result<Vec<PathBuf>> {
        let package = self.package_at(manifest)?;
        let folder = manifest.parent().unwrap_or(manifest);
        for target in &package.targets {
            if !(target.is_test() || target.is_bench() || target.is_example()) {
                self.add_target(target, folder)?;
            }
            if target.is_custom_build() {
                self.add_read_by_script(target.src_path.as_std_path(), folder)?;
            }
        }
        self.add_mentioned_files(&self.name_of(folder)?)?;

        let mut manifests = Vec::new();
        for dependency in &package.dependencies {
            if let Some(folder) = &dependency.path
                && dependency.kind != DependencyKind::Development
            {
                manifests.push(folder.join("Cargo.toml").into());
            }
        }
        Ok(manifests)
    }

    fn add_target(&mut self, target: &Target, package_folder: &Path) -> Result<()> {
        let root = target.src_path.as_std_path();
        let folder = root.parent().unwrap_or(package_folder);
        if package_folder.starts_with(folder) && folder != package_folder {
            // A folder above the package holds its documents too.
            return self.add(folder, &|name| !name.ends_with(".md") && !is_hidden(name));
        }
        if folder != package_folder {
            return self.add(folder, &|name| !is_litter(name));
        }
        // A root beside the manifest must not make the whole project an input.
        if target.is_custom_build() {
            self.add(root, &|_| true)
        } else {
            self.add(folder, &may_be_module)
        }
    }

    /// A build script may take a missing file or folder for an empty one, and succeed. So each path
    /// that its strings name is an input.
    fn add_read_by_script(&mut self, script: &Path, package_folder: &Path) -> Result<()> {
        let code = read_code(&HostFile::at(script.into())?)?;
        let root = self.project_files.project.root();
        let excluded = self.excluded;
        let is_wanted = |name: &str| {
            let is_cache = disk::host_path(root, name).join("CACHEDIR.TAG").exists();
            !is_cache && !is_litter(name) && !excluded.matches(name)
        };

        for selector in mentions::in_strings(&code, &self.name_of(package_folder)?) {
            if disk::host_path(root, &selector.fixed).exists() && is_wanted(&selector.fixed) {
                self.add_selected(&selector, &is_wanted)?;
            }
        }
        if mentions::lists_own_folder(&code) {
            let is_file = |name: &str| disk::host_path(root, name).is_file();
            self.add(package_folder, &|name| is_file(name) && is_wanted(name))?;
        }
        Ok(())
    }

    /// Adds what the Rust files name that have not been searched yet. `package` is the folder of
    /// the package that they belong to.
    fn add_mentioned_files(&mut self, package: &str) -> Result<()> {
        let mut mentioned = Vec::new();
        for (name, file) in self.inputs.files.files() {
            if name.ends_with(".rs") && self.scanned.insert(name.into()) {
                let text = read_code(file)?;
                mentioned.extend(mentions::included(&text, path::parent(name)));
                mentioned.extend(mentions::watched(&text, package));
            }
        }
        for name in mentioned {
            let at = disk::host_path(self.project_files.project.root(), &name);
            if at.exists() {
                self.add(at, &|_| true)?;
            }
        }
        Ok(())
    }
}

fn read_code(file: &HostFile) -> Result<String> {
    let bytes = fs::read(&file.path).or_bad_input(file.path.display())?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn is_hidden(name: &str) -> bool {
    path::file_name(name).starts_with('.')
}

pub(super) fn is_litter(name: &str) -> bool {
    let file = path::file_name(name);
    let is_vims = is_hidden(name) && (file.ends_with(".swp") || file.ends_with(".swo"));
    LITTER_NAMES.contains(&file) || is_vims || file.starts_with(".#") || file.starts_with("._")
}

/// A Rust file, or a folder that may hold some.
fn may_be_module(name: &str) -> bool {
    let name = path::file_name(name);
    let may_be_folder = !name.contains('.');
    name.ends_with(".rs") || (may_be_folder && !NOT_MODULES.contains(&name))
}
