//! The project's files that a step carries into its output. They are known by their content, so a
//! new name does not hide them, and what a vendor's package holds is never among them.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use dunnage_recipe::{Recipe, Table};
use dunnage_steps::files::{Patterns, ProjectFiles};
use dunnage_steps::step::Step;
use dunnage_store::{Content, Result};
use serde::Serialize;

use super::Planning;

/// What each file of the project holds that `step` can read, itself or through another step.
pub(super) fn input_contents(step: &Arc<Step>, files: &ProjectFiles) -> Result<HashSet<Content>> {
    let mut contents = HashSet::new();
    for step in step.with_used() {
        for (_, file) in step.files.files() {
            contents.insert(files.content(file)?);
        }
    }
    Ok(contents)
}

/// The contents that a step can have only from inputs that git ignores and no recipe names.
#[derive(Default, Serialize)]
pub struct IgnoredInputs(BTreeSet<Content>);

impl IgnoredInputs {
    pub(super) fn of(step: &Arc<Step>, planning: &Planning) -> Result<Self> {
        let Planning {
            files, git_ignore, ..
        } = planning;
        let mut ignored = Vec::new();
        let mut others = Vec::new();
        let steps = step.with_used();
        for step in steps.iter().filter(|step| !step.files.is_empty()) {
            let names = git_ignore.inside(files.project.root(), "/", &step.files)?;
            for (name, file) in step.files.files() {
                match !names.is_empty() && names.covers(name) {
                    true => ignored.push((name, file)),
                    false => others.push(file),
                }
            }
        }
        if ignored.is_empty() || git_ignore.ignores_itself(files, ".")? {
            return Ok(Self::default());
        }

        let meant = meant_though_ignored(planning)?;
        let mut contents = BTreeSet::new();
        for (name, file) in ignored {
            // An empty file holds no secret, and is like too many others.
            if meant.matches(name) || file.stat.size == 0 {
                others.push(file);
            } else {
                contents.insert(files.content(file)?);
            }
        }
        for file in others {
            contents.remove(&files.content(file)?);
        }
        Ok(Self(contents))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn contains(&self, content: &Content) -> bool {
        self.0.contains(content)
    }
}

/// The files, folders and patterns that steps name, and that git ignores as a whole.
fn meant_though_ignored(planning: &Planning) -> Result<Patterns> {
    let mut meant = Vec::new();
    for named in named_by_steps(planning.request.recipe)? {
        // A step for other targets may name what is not there.
        let answer = planning.git_ignore.ignores_itself(planning.files, named);
        if answer.unwrap_or(false) {
            meant.push(named);
        }
    }
    Patterns::new(meant)
}

fn named_by_steps(recipe: &Recipe) -> Result<BTreeSet<&str>> {
    let mut named = BTreeSet::new();
    for step in recipe.steps()?.values() {
        if let Table::Source(source) = step.table {
            named.extend(source.path.as_deref());
        }
        if let Some(shared) = step.shared() {
            let inputs = shared.inputs.iter().map(String::as_str);
            named.extend(inputs.filter(|item| !item.starts_with('!')));
        }
    }
    Ok(named)
}
