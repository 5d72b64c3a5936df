//! What is known of an image before it is tested: from its provenance, from the gate of the image
//! that it is a swap of, from its recipe, and from the user.

use std::sync::Arc;

use dunnage_assemble::evidence::Description;
use dunnage_assemble::with_declared;
use dunnage_inspect::CheckOptions;
use dunnage_oci::{Opened, media};
use dunnage_recipe::Recipe;
use dunnage_store::{Result, bad_input, progress, refused};

use super::Gating;
use crate::evidence::{built_for, read_description};
use crate::gate::Gate;
use crate::swap::Native;
use crate::{Gated, History, Machine, Trust, description};

pub(super) struct Background {
    pub version: Option<String>,
    pub has_untracked_inputs: bool,
    pub recipe: Option<Recipe>,
    /// Known even where the project is not at hand.
    pub recipe_name: Option<String>,
    pub options: CheckOptions,
    pub front: Option<String>,
    pub native: Native,
}

impl Background {
    pub fn of(gating: &Gating, machine: &Machine, opened: &Opened) -> Result<Self> {
        let claims = &gating.claims;
        let trust = &gating.keys.trust;
        let built = provenance(machine, opened, trust)?;
        let inherited = gate_of_base(machine, opened, trust)?;

        let known_as = match &built {
            Some(built) => Some(built.recipe.clone()),
            None => inherited.as_ref().and_then(|gate| gate.recipe.clone()),
        };
        let recipe = recipe(gating, known_as.as_ref())?;
        let recipe = recipe.map(|recipe| recipe.for_platform(Some(opened.image.platform())));

        if let (Some(claimed), Some(built)) = (claims.version, &built)
            && claimed != built.version
        {
            return Err(bad_input!(
                "the image was stamped {}, not {claimed}",
                built.version
            ));
        }
        let version = claims.version.or(opened.image.version());

        let built_front = built.as_ref().and_then(|built| built.front.as_ref());
        let front = (claims.front.map(str::to_owned))
            .or_else(|| inherited.as_ref()?.front.clone())
            .or_else(|| Some(built_front?.path.clone()));

        let mut options = options(
            gating,
            built.as_ref(),
            inherited.as_deref(),
            recipe.as_ref(),
        );
        // Builds for different targets can give one digest, and a gate is of the digest.
        options.targets.extend(built_for(opened, trust)?);
        options.targets.sort();
        options.targets.dedup();

        Ok(Self {
            version: version.filter(|it| !it.trim().is_empty()).map(Into::into),
            has_untracked_inputs: built.as_ref().is_some_and(|built| built.untracked_inputs),
            options,
            front,
            native: match (claims.commit, gating.project.zip(recipe.as_ref()), built) {
                (Some(commit), Some((project, recipe)), _) => {
                    Native::listed(project, recipe, commit, machine.store())?
                }
                (_, _, Some(built)) => Native::Derived(built.into()),
                _ => inherited
                    .map(|gate| gate.native.clone())
                    .unwrap_or_default(),
            },
            recipe_name: recipe.as_ref().map(|it| it.name.clone()).or(known_as),
            recipe,
        })
    }
}

/// A layout or a registry also keeps the provenance of earlier builds of the digest, so the store's
/// comes first. The gate copies it, and whoever signs the gate then vouches for it.
fn provenance(machine: &Machine, opened: &Opened, trust: &Trust) -> Result<Option<Description>> {
    let stored = machine.local().open(&opened.image.digest().into()).ok();
    let places: Vec<_> = stored.iter().chain([opened]).collect();
    for place in &places {
        if let Some(trusted) = description(place, trust)? {
            return Ok(Some(trusted));
        }
    }

    // The image was built without the key. That will do unless someone has added another account.
    let mut unsigned = Vec::new();
    for place in &places {
        for evidence in Trust::Anyone.evidence_of(place, media::PROVENANCE)? {
            unsigned.push(read_description(&evidence)?);
        }
    }
    unsigned.dedup();
    if unsigned.len() > 1 {
        let error =
            refused!("the image has provenance that differs, and this key signed none of it");
        return Err(error.hint("build it with --key"));
    }
    if !unsigned.is_empty() {
        progress::note(
            "note: this key did not sign the image's provenance, and now vouches for it",
        );
    }
    Ok(unsigned.pop())
}

/// The gate that the image's proof names, if it is a swap.
fn gate_of_base(machine: &Machine, opened: &Opened, trust: &Trust) -> Result<Option<Arc<Gate>>> {
    let history = History::gather(opened, machine.local(), trust)?;
    let named = history
        .own_proofs()
        .last()
        .map(|it| Gated::named_by(it, &history));
    Ok(named.and_then(Result::ok).map(|gated| gated.gate))
}

/// The recipe that was named or that built the image. Another builder's image has none unless it is
/// being adopted.
fn recipe(gating: &Gating, known_as: Option<&String>) -> Result<Option<Recipe>> {
    let is_adopted = gating.claims.recipe.is_some() || gating.claims.commit.is_some();
    match (gating.project, known_as) {
        (Some(project), _) if is_adopted => project.recipe(gating.claims.recipe).map(Some),
        (Some(project), Some(name)) if project.recipe_names().contains(name) => {
            project.recipe(Some(name)).map(Some)
        }
        (None, _) if is_adopted => {
            let error = bad_input!("--recipe and --commit need the project");
            Err(error.hint("name it with -C DIR, or start one with `dunnage init`"))
        }
        _ if gating.tests.model.is_some() => {
            let error = bad_input!("--model needs a recipe's smoke test");
            Err(error.hint("use -C DIR and --recipe NAME"))
        }
        _ => Ok(None),
    }
}

fn options(
    gating: &Gating,
    built: Option<&Description>,
    inherited: Option<&Gate>,
    recipe: Option<&Recipe>,
) -> CheckOptions {
    let declared = &gating.claims.declared;
    let known = match (built, inherited, recipe) {
        (Some(built), _, _) => built.check.clone(),
        (_, Some(gate), _) => gate.options.clone(),
        (_, _, Some(recipe)) => recipe.declared(&declared.targets),
        _ => CheckOptions::default(),
    };

    let mut options = with_declared(&known, declared);
    // `--arch` cannot take away a target that the image was built for.
    if built.is_none() && !declared.targets.is_empty() {
        options.targets.clear();
    }
    options.targets.extend(&declared.targets);
    options
}
