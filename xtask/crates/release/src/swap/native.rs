//! What a gated payload was built from, and whether the project still says the same.

use std::collections::BTreeSet;

use dunnage_assemble::evidence::Description;
use dunnage_assemble::{BuildRequest, GroupedInputs, Mode, native_inputs};
use dunnage_recipe::{Project, Recipe};
use dunnage_steps::BuildContext;
use dunnage_steps::files::{Inputs, changed_inputs};
use dunnage_store::{Result, Store, bad_input, refused, text};
use serde::{Deserialize, Serialize};

use super::NativeCheck;
use super::listed::Listing;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Native {
    /// dunnage built the image, and its steps could see nothing else.
    Derived(Box<Description>),
    /// A person listed them, so one may be missing.
    Listed {
        commit: String,
        patterns: Vec<String>,
        inputs: Inputs,
        /// The inputs take in what links lead to. The first release's do not.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        follows_links: bool,
    },
    #[default]
    Unknown,
}

/// A changed native input that a swap was told to let through.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Waiver {
    pub path: String,
    pub reason: String,
}

impl Waiver {
    /// Pairs each path with its reason. One reason serves for all.
    pub fn all(paths: &[String], reasons: &[String]) -> Result<Vec<Self>> {
        let is_paired = reasons.len() == 1 || reasons.len() == paths.len();
        if !is_paired || reasons.iter().any(|reason| reason.trim().is_empty()) {
            return Err(bad_input!(
                "give one --reason for all waivers or one for each, and none empty"
            ));
        }
        let pairs = paths.iter().zip(reasons.iter().cycle());
        let waivers = pairs.map(|(path, reason)| Self {
            path: path.trim_start_matches("./").into(),
            reason: reason.clone(),
        });
        Ok(waivers.collect())
    }
}

impl Native {
    /// The files that the recipe's `[adopt]` patterns match at a commit.
    pub(crate) fn listed(
        project: &Project,
        recipe: &Recipe,
        revision: &str,
        store: &Store,
    ) -> Result<Self> {
        let patterns = adopted_patterns(recipe).to_vec();
        if patterns.is_empty() {
            let error = bad_input!("{} lists no native paths", recipe.image.file);
            return Err(error.hint(
                "add `[adopt]` with `native = [PATTERNS]`, \
                 the paths that the native payload is built from",
            ));
        }

        let listing = Listing {
            root: project.root(),
            patterns: &patterns,
            store,
        };
        let (commit, inputs) = listing.at_commit(revision)?;
        Ok(Self::Listed {
            commit,
            patterns,
            inputs,
            follows_links: true,
        })
    }

    /// The most that a swap of an image with these inputs can claim.
    pub(crate) fn strongest_check(&self) -> NativeCheck {
        match self {
            Self::Derived(_) => NativeCheck::Derived,
            Self::Listed { .. } => NativeCheck::Listed,
            Self::Unknown => NativeCheck::NotChecked,
        }
    }

    /// Refuses a project whose native inputs differ, unless each difference is waived. With no
    /// project there is nothing to compare.
    pub(crate) fn require_unchanged(
        &self,
        context: BuildContext,
        request: Option<BuildRequest>,
        mode: Mode,
        waivers: &[Waiver],
    ) -> Result<NativeCheck> {
        let Some(request) = request else {
            require_waived(BTreeSet::new(), waivers)?;
            return Ok(NativeCheck::NotChecked);
        };

        let changed = match self {
            Self::Derived(built) => {
                let now = native_inputs(context, request, mode)?;
                changed_groups(&built.native.inputs, &now)
            }
            Self::Listed {
                commit,
                patterns,
                inputs,
                follows_links,
            } => {
                let listing = Listing {
                    root: request.project.root(),
                    patterns,
                    store: context.store(),
                };
                let mut changed = if *follows_links {
                    listing.changed_since(inputs)?
                } else {
                    listing.changed_since_old_gate(commit, inputs)?
                };
                // The gate can say nothing of the files that a newer pattern names.
                if adopted_patterns(request.recipe) != patterns {
                    changed.insert(format!("{} [adopt]", request.recipe.image.file));
                }
                changed
            }
            Self::Unknown => BTreeSet::new(),
        };
        require_waived(changed, waivers)?;
        Ok(self.strongest_check())
    }
}

fn adopted_patterns(recipe: &Recipe) -> &[String] {
    recipe
        .image
        .adopt
        .as_ref()
        .map_or(&[], |adopt| &adopt.native)
}

/// The names of the inputs that differ.
fn changed_groups(gated: &GroupedInputs, now: &GroupedInputs) -> BTreeSet<String> {
    let none = Inputs::new();
    let mut changed = BTreeSet::new();
    for group in gated.keys().chain(now.keys()) {
        let old = gated.get(group).unwrap_or(&none);
        let new = now.get(group).unwrap_or(&none);
        changed.extend(changed_inputs(old, new).map(str::to_owned));
    }
    // A step differs whenever one that it uses does, and the cause is named under that one.
    changed.retain(|name| !name.starts_with("(step "));
    changed
}

/// Refuses unless every change is waived, and every waiver is of a change.
fn require_waived(mut changed: BTreeSet<String>, waivers: &[Waiver]) -> Result<()> {
    for Waiver { path, .. } in waivers {
        if !changed.remove(path) {
            let error = bad_input!("`{path}` is waived, but is no native input that changed");
            return Err(error.hint("name it as the refusal does"));
        }
    }
    if changed.is_empty() {
        return Ok(());
    }
    let inputs = text::listing(changed);
    let error = refused!("these native inputs differ from the gated build's:{inputs}");
    Err(error
        .hint("build and gate a new image, or let one through with --waive PATH --reason TEXT"))
}
