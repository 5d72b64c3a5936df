//! Finds the commit that a source's tag stands for.

use dunnage_recipe::pins::{Pins, commit_key};
use dunnage_recipe::{Project, Revision, SourceTable, urls};
use dunnage_store::{Result, bad_input};

use crate::process;

/// Pins the commit of a source that names a tag. One that is pinned stays, even if the tag has moved.
pub(super) fn pin(
    project: &Project,
    table: &SourceTable,
    old: &Pins,
    pins: &mut Pins,
) -> Result<()> {
    let Some(url) = &table.git else {
        return Ok(());
    };
    let Revision::Tag(tag) = table.revision(project)? else {
        return Ok(());
    };
    let known = pins.commit(url, &tag).or_else(|_| old.commit(url, &tag));
    let commit = known.or_else(|_| resolve(project, url, &tag))?;
    pins.commits.insert(commit_key(url, &tag), commit);
    Ok(())
}

/// Asks the repository. A name that is no tag there may be a branch.
fn resolve(project: &Project, url: &str, tag: &str) -> Result<String> {
    // An annotated tag is an object of its own, and `^{}` is the commit behind it.
    let wanted = [
        format!("refs/tags/{tag}^{{}}"),
        format!("refs/tags/{tag}"),
        format!("refs/heads/{tag}"),
    ];
    let mut git = process::git(project.root());
    let listed = process::output(git.args(["ls-remote", "--", url]).args(&wanted))?;

    let commit_of = |name: &String| {
        let mut pairs = listed.lines().filter_map(|line| line.split_once('\t'));
        pairs.find_map(|(commit, found)| (found == name).then_some(commit))
    };
    match wanted.iter().find_map(commit_of) {
        Some(commit) => Ok(commit.into()),
        None => Err(bad_input!("{} has no tag `{tag}`", urls::public(url))),
    }
}
