//! The files that a Go program is made of, from `go list`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use dunnage_recipe::Project;
use dunnage_recipe::pins::Pin;
use dunnage_store::disk::Stat;
use dunnage_store::{Context, Digest, Kind, Result, bad_input, disk, path, progress};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{GO, Program, with_downloads};
use crate::files::was_settled;
use crate::process;
use crate::step::plan::Planner;
use crate::step::{ends_with_any, toolchain};

const MEMO: &str = "go-list";

/// The fields of `go list` that name a package's files.
const FILE_FIELDS: &str = "GoFiles,CgoFiles,CFiles,CXXFiles,MFiles,HFiles,FFiles,SFiles,\
    SwigFiles,SwigCXXFiles,SysoFiles,EmbedFiles";

/// The files of a module that lie beside its packages.
const MODULE_FILES: [&str; 3] = ["go.mod", "go.sum", "vendor/modules.txt"];

/// The files that lie beside `go.work`.
const WORKSPACE_FILES: [&str; 3] = ["go.work", "go.work.sum", "vendor/modules.txt"];

/// Go optimises a program by the profile of this name in its main package.
const PROFILE: &str = "default.pgo";

/// An edit to a file with one of these endings can change what `go list` says.
const AFFECTS_LISTING: &[&str] = &[
    ".go", ".mod", ".work", ".txt", ".s", ".S", ".sx", ".c", ".cc", ".cpp", ".cxx", ".m", ".h",
    ".hh", ".hpp", ".hxx", ".f", ".F", ".for", ".f90", ".swig", ".swigcxx",
];

/// What the build has unless the recipe says otherwise. An empty value would not overrule the
/// user's `go env -w`, so the empty list of experiments is written as a comma.
const DEFAULTS: [(&str, &str); 5] = [
    ("GO111MODULE", "on"),
    ("GOAMD64", "v1"),
    ("GOARM64", "v8.0"),
    ("GOEXPERIMENT", ","),
    ("GOFIPS140", "off"),
];

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ListedPackage {
    dir: Option<PathBuf>,
    name: Option<String>,
    pub module: Option<ListedModule>,
    #[serde(flatten)]
    files: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ListedModule {
    pub path: String,
    pub version: Option<String>,
    go_mod: Option<PathBuf>,
}

impl ListedModule {
    fn root(&self) -> Option<&Path> {
        self.go_mod.as_deref()?.parent()
    }
}

/// What `go list` said.
#[derive(Default, Serialize, Deserialize)]
struct Listing {
    /// By their names in the project.
    files: BTreeSet<String>,
    /// The listing holds for as long as these keep their [`fingerprint`].
    folders: BTreeSet<PathBuf>,
}

impl Program {
    /// The names of its files in the project.
    pub(super) fn files(&self, planner: &Planner, toolchain: &[Pin]) -> Result<BTreeSet<String>> {
        let store = planner.context.store();
        let module = disk::host_path(planner.files.project.root(), &self.module);
        if !module.join("go.mod").is_file() {
            let error = bad_input!("there is no go.mod in {}", module.display());
            return Err(error.hint("set `module` to its folder"));
        }
        // Listing needs no C compiler, which a machine that finds the step cached should not fetch.
        let go: Vec<_> = toolchain
            .iter()
            .filter(|pin| pin.name == "go")
            .cloned()
            .collect();
        let go_files: Vec<_> = go.iter().map(|pin| &pin.file).collect();
        let program = (&module, &self.workspace, &self.package, &self.variables);
        let key = Digest::of_value(&(program, go_files));

        // The fingerprint is taken first, so that an edit meanwhile makes the next run list again.
        let known = store.recall::<(Listing, Option<Digest>)>(MEMO, key);
        let current = match &known {
            Some((listing, _)) => fingerprint(&listing.folders),
            None => fingerprint(&[module].into()),
        };
        if let Some((listing, remembered)) = known
            && current.is_some()
            && current == remembered
        {
            return Ok(listing.files);
        }

        planner.check_before_fetching()?;
        let listing = self.list_files(planner, &go)?;
        store.remember(MEMO, key, &(&listing, current), &[])?;
        Ok(listing.files)
    }

    fn list_files(&self, planner: &Planner, go: &[Pin]) -> Result<Listing> {
        let project = planner.files.project;
        let toolchain = toolchain::install(planner.context, go)?;
        with_downloads(planner.context, |downloads| {
            let mut listing = Listing::default();
            for package in self.list(project, &toolchain.path, downloads)? {
                listing.add_package(project, &package, downloads)?;
            }
            if let Some(workspace) = &self.workspace {
                let folder = disk::host_path(project.root(), path::parent(workspace));
                listing.add_module(project, &folder, &WORKSPACE_FILES)?;

                // Go reads every module of a workspace, even one that the program does not import.
                let mut go = self.go_list(project, &toolchain.path, downloads);
                for module in parse_stream::<ListedModule>(go.args(["-m", "-json"]))? {
                    if let Some(root) = module.root() {
                        listing.add_module(project, root, &MODULE_FILES)?;
                    }
                }
            }
            Ok(listing)
        })
    }

    /// Lists the program's packages, and downloads their modules with the user's proxy settings.
    pub(super) fn list(
        &self,
        project: &Project,
        prefix: &Path,
        downloads: &Path,
    ) -> Result<Vec<ListedPackage>> {
        let _spinner = progress::waiting("go list");
        let mut go = self.go_list(project, prefix, downloads);
        go.args(["-deps", &format!("-json=Dir,Name,Module,{FILE_FIELDS}")]);
        parse_stream(go.args(["--", &self.package]))
    }

    fn go_list(&self, project: &Project, prefix: &Path, downloads: &Path) -> Command {
        let module = disk::host_path(project.root(), &self.module);
        let mut go = Command::new(prefix.join(GO));
        go.arg("list")
            .current_dir(&module)
            .env("PWD", &module)
            .env_remove("GOROOT")
            .env("GOWORK", self.gowork(project.root()))
            .envs(DEFAULTS)
            .envs(&self.variables)
            .env("GOMODCACHE", downloads.join("mod"))
            .env("GOCACHE", downloads.join("list"));
        go
    }
}

/// Runs `go list`, which prints one JSON object after another.
fn parse_stream<T: DeserializeOwned>(go: &mut Command) -> Result<Vec<T>> {
    let printed = process::output(go)?;
    let objects = serde_json::Deserializer::from_str(&printed).into_iter();
    objects.collect::<Result<_, _>>().or_failed("go list")
}

impl Listing {
    fn add_package(
        &mut self,
        project: &Project,
        package: &ListedPackage,
        downloads: &Path,
    ) -> Result<()> {
        // A package of the standard library has no module.
        let (Some(folder), Some(module)) = (&package.dir, &package.module) else {
            return Ok(());
        };
        if folder.starts_with(downloads) {
            return Ok(());
        }
        for name in package.files.values().flatten() {
            self.files.insert(project.name_of(&folder.join(name))?);
        }
        if package.name.as_deref() == Some("main") {
            self.add_present(project, folder, &[PROFILE])?;
        }
        if let Some(root) = module.root()
            && !root.starts_with(downloads)
        {
            self.add_module(project, root, &MODULE_FILES)?;
        }
        // A walk of the module does not enter a link to a folder.
        let real = folder.canonicalize().or_bad_input(folder.display())?;
        if real != *folder {
            self.folders.insert(folder.clone());
        }
        Ok(())
    }

    /// Adds a module or a workspace, and those of `names` that it has.
    fn add_module(&mut self, project: &Project, root: &Path, names: &[&str]) -> Result<()> {
        self.folders.insert(root.into());
        self.add_present(project, root, names)
    }

    /// Adds those of `names` that `folder` has.
    fn add_present(&mut self, project: &Project, folder: &Path, names: &[&str]) -> Result<()> {
        for file in names.iter().map(|name| folder.join(name)) {
            if file.exists() {
                self.files.insert(project.name_of(&file)?);
            }
        }
        Ok(())
    }
}

/// Changes when a file is added or removed, or one that can import or embed another is edited.
/// There is none while a file is so new that another edit might not change its time.
fn fingerprint(folders: &BTreeSet<PathBuf>) -> Option<Digest> {
    let now = SystemTime::now();
    let mut states = Vec::new();
    for folder in folders {
        let may_matter = |name: &str| match path::file_name(name) {
            ".git" => false,
            "target" => !disk::host_path(folder, name).join("CACHEDIR.TAG").exists(),
            _ => true,
        };
        let mut state = Vec::new();
        for (name, entry) in disk::walk(folder, &may_matter).ok()? {
            let mut stat = None;
            if ends_with_any(&name, AFFECTS_LISTING) {
                stat = match entry.kind {
                    Kind::File(file) => Some(file.stat),
                    _ => stat_behind_link(&disk::host_path(folder, &name)),
                };
            }
            if stat.is_some_and(|stat| !was_settled(&stat, now)) {
                return None;
            }
            state.push((name, stat));
        }
        states.push(state);
    }
    Some(Digest::of_value(&states))
}

fn stat_behind_link(link: &Path) -> Option<Stat> {
    fs::metadata(link)
        .ok()
        .map(|metadata| Stat::from(&metadata))
}
