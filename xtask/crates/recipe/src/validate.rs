//! The faults of steps that their tables alone show, whatever is being built.

use std::collections::{BTreeMap, HashMap};

use dunnage_oci::Reference;
use dunnage_store::{Digest, Result, bad_input, path};

use crate::revision::require_tag;
use crate::{
    DockerfileTable, GoTable, PythonTable, SharedKeys, SourceTable, StepRecipe, Table, urls,
};

/// The most steps that a chain of `uses` may hold.
const MAX_CHAIN: usize = 100;

/// dunnage sets these for Go itself.
const RESERVED_FOR_GO: [&str; 5] = ["GOOS", "GOARCH", "CGO_ENABLED", "GOFLAGS", "GOTOOLCHAIN"];

type Steps<'a> = BTreeMap<&'a str, StepRecipe<'a>>;

pub(crate) fn steps(steps: &Steps) -> Result<()> {
    let mut lengths = HashMap::new();
    for step in steps.values() {
        table(step).map_err(|mut error| {
            error.message = urls::redact(&error.message);
            error.within(step.heading())
        })?;
        chain_length(steps, step.name, &mut Vec::new(), &mut lengths)
            .map_err(|error| error.within(step.heading()))?;
    }
    Ok(())
}

/// The number of steps in the longest chain that begins at `name`. `users` lead to it.
fn chain_length<'a>(
    steps: &Steps<'a>,
    name: &'a str,
    users: &mut Vec<&'a str>,
    lengths: &mut HashMap<&'a str, usize>,
) -> Result<usize> {
    // A step that is not in this image is a fault only for the targets that need it.
    let Some(step) = steps.get(name) else {
        return Ok(0);
    };
    if users.contains(&name) {
        let chain = users.join(" -> ");
        return Err(bad_input!("steps use each other: {chain} -> {name}"));
    }
    let known = lengths.get(name).copied();
    if users.len() + known.unwrap_or(1) > MAX_CHAIN {
        let error = bad_input!("its chain of `uses` is over the limit of {MAX_CHAIN} steps");
        return Err(error.hint("join some of them into one step"));
    }
    if let Some(length) = known {
        return Ok(length);
    }

    users.push(name);
    let mut longest = 0;
    for used in step.uses() {
        longest = longest.max(chain_length(steps, used, users, lengths)?);
    }
    users.pop();
    lengths.insert(name, longest + 1);
    Ok(longest + 1)
}

fn table(step: &StepRecipe) -> Result<()> {
    if let Some(shared) = step.shared() {
        shared_keys(shared)?;
    }
    match step.table {
        Table::Cargo(table) => inside_project(table.manifest.iter().chain(&table.apple_sdk)),
        Table::Go(table) => go(table),
        Table::Python(table) => python(table),
        Table::Kernels(table) if table.source.is_empty() => {
            Err(bad_input!("`source` must name the file to compile"))
        }
        Table::Kernels(table) => inside_project([&table.source]),
        Table::Command(table) => script(&table.run),
        Table::Dockerfile(table) => dockerfile(table),
        Table::Debian(table) => table.validate(),
        Table::Conda(table) if table.packages.is_empty() => {
            Err(bad_input!("`packages` must name a package"))
        }
        Table::Conda(_) => Ok(()),
        Table::Source(table) => source(table),
    }
}

fn shared_keys(shared: SharedKeys) -> Result<()> {
    inside_project(shared.inputs)?;
    for name in shared.env.keys() {
        if name.is_empty() || name.contains('=') {
            return Err(bad_input!("`{name}` cannot be the name of a variable"));
        }
    }
    for folder in shared.host_paths {
        if !folder.starts_with('/') && !folder.starts_with("~/") {
            let error = bad_input!("`{folder}` in `host_paths` must begin with / or ~/");
            return Err(error.hint("a file of the project belongs in `inputs`"));
        }
    }
    Ok(())
}

fn inside_project<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<()> {
    for name in names {
        path::normalize(name.trim_start_matches('!'))?;
    }
    Ok(())
}

fn script(run: &str) -> Result<()> {
    if run.trim().is_empty() {
        return Err(bad_input!("`run` must hold a script"));
    }
    if run.replace("${version}", "").contains("{version}") {
        return Err(bad_input!("`run` is not stamped")
            .hint("set env = { VERSION = \"{version}\" }, and use $VERSION"));
    }
    Ok(())
}

fn go(table: &GoTable) -> Result<()> {
    for name in RESERVED_FOR_GO {
        if table.env.contains_key(name) {
            return Err(bad_input!("`env` cannot set {name}")
                .hint("use the keys `tags`, `ldflags` and `cgo`, and --arch"));
        }
    }
    if table.env.get("GOWORK").is_some_and(|value| value != "off") {
        return Err(bad_input!("`env` can set GOWORK only to \"off\""));
    }
    inside_project(&table.module)
}

fn python(table: &PythonTable) -> Result<()> {
    let is_version = |text: &str, major: &str| {
        let rest = text.strip_prefix(major);
        rest.is_some_and(|rest| rest.split('.').all(|part| part.parse::<u32>().is_ok()))
    };
    if table.lock.is_empty() {
        return Err(bad_input!(
            "`lock` must name uv.lock, pylock.toml or a requirements file"
        ));
    }
    if !is_version(&table.python, "3.") {
        return Err(bad_input!("`python` must be a version such as \"3.12\""));
    }
    if table.glibc.as_ref().is_some_and(|it| !is_version(it, "2.")) {
        return Err(bad_input!("`glibc` must be a version such as \"2.34\""));
    }
    for place in table.prefix.iter().chain(&table.interpreter) {
        // It goes into `#!` lines, which end a path at the first space.
        if path::normalize(place)? != *place || place == "/" || place.contains(char::is_whitespace)
        {
            let error = bad_input!("`{place}` must be an absolute path with no spaces");
            return Err(error.hint("write it like /opt/venv"));
        }
    }
    inside_project([&table.lock])
}

fn dockerfile(table: &DockerfileTable) -> Result<()> {
    if table.take.is_empty() {
        return Err(bad_input!(
            "`take` must name the paths to take out of the stage"
        ));
    }
    if !table.host_paths.is_empty() {
        let error = bad_input!("Docker cannot be given `host_paths`");
        return Err(error.hint("a Dockerfile sees only its `inputs` and the steps that it `uses`"));
    }
    for image in table.images.values() {
        if !matches!(
            image.parse()?,
            Reference::Registry(_) | Reference::Daemon(_)
        ) {
            let error = bad_input!("Docker cannot build on {image}");
            return Err(error.hint("use docker:// or docker-daemon:"));
        }
    }
    inside_project(table.file.iter().chain(&table.take))
}

fn source(table: &SourceTable) -> Result<()> {
    let origins = [&table.url, &table.git, &table.path];
    if origins.iter().filter(|origin| origin.is_some()).count() != 1 {
        return Err(bad_input!("give one of `url`, `git` and `path`"));
    }
    if let Some(url) = &table.url
        && !is_http(url)
    {
        return Err(bad_input!("`url` must start with https:// or http://"));
    }
    if let Some(file) = &table.file {
        if table.url.is_none() || table.subfolder.is_some() || !table.patches.is_empty() {
            return Err(bad_input!(
                "`file` needs `url`, and goes with neither `subfolder` nor `patches`"
            ));
        }
        if file.contains(['/', '\0']) || matches!(&**file, "" | "." | "..") {
            return Err(bad_input!("`file` is a name, with no folder"));
        }
    }
    revision(table)?;
    if let Some(sha256) = &table.sha256 {
        Digest::from_hex(sha256).map_err(|error| error.within("sha256"))?;
    }
    inside_project(
        table
            .path
            .iter()
            .chain(&table.tag_file)
            .chain(&table.subfolder)
            .chain(&table.patches),
    )
}

fn revision(table: &SourceTable) -> Result<()> {
    let given = [&table.commit, &table.tag, &table.tag_file];
    let given = given.into_iter().flatten().count();
    if table.git.is_none() {
        if table.tag.is_some() || table.tag_file.is_some() {
            return Err(bad_input!("`tag` and `tag_file` need `git`"));
        }
        return Ok(());
    }
    if given != 1 {
        return Err(bad_input!(
            "`git` needs one of `commit`, `tag` and `tag_file`"
        ));
    }
    if table.commit.as_deref().is_some_and(|it| !is_full_hash(it)) {
        let error = bad_input!("`commit` must be a full hash");
        return Err(error.hint("write a tag or a branch as `tag`, and `dunnage lock` pins it"));
    }
    table.tag.as_deref().map_or(Ok(()), require_tag)
}

pub(crate) fn is_http(url: &str) -> bool {
    let url = url.trim_start().to_ascii_lowercase();
    url.starts_with("https://") || url.starts_with("http://")
}

/// SHA-1 or SHA-256.
pub(crate) fn is_full_hash(commit: &str) -> bool {
    [40, 64].contains(&commit.len()) && commit.chars().all(|c| c.is_ascii_hexdigit())
}
