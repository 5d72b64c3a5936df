//! `[go.NAME]`. Its inputs are the files that `go list` says the program is made of.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_inspect::Target;
use dunnage_store::{Context, Digest, Result, Tree, bad_input, disk, path};
use serde::{Deserialize, Serialize};

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder, toolchain};
use crate::BuildContext;
use crate::Package;
use crate::process;
use dunnage_recipe::Go;
use dunnage_recipe::pins::Pin;

/// The fields of `go list` that name a package's files.
const FILE_LISTS: &str = "GoFiles,CgoFiles,CFiles,CXXFiles,MFiles,HFiles,FFiles,SFiles,SwigFiles,SwigCXXFiles,SysoFiles,EmbedFiles";
/// Go's cache notices changes to these, but not to what cgo includes from outside a package's folder.
const TRACKED: &[&str] = &[".go", "go.mod", "go.sum"];
/// The work folder for downloaded modules, which `go.sum` pins.
const MODULES: &str = "go-modules";

#[derive(Clone)]
struct Build {
    name: String,
    module: String,
    package: String,
    ldflags: String,
    cgo: bool,
    settings: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    dir: Option<PathBuf>,
    module: Option<Module>,
    #[serde(flatten)]
    files: std::collections::BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Module {
    path: String,
    version: Option<String>,
    go_mod: Option<PathBuf>,
}

/// What `go list` said, and of which state of the modules' folders.
#[derive(Serialize, Deserialize)]
struct Listing {
    files: BTreeSet<String>,
    modules: BTreeSet<PathBuf>,
    fingerprint: Digest,
}

pub(super) fn derive(
    planner: &Planner,
    name: &str,
    table: &Go,
    targets: &[Target],
    pins: &[Pin],
) -> Result<Derived> {
    let (os, arch) = if targets == [Target::Metal] {
        ("darwin", "arm64")
    } else {
        ("linux", "amd64")
    };
    if table.cgo && os == "darwin" {
        return Err(bad_input!("cgo cannot be built for macOS from Linux")
            .hint("build it on a Mac, and use `swap --binary`"));
    }
    let flags = format!(
        "-buildvcs=false -modcacherw -trimpath -tags={}",
        table.tags.join(",")
    );
    let cgo = if table.cgo { "1" } else { "0" };
    let fixed = [
        ("GOOS", os),
        ("GOARCH", arch),
        ("CGO_ENABLED", cgo),
        ("GOFLAGS", &flags),
        ("GOTOOLCHAIN", "local"),
        ("GOWORK", "off"),
    ];
    if let Some((key, _)) = fixed.iter().find(|(key, _)| table.env.contains_key(*key)) {
        return Err(bad_input!("`env` cannot set {key}")
            .hint("use the keys `tags`, `ldflags` and `cgo`, and --arch"));
    }
    let build = Build {
        name: name.into(),
        module: path::normalize(table.module.as_deref().unwrap_or("/"))?,
        package: table.package.clone().unwrap_or(".".into()),
        ldflags: planner.stamped(&table.ldflags),
        cgo: table.cgo,
        settings: fixed
            .iter()
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect(),
    };
    let mut files = Tree::new();
    for name in build.source_files(planner, pins)? {
        let at = disk::host_path(planner.files.project.root(), &name)
            .canonicalize()
            .or_bad_input(&name)?;
        files.insert(name, disk::entry(&at)?.normalized());
    }
    Ok(Derived::new(files, build).with("platform", format!("{os}/{arch}")))
}

/// Changes when a file is added or removed, or one that can import or embed another is edited.
fn fingerprint(modules: &BTreeSet<PathBuf>) -> Result<Digest> {
    let states = modules.iter().map(|module| {
        let is_cargos = |name: &str| {
            name.ends_with("/target") && disk::host_path(module, name).join("CACHEDIR.TAG").exists()
        };
        let may_matter = |name: &str| path::file_name(name) != ".git" && !is_cargos(name);
        let tree = disk::walk(module, &may_matter)?;
        let steers = |name: &str| {
            [".go", ".mod", ".s", ".c", ".h", ".txt"]
                .iter()
                .any(|ending| name.ends_with(ending))
        };
        let stats = tree.iter().map(|(name, entry)| {
            (
                name,
                entry
                    .as_file()
                    .filter(|_| steers(name))
                    .map(|file| file.stat),
            )
        });
        Ok(Digest::of_value(&stats.collect::<Vec<_>>()))
    });
    Ok(Digest::of_value(&states.collect::<Result<Vec<_>>>()?))
}

impl Build {
    fn source_files(&self, planner: &Planner, pins: &[Pin]) -> Result<BTreeSet<String>> {
        let (project, store) = (planner.files.project, planner.context.store());
        let module = disk::host_path(project.root(), &self.module);
        if !module.join("go.mod").exists() {
            return Err(bad_input!("there is no go.mod in {}", module.display())
                .hint("set `module` to its folder"));
        }
        let key = Digest::of_value(&(
            &module,
            &self.package,
            &self.settings,
            pins.iter().map(|pin| &pin.file).collect::<Vec<_>>(),
        ));
        let known = store.recall::<Listing>("go-list", key);
        if let Some(known) = known
            .as_ref()
            .filter(|known| fingerprint(&known.modules).ok() == Some(known.fingerprint))
        {
            return Ok(known.files.clone());
        }
        // The fingerprint is taken first, so that an edit meanwhile makes the next run list again.
        let expected = known.map_or([module.clone()].into(), |known| known.modules);
        let mut listing = Listing {
            fingerprint: fingerprint(&expected).unwrap_or(key),
            files: BTreeSet::new(),
            modules: BTreeSet::new(),
        };
        // Listing needs no C compiler, and a machine that finds the result in a cache should not fetch one.
        let go: Vec<_> = pins
            .iter()
            .filter(|pin| pin.name == "go")
            .cloned()
            .collect();
        let prefix = toolchain::prefix(planner.context, &go)?;
        let (downloads, listed) = self.with_modules(planner.context, |downloads| {
            Ok((
                downloads.to_owned(),
                self.list(&prefix, &module, downloads)?,
            ))
        })?;
        for Listed { dir, module, files } in listed {
            let (Some(dir), Some(module)) =
                (dir.filter(|dir| !dir.starts_with(&downloads)), module)
            else {
                continue;
            };
            let root = module
                .go_mod
                .as_deref()
                .filter(|file| !file.starts_with(&downloads))
                .and_then(Path::parent);
            let beside = root.iter().flat_map(|root| {
                ["go.mod", "go.sum", "vendor/modules.txt"].map(|name| root.join(name))
            });
            for file in files
                .values()
                .flatten()
                .map(|name| dir.join(name))
                .chain(beside.filter(|file| file.exists()))
            {
                listing.files.insert(project.name_of(&file)?);
            }
            listing.modules.extend(root.map(Path::to_owned));
        }
        store.remember("go-list", key, &listing, &[])?;
        Ok(listing.files)
    }

    fn with_modules<T>(
        &self,
        context: BuildContext,
        work: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<T> {
        context
            .store()
            .with_work_folder(MODULES, |folder, _| Ok(work(folder)))?
    }

    /// Lists the program's packages, and downloads the modules that they are in with the user's proxy settings.
    fn list(&self, prefix: &Path, module: &Path, downloads: &Path) -> Result<Vec<Listed>> {
        let _spinner = dunnage_store::progress::waiting("go list");
        let mut go = Command::new(prefix.join("go/bin/go"));
        go.current_dir(module)
            .envs(self.settings.clone())
            .env("GOMODCACHE", downloads.join("mod"))
            .env("GOCACHE", downloads.join("list"));
        go.env_remove("GOROOT")
            .env_remove("GOEXPERIMENT")
            .env("GOAMD64", "v1")
            .env("PWD", module);
        let printed = process::output(go.args([
            "list",
            "-deps",
            &format!("-json=Dir,Module,{FILE_LISTS}"),
            "--",
            &self.package,
        ]))?;
        serde_json::Deserializer::from_str(&printed)
            .into_iter()
            .collect::<Result<_, _>>()
            .or_failed("go list")
    }
}

impl Action for Build {
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>> {
        self.with_modules(work_folder.context, |downloads| {
            // The copy may lack a file that cgo needs, which the build then says better than `go list` would.
            let listed = self.list(
                &work_folder.prefix,
                &disk::host_path(work_folder.project.root(), &self.module),
                downloads,
            )?;
            let mut go =
                work_folder.command(&work_folder.prefix.join("go/bin/go").to_string_lossy());
            go.current_dir(work_folder.source(&self.module))
                .envs(self.settings.clone())
                .env("GOPROXY", "off");
            go.env("GOMODCACHE", downloads.join("mod")).env(
                "GOCACHE",
                work_folder.path("cache").join(if self.cgo {
                    work_folder.step.inputs_apart_from(TRACKED).short()
                } else {
                    "pure".into()
                }),
            );
            go.args([
                "build",
                &format!("-ldflags=-buildid= {}", self.ldflags),
                "-o",
            ])
            .arg(work_folder.path("out").join(&self.name));
            work_folder.isolated(go.args(["--", &self.package]))?;

            let modules = listed.into_iter().filter_map(|package| package.module);
            let modules: BTreeSet<_> = modules
                .filter_map(|module| Some((module.path, module.version?)))
                .collect();
            let go = work_folder
                .step
                .toolchain
                .iter()
                .find(|pin| pin.name == "go")
                .map(|pin| pin.version.clone());
            let all = go
                .map(|version| ("stdlib".to_owned(), version))
                .into_iter()
                .chain(modules);
            Ok(all
                .map(|(path, version)| {
                    Package::new(&path, &version, format!("pkg:golang/{path}@{version}"))
                })
                .collect())
        })
    }
}
