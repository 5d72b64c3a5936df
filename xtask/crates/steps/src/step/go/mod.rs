//! `[go.NAME]`

mod downloads;
mod inputs;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use dunnage_inspect::Target;
use dunnage_recipe::pins::Pin;
use dunnage_recipe::{GoTable, Project};
use dunnage_store::{Context, Result, Tree, bad_input, disk, path};

use super::plan::{Derived, Planner};
use super::{Action, Cache, WorkFolder, ends_with_any};
use crate::{BuildContext, Package};
use inputs::ListedPackage;

/// Go's cache notices changes to these, but not to what C or assembly includes from elsewhere.
const TRACKED_BY_GO: &[&str] = &[".go", "go.mod", "go.sum"];
/// The variables that a recipe may set, and that decide which files are compiled.
const CHOOSE_FILES: [&str; 5] = [
    "GO111MODULE",
    "GOAMD64",
    "GOARM64",
    "GOEXPERIMENT",
    "GOFIPS140",
];
/// The go command, in a toolchain's prefix.
const GO: &str = "go/bin/go";

/// All that decides which files a program is made of.
struct Program {
    /// The folder of `go.mod` in the project.
    module: String,
    /// The name of `go.work` in the project, if the module is in a workspace.
    workspace: Option<String>,
    package: String,
    variables: BTreeMap<String, String>,
}

struct GoBuild {
    program: Program,
    name: String,
    ldflags: String,
    cgo: bool,
}

pub(super) fn derive(
    planner: &Planner,
    name: &str,
    table: &GoTable,
    targets: &[Target],
    toolchain: &[Pin],
) -> Result<Derived> {
    let (os, arch) = platform(planner, table, targets)?;
    let module = path::normalize(table.module.as_deref().unwrap_or("/"))?;
    let program = Program {
        workspace: find_workspace(planner.files.project, table, &module)?,
        module,
        package: table.package.clone().unwrap_or(".".into()),
        variables: variables(table, os, arch),
    };

    let mut files = Tree::new();
    for name in program.files(planner, toolchain)? {
        let at = disk::host_path(planner.files.project.root(), &name);
        let real = at.canonicalize().or_bad_input(&name)?;
        files.insert(name, disk::entry(&real)?.normalized());
    }
    let build = GoBuild {
        program,
        name: name.into(),
        ldflags: planner.stamped(&table.ldflags),
        cgo: table.cgo,
    };
    Ok(Derived::new(files, build).with_setting("platform", format!("{os}/{arch}")))
}

/// `GOOS` and `GOARCH`.
pub(super) fn platform(
    planner: &Planner,
    table: &GoTable,
    targets: &[Target],
) -> Result<(&'static str, &'static str)> {
    if targets != [Target::Metal] {
        return Ok(("linux", planner.recipe.processor().architecture()));
    }
    if table.cgo {
        return Err(bad_input!("cgo cannot be built for macOS from Linux")
            .hint("build it on a Mac, and use `swap --binary`"));
    }
    Ok(("darwin", "arm64"))
}

/// The `go.work` that the go command would find.
fn find_workspace(project: &Project, table: &GoTable, module: &str) -> Result<Option<String>> {
    let is_turned_off = table.env.contains_key("GOWORK");
    let module = disk::host_path(project.root(), module);
    let mut files = module.ancestors().map(|folder| folder.join("go.work"));
    match files.find(|file| file.is_file()) {
        Some(file) if !is_turned_off => project.name_of(&file).map(Some).map_err(|error| {
            error.hint("put images/ beside it, or build without it: env.GOWORK = \"off\"")
        }),
        _ => Ok(None),
    }
}

/// The variables that `go list` and `go build` must agree on, since they choose files.
fn variables(table: &GoTable, os: &str, arch: &str) -> BTreeMap<String, String> {
    let tags = table.tags.join(",");
    let flags = format!("-buildvcs=false -modcacherw -trimpath -tags={tags}");
    let fixed = [
        ("GOOS", os),
        ("GOARCH", arch),
        ("CGO_ENABLED", if table.cgo { "1" } else { "0" }),
        ("GOFLAGS", &flags),
        ("GOTOOLCHAIN", "local"),
    ];
    let mut variables = BTreeMap::new();
    for (name, value) in fixed {
        variables.insert(name.into(), value.into());
    }
    for name in CHOOSE_FILES {
        if let Some(value) = table.env.get(name) {
            variables.insert(name.into(), value.clone());
        }
    }

    // Go's index of packages takes a file of the same size and time for the same file.
    let debug = match table.env.get("GODEBUG") {
        Some(debug) => format!("{debug},goindex=0"),
        None => "goindex=0".into(),
    };
    variables.insert("GODEBUG".into(), debug);
    variables
}

impl Program {
    /// The value of `GOWORK`, where the project or its copy is in `root`.
    fn gowork(&self, root: &Path) -> PathBuf {
        match &self.workspace {
            Some(name) => disk::host_path(root, name),
            None => "off".into(),
        }
    }
}

/// Lends `borrower` the folder of downloaded modules, which `go.sum` pins.
fn with_downloads<T>(
    context: BuildContext,
    borrower: impl FnOnce(&Path) -> Result<T>,
) -> Result<T> {
    // A failure is passed out inside `Ok`, so that the downloads are kept.
    let store = context.store();
    store.with_work_folder("go-modules", |folder, _| Ok(borrower(folder)))?
}

impl Action for GoBuild {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let (listed, modules) = with_downloads(work.context, |downloads| {
            // This downloads the modules. It lists the project and not the copy, since a file that
            // the copy lacks is better reported by the build.
            let listed = self
                .program
                .list(work.project, &work.toolchain, downloads)?;
            let modules = downloads.join("mod");
            if work.builder.is_none() {
                self.build(work, &modules)?;
            }
            Ok((listed, modules))
        })?;
        // A builder works on copies, so other Go steps need not wait for it.
        if work.builder.is_some() {
            self.build(work, &modules)?;
        }
        Ok(packages_of(listed, &work.step.toolchain))
    }

    fn cache(&self) -> Cache {
        Cache::OfCompiler
    }
}

impl GoBuild {
    fn build(&self, work: &WorkFolder, modules: &Path) -> Result<()> {
        let mut go = work.command(work.toolchain.join(GO));
        go.current_dir(work.input(&self.program.module))
            .envs(&self.program.variables)
            .env("GOWORK", self.program.gowork(&work.path("src")))
            .env("GOPROXY", "off")
            .env("GOMODCACHE", modules)
            .env("GOCACHE", self.cache_folder(work));
        go.arg("build")
            .arg(format!("-ldflags=-buildid= {}", self.ldflags));
        go.arg("-o").arg(work.path("out").join(&self.name));
        go.args(["--", &self.program.package]);
        let readable = match work.builder {
            Some(_) => downloads::named_by_sums(work, modules)?,
            None => vec![modules.into()],
        };
        work.run_in_sandbox_with(&go, &readable)
    }

    fn cache_folder(&self, work: &WorkFolder) -> PathBuf {
        let is_assembly = |(name, _): (&str, _)| name.ends_with(".s");
        let can_include_files = self.cgo || work.step.files.files().any(is_assembly);
        if !can_include_files {
            return work.path("cache/pure");
        }
        let is_untracked = |name: &str| !ends_with_any(name, TRACKED_BY_GO);
        let untracked = work.step.digest_of_inputs(is_untracked);
        work.path("cache").join(untracked.short())
    }
}

/// The standard library, then the modules that were downloaded.
fn packages_of(listed: Vec<ListedPackage>, toolchain: &[Pin]) -> Vec<Package> {
    let package = |path: &str, version: &str| {
        Package::new(path, version, format!("pkg:golang/{path}@{version}"))
    };
    let mut modules = BTreeSet::new();
    for module in listed.into_iter().filter_map(|package| package.module) {
        if let Some(version) = &module.version {
            modules.insert(package(&module.path, version));
        }
    }
    let go = toolchain.iter().filter(|pin| pin.name == "go");
    let stdlib = go.map(|pin| package("stdlib", &pin.version));
    stdlib.chain(modules).collect()
}
