//! `[source.NAME]`: an archive, a commit or a folder, with its patches.

use std::fs::{self, File};
use std::path::Path;

use dunnage_store::{Content, Context, Digest, Result, Tree, bad_input, disk, path};

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder};
use crate::Package;
use crate::extract;
use crate::process;
use dunnage_recipe::Source;

enum Origin {
    Archive { url: String, content: Content },
    Git { url: String, commit: String },
    Project(String),
}

struct Fetch {
    origin: Origin,
    subfolder: String,
    patches: Vec<String>,
    package: Package,
}

pub(super) fn derive(planner: &Planner, name: &str, table: &Source) -> Result<Derived> {
    let is_hash = |commit: &str| {
        [40, 64].contains(&commit.len()) && commit.chars().all(|c| c.is_ascii_hexdigit())
    };
    let (origin, mut files, version) = match (&table.url, &table.git, &table.path) {
        (Some(url), None, None) => {
            let content = planner.pins.archive(url, table.sha256.as_deref())?;
            let file = path::file_name(url.split(['?', '#']).next().unwrap_or(url));
            (
                Origin::Archive {
                    url: url.clone(),
                    content,
                },
                Tree::new(),
                file.to_owned(),
            )
        }
        (None, Some(url), None) => match table.commit.as_deref().filter(|commit| is_hash(commit)) {
            Some(commit) => (
                Origin::Git {
                    url: url.clone(),
                    commit: commit.into(),
                },
                Tree::new(),
                commit.into(),
            ),
            None => {
                return Err(bad_input!(
                    "`git` needs `commit`, a full hash: a branch or a tag can move"
                ));
            }
        },
        (None, None, Some(inside)) => {
            let files = planner.files.select_all(std::slice::from_ref(inside))?;
            let version = Digest::of_value(&planner.files.contents(&files)?).short();
            (Origin::Project(path::normalize(inside)?), files, version)
        }
        _ => return Err(bad_input!("give one of `url`, `git` and `path`")),
    };
    let mut package = Package::new(name, &version, format!("pkg:generic/{name}@{version}"));
    package.license = table.license.clone();
    let mut patches = Vec::new();
    for item in &table.patches {
        for (patch, entry) in planner.files.select_all(std::slice::from_ref(item))? {
            if let Some(file) = entry.as_file() {
                package
                    .patches
                    .insert(patch[1..].into(), planner.files.content(file)?.digest);
                patches.push(patch.clone());
            }
            files.insert(patch, entry);
        }
    }
    if let Origin::Archive { content, .. } = &origin {
        package.sha256 = Some(content.digest);
    }
    let (pinned, subfolder) = (
        Digest::of_value(&package.sha256),
        path::normalize(table.subfolder.as_deref().unwrap_or("/"))?,
    );
    Ok(Derived::new(
        files,
        Fetch {
            origin,
            subfolder,
            patches,
            package,
        },
    )
    .with(&format!("pin of {name}"), pinned.hex()))
}

impl Action for Fetch {
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>> {
        let (whole, out) = (work_folder.path("tmp/whole"), work_folder.path("out"));
        match &self.origin {
            Origin::Archive { url, content } => {
                work_folder
                    .context
                    .fetch(url, *content, &self.package.version)?;
                extract::from_store(work_folder.context.store(), *content, &whole, &|_| true)?;
            }
            Origin::Git { url, commit } => check_out(work_folder, url, commit, &whole)?,
            Origin::Project(name) if work_folder.source(name).is_file() => {
                extract::archive(
                    File::open(work_folder.source(name)).or_failed(name)?,
                    &whole,
                    &|_| true,
                )?;
            }
            Origin::Project(name) => {
                disk::make_folder(&whole)?;
                let tree = disk::walk(&work_folder.source(name), &|_| true)?;
                disk::lay_out(&tree, &whole, |file, at| fs::copy(&file.path, at).map(drop))?;
            }
        }
        let root = disk::host_path(&whole, &self.subfolder);
        if !root
            .canonicalize()
            .is_ok_and(|real| real.is_dir() && real.starts_with(&whole))
        {
            return Err(bad_input!("it has no folder `{}`", &self.subfolder[1..]));
        }
        self.keep_licenses(work_folder, &whole, &root)?;
        fs::rename(&root, &out).or_failed(out.display())?;
        self.patches
            .iter()
            .try_for_each(|patch| apply(&work_folder.source(patch), &patch[1..], &out))?;
        Ok(vec![self.package.clone()])
    }

    fn is_source(&self) -> bool {
        true
    }
}

impl Fetch {
    /// Source trees keep their licences at the top, wheels in `.dist-info` and Debian's packages with their docs.
    fn keep_licenses(&self, work_folder: &WorkFolder, whole: &Path, root: &Path) -> Result<()> {
        let folders = disk::walk(whole, &|name| name.matches('/').count() <= 4)?;
        let holds_licenses =
            |name: &str| name.contains(".dist-info") || path::parent(name) == "/usr/share/doc";
        let nested = folders
            .iter()
            .filter(|(name, entry)| entry.is_folder() && holds_licenses(name));
        let mut places = nested
            .map(|(name, _)| disk::host_path(whole, name))
            .chain([whole.into(), root.into()]);
        places.try_for_each(|folder| work_folder.keep_licenses(&self.package.name, &folder))
    }
}

fn check_out(work_folder: &WorkFolder, url: &str, commit: &str, folder: &Path) -> Result<()> {
    disk::make_folder(folder)?;
    let beside_project = work_folder.project.root().join(url);
    let url = if beside_project.exists() {
        beside_project.into_os_string()
    } else {
        url.into()
    };
    // The user's settings supply credentials, but must not convert what is checked out.
    let git = |arguments: &[&str]| {
        let mut git = process::git(folder);
        let plain = [
            "core.autocrlf=false",
            "core.eol=lf",
            "core.attributesFile=/dev/null",
            "core.hooksPath=/dev/null",
        ];
        git.args(plain.iter().flat_map(|setting| ["-c", setting]))
            .args(arguments);
        git
    };
    work_folder.on_host(&git(&["init", "--quiet"]))?;
    process::output(git(&["remote", "add", "--", "origin"]).arg(url))?;
    work_folder.on_host(&git(&["fetch", "--quiet", "--depth=1", "origin", commit]))?;
    work_folder.on_host(&git(&["checkout", "--quiet", commit]))?;
    work_folder.on_host(&git(&[
        "submodule",
        "update",
        "--quiet",
        "--init",
        "--recursive",
        "--depth=1",
    ]))?;
    for (name, entry) in disk::walk(folder, &|name| !path::parent(name).ends_with("/.git"))?.iter()
    {
        match (path::file_name(name), disk::host_path(folder, name)) {
            (".git", at) if entry.is_folder() => disk::remove_folder(&at)?,
            (".git", at) => fs::remove_file(at).or_failed(name)?,
            _ => {}
        }
    }
    Ok(())
}

fn apply(patch: &Path, name: &str, folder: &Path) -> Result<()> {
    let mut git = process::git(folder);
    // Inside another repository, git would skip the files of the patch in silence.
    git.env("GIT_CEILING_DIRECTORIES", folder.parent().unwrap_or(folder))
        .env("GIT_CONFIG_GLOBAL", "/dev/null");
    let applied = process::output(
        git.env("GIT_CONFIG_NOSYSTEM", "1")
            .args(["apply", "--reject", "--whitespace=nowarn"])
            .arg(patch),
    );
    applied.map(drop).map_err(|error| {
        let lines = error
            .message
            .lines()
            .map(|line| line.trim_start_matches("git failed: "));
        let verdicts = lines.filter(|line| {
            line.starts_with("Rejected hunk")
                || line.starts_with("error: ") && !line.ends_with("searching for:")
        });
        let has_crlf = fs::read(patch).is_ok_and(|text| {
            text.split(|byte| *byte == b'\n')
                .next()
                .is_some_and(|line| line.ends_with(b"\r"))
        });
        let hint = if has_crlf {
            "it was saved with CRLF line ends: save it with LF"
        } else {
            "refresh it against the pinned source"
        };
        bad_input!(
            "the patch {name} does not apply:{}",
            dunnage_store::text::listing(verdicts)
        )
        .hint(hint)
    })
}
