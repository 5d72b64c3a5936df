//! What a gated payload was built from, and whether the project still says the same.

use std::collections::BTreeSet;

use dunnage_store::{Result, Store, bad_input, refused, text};
use serde::{Deserialize, Serialize};

use super::listed;
use dunnage_assemble::evidence::Description;
use dunnage_assemble::image::GroupedInputs;
use dunnage_recipe::Project;
use dunnage_recipe::Recipe;
use dunnage_steps::files::{Inputs, changed_inputs};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Native {
    /// dunnage built the image, and its steps could see nothing else.
    Derived(Box<Description>),
    /// A person listed them, so one may be missing.
    Listed {
        commit: String,
        patterns: Vec<String>,
        inputs: Inputs,
    },
    Unknown,
}

/// A changed native input that a swap was told to let through.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Waiver {
    pub path: String,
    pub reason: String,
}

impl Native {
    /// The files that the recipe's `[adopt]` patterns match at a commit.
    pub fn listed(
        project: &Project,
        recipe: &Recipe,
        revision: &str,
        store: &Store,
    ) -> Result<Self> {
        let hint = "add `[adopt]` with `native = [PATTERNS]`, the paths that the native payload is built from";
        let patterns = recipe
            .image
            .adopt
            .iter()
            .flat_map(|adopt| adopt.native.clone())
            .collect::<Vec<_>>();
        if patterns.is_empty() {
            return Err(bad_input!("{} lists no native paths", recipe.image.file).hint(hint));
        }
        let (commit, inputs) = listed::at_commit(project.root(), revision, &patterns, store)?;
        Ok(Self::Listed {
            commit,
            patterns,
            inputs,
        })
    }
}

/// The names of the inputs that differ. A step that differs only because one that it uses does is not named again.
pub(super) fn changed_groups(gated: &GroupedInputs, now: &GroupedInputs) -> BTreeSet<String> {
    let (none, groups) = (Inputs::new(), gated.keys().chain(now.keys()));
    let changed = groups.flat_map(|group| {
        changed_inputs(
            gated.get(group).unwrap_or(&none),
            now.get(group).unwrap_or(&none),
        )
    });
    changed
        .filter(|name| !name.starts_with("(step "))
        .map(str::to_owned)
        .collect()
}

/// Refuses unless every change is waived, and every waiver is of a change.
pub(super) fn require_waived(mut changed: BTreeSet<String>, waivers: &[Waiver]) -> Result<()> {
    for Waiver { path, .. } in waivers {
        if !changed.remove(path) {
            return Err(
                bad_input!("`{path}` is waived, but is no native input that changed")
                    .hint("name it as the refusal does"),
            );
        }
    }
    if changed.is_empty() {
        return Ok(());
    }
    Err(refused!(
        "these native inputs differ from the gated build's:{}",
        text::listing(changed)
    )
    .hint("build and gate a new image, or let one through with --waive PATH --reason TEXT"))
}
