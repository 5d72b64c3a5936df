//! `[go.NAME]`

mod inputs;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use dunnage_inspect::Target;
use dunnage_recipe::GoTable;
use dunnage_recipe::pins::Pin;
use dunnage_store::{Context, Result, Tree, bad_input, disk, path};

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder, ends_with_any};
use crate::{BuildContext, Package};
use inputs::ListedPackage;

/// Go's cache notices changes to these, but not to what cgo includes from another folder.
const TRACKED_BY_GO: &[&str] = &[".go", "go.mod", "go.sum"];
/// The go command, in a toolchain's prefix.
const GO: &str = "go/bin/go";

/// All that decides which files a program is made of.
struct Program {
    /// The folder of `go.mod` in the project.
    module: String,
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
    let is_for_macos = targets == [Target::Metal];
    if table.cgo && is_for_macos {
        return Err(bad_input!("cgo cannot be built for macOS from Linux")
            .hint("build it on a Mac, and use `swap --binary`"));
    }
    let os = if is_for_macos { "darwin" } else { "linux" };
    let arch = if is_for_macos { "arm64" } else { "amd64" };
    let program = Program {
        module: path::normalize(table.module.as_deref().unwrap_or("/"))?,
        package: table.package.clone().unwrap_or(".".into()),
        variables: variables(table, os, arch)?,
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

/// The variables that `go list` and `go build` must agree on.
fn variables(table: &GoTable, os: &str, arch: &str) -> Result<BTreeMap<String, String>> {
    let tags = table.tags.join(",");
    let flags = format!("-buildvcs=false -modcacherw -trimpath -tags={tags}");
    let fixed = [
        ("GOOS", os),
        ("GOARCH", arch),
        ("CGO_ENABLED", if table.cgo { "1" } else { "0" }),
        ("GOFLAGS", &flags),
        ("GOTOOLCHAIN", "local"),
        ("GOWORK", "off"),
    ];
    let mut variables = BTreeMap::new();
    for (name, value) in fixed {
        if table.env.contains_key(name) {
            return Err(bad_input!("`env` cannot set {name}")
                .hint("use the keys `tags`, `ldflags` and `cgo`, and --arch"));
        }
        variables.insert(name.into(), value.into());
    }
    Ok(variables)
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
        with_downloads(work.context, |downloads| {
            // This downloads the modules. It lists the project and not the copy, since a file that
            // the copy lacks is better reported by the build.
            let listed = self
                .program
                .list(work.project, &work.toolchain, downloads)?;
            self.build(work, &downloads.join("mod"))?;
            Ok(packages_of(listed, &work.step.toolchain))
        })
    }
}

impl GoBuild {
    fn build(&self, work: &WorkFolder, modules: &Path) -> Result<()> {
        let mut go = work.command(work.toolchain.join(GO));
        go.current_dir(work.input(&self.program.module))
            .envs(&self.program.variables)
            .env("GOPROXY", "off")
            .env("GOMODCACHE", modules)
            .env("GOCACHE", self.cache_folder(work));
        go.arg("build")
            .arg(format!("-ldflags=-buildid= {}", self.ldflags));
        go.arg("-o").arg(work.path("out").join(&self.name));
        go.args(["--", &self.program.package]);
        work.run_in_sandbox(&go)
    }

    fn cache_folder(&self, work: &WorkFolder) -> PathBuf {
        if !self.cgo {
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
