//! `[source.NAME]`: one file, or an archive, a commit or a folder with its patches.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use dunnage_recipe::{Revision, SourceTable, urls};
use dunnage_store::disk::HostFile;
use dunnage_store::{
    Content, Context, Digest, Entry, Error, Result, Tree, bad_input, disk, path, text,
};

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder};
use crate::files::{AbsoluteLinks, Patterns, merge};
use crate::{Package, extract, process};

/// Licence files are looked for this many folders down, which reaches `/usr/share/doc/NAME`.
const LICENSE_DEPTH: usize = 4;

/// The user's git settings supply credentials, but must not convert what is checked out.
const PLAIN_CHECKOUT: [&str; 4] = [
    "core.autocrlf=false",
    "core.eol=lf",
    "core.attributesFile=/dev/null",
    "core.hooksPath=/dev/null",
];

enum Origin {
    Archive { url: String, content: Content },
    Git { url: String, commit: String },
    Project(String),
}

struct Fetch {
    origin: Origin,
    subfolder: String,
    /// In the order in which they are applied.
    patches: Vec<String>,
    package: Package,
}

/// A file that is taken as it is. Its download is the output, so it is never copied.
struct FetchFile {
    url: String,
    content: Content,
    name: String,
    package: Package,
}

pub(super) fn derive(planner: &Planner, name: &str, table: &SourceTable) -> Result<Derived> {
    let origin = origin_of(planner, table)?;
    let mut files = Tree::new();
    let mut sha256 = None;
    let version = match &origin {
        Origin::Archive { url, content } => {
            sha256 = Some(content.digest);
            path::file_name(&urls::public(url)).to_owned()
        }
        Origin::Git { commit, .. } => commit.clone(),
        Origin::Project(name) => {
            files = select(planner, name, AbsoluteLinks::Keep)?;
            Digest::of_value(&planner.files.contents(&files)?).short()
        }
    };
    let mut package = Package {
        license: table.license.clone(),
        sha256,
        ..Package::new(name, &version, format!("pkg:generic/{name}@{version}"))
    };

    let mut patches = Vec::new();
    for item in &table.patches {
        let found = select(planner, item, AbsoluteLinks::Follow)?;
        for (patch, file) in found.files() {
            let digest = planner.files.content(file)?.digest;
            package.patches.insert(patch[1..].into(), digest);
            patches.push(patch.to_owned());
        }
        merge(&mut files, found);
    }

    // A commit that the table does not spell out is an input of its own.
    let found_commit = table.git.is_some() && table.commit.is_none();
    let mut derived = match (origin, &table.file) {
        (Origin::Archive { url, content }, Some(file)) => {
            let name = path::normalize(file)?;
            Derived::new(
                files,
                FetchFile {
                    url,
                    content,
                    name,
                    package,
                },
            )
        }
        (origin, _) => {
            let subfolder = path::normalize(table.subfolder.as_deref().unwrap_or("/"))?;
            Derived::new(
                files,
                Fetch {
                    origin,
                    subfolder,
                    patches,
                    package,
                },
            )
        }
    };
    if found_commit {
        derived = derived.with_setting(&format!("commit of {name}"), version);
    }
    let pin = Digest::of_value(&sha256).hex();
    Ok(derived.with_setting(&format!("pin of {name}"), pin))
}

/// The table has been checked, so it has exactly one origin.
fn origin_of(planner: &Planner, table: &SourceTable) -> Result<Origin> {
    if let Some(url) = &table.url {
        return Ok(Origin::Archive {
            url: url.clone(),
            content: planner.pins.archive(url, table.sha256.as_deref())?,
        });
    }
    if let Some(url) = &table.git {
        let commit = match table.revision(planner.files.project)? {
            Revision::Commit(commit) => commit,
            Revision::Tag(tag) => planner.pins.commit(url, &tag)?,
        };
        return Ok(Origin::Git {
            url: url.clone(),
            commit,
        });
    }
    let name = table.path.as_deref().unwrap_or_default();
    Ok(Origin::Project(path::normalize(name)?))
}

fn select(planner: &Planner, item: &str, absolute: AbsoluteLinks) -> Result<Tree<HostFile>> {
    let mut files = planner.files.select_all(&[item.into()])?;
    planner
        .files
        .follow_links(&mut files, &Patterns::new([])?, absolute)?;
    Ok(files)
}

impl Action for FetchFile {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        work.context
            .fetch(&self.url, self.content, &self.name[1..])?;
        let file = (self.name.clone(), Entry::file(self.content, false));
        work.deliver_stored(Tree::from_iter([file]));
        Ok(vec![self.package.clone()])
    }

    fn compiles(&self) -> bool {
        false
    }
}

impl Action for Fetch {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let whole = work.path("tmp/whole");
        self.fetch_into(work, &whole)?;

        let root = disk::host_path(&whole, &self.subfolder);
        let real_root = root.canonicalize();
        if !real_root.is_ok_and(|real| real.is_dir() && real.starts_with(&whole)) {
            return Err(bad_input!("it has no folder `{}`", &self.subfolder[1..]));
        }
        self.keep_licenses(work, &whole, &root)?;

        let out = work.path("out");
        fs::rename(&root, &out).or_failed(out.display())?;
        for patch in &self.patches {
            apply(&work.input(patch), &patch[1..], &out)?;
        }
        Ok(vec![self.package.clone()])
    }

    fn is_source_tree(&self) -> bool {
        true
    }

    fn compiles(&self) -> bool {
        false
    }
}

impl Fetch {
    fn fetch_into(&self, work: &WorkFolder, folder: &Path) -> Result<()> {
        disk::make_folder(folder)?;
        match &self.origin {
            Origin::Archive { url, content } => {
                work.context.fetch(url, *content, &self.package.version)?;
                extract::from_store(work.context.store(), *content, folder, &|_| true)
            }
            Origin::Git { url, commit } => check_out(work, url, commit, folder),
            Origin::Project(name) if work.input(name).is_file() => {
                let archive = File::open(work.input(name)).or_failed(name)?;
                extract::archive(archive, folder, &|_| true)
            }
            Origin::Project(name) => {
                let tree = disk::walk(&work.input(name), &|_| true)?;
                disk::lay_out(&tree, folder, |file, at| fs::copy(&file.path, at).map(drop))
            }
        }
    }

    /// Source trees keep their licences at the top, wheels in `.dist-info`, and Debian's packages
    /// with their docs.
    fn keep_licenses(&self, work: &WorkFolder, whole: &Path, root: &Path) -> Result<()> {
        let package = &self.package.name;
        let near_top = disk::walk(whole, &|name| name.matches('/').count() <= LICENSE_DEPTH)?;
        for (name, entry) in near_top.iter() {
            let holds_licenses =
                name.contains(".dist-info") || path::parent(name) == "/usr/share/doc";
            if entry.is_folder() && holds_licenses {
                work.keep_licenses(package, &disk::host_path(whole, name))?;
            }
        }
        work.keep_licenses(package, whole)?;
        work.keep_licenses(package, root)
    }
}

fn check_out(work: &WorkFolder, url: &str, commit: &str, folder: &Path) -> Result<()> {
    let beside_project = work.project.root().join(url);
    let url = if beside_project.exists() {
        beside_project.into_os_string()
    } else {
        url.into()
    };
    let git = |arguments: &[&str]| -> Command {
        let mut git = process::git(folder);
        for setting in PLAIN_CHECKOUT {
            git.args(["-c", setting]);
        }
        git.args(arguments);
        git
    };

    work.run_on_host(&git(&["init", "--quiet"]))?;
    // The URL may hold a login, so this command is not logged.
    process::output(git(&["remote", "add", "--", "origin"]).arg(url))?;
    work.run_on_host(&git(&["fetch", "--quiet", "--depth=1", "origin", commit]))?;
    work.run_on_host(&git(&["checkout", "--quiet", commit]))?;
    let mut submodules = git(&["submodule", "update", "--quiet"]);
    work.run_on_host(submodules.args(["--init", "--recursive", "--depth=1"]))?;
    remove_git_files(folder)
}

/// `.git` is a folder in a repository, and a file in a submodule.
fn remove_git_files(folder: &Path) -> Result<()> {
    let is_outside_git = |name: &str| !path::parent(name).ends_with("/.git");
    for (name, entry) in disk::walk(folder, &is_outside_git)?.iter() {
        if path::file_name(name) != ".git" {
            continue;
        }
        let at = disk::host_path(folder, name);
        if entry.is_folder() {
            disk::remove_folder(&at)?;
        } else {
            fs::remove_file(at).or_failed(name)?;
        }
    }
    Ok(())
}

fn apply(patch: &Path, name: &str, folder: &Path) -> Result<()> {
    let mut git = process::git(folder);
    // git must find no repository. Inside another one it would skip the files of the patch in
    // silence, and it would stop at a submodule's `.git` file, which leads nowhere.
    git.env("GIT_DIR", "/dev/null")
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .env("GIT_CONFIG_NOSYSTEM", "1")
        .args(["apply", "--reject", "--whitespace=nowarn"])
        .arg(patch);

    let printed = git.output().or_failed("cannot run git")?;
    if printed.status.success() {
        return Ok(());
    }
    Err(rejection(
        patch,
        name,
        &String::from_utf8_lossy(&printed.stderr),
    ))
}

fn rejection(patch: &Path, name: &str, complaint: &str) -> Error {
    let names_failure = |line: &&str| {
        let is_error = line.starts_with("error: ") && !line.ends_with("searching for:");
        is_error || line.starts_with("Rejected hunk")
    };
    let mut failures = text::listing(complaint.lines().filter(names_failure));
    if !complaint.lines().any(|line| names_failure(&line)) {
        failures = text::listing(complaint.lines());
    }

    let bytes = fs::read(patch).unwrap_or_default();
    let first_line = bytes.split(|byte| *byte == b'\n').next();
    let hint = if first_line.is_some_and(|line| line.ends_with(b"\r")) {
        "it was saved with CRLF line ends: save it with LF"
    } else {
        "refresh it against the pinned source"
    };
    bad_input!("the patch {name} does not apply:{failures}").hint(hint)
}
