//! A payload: the rules of its recipe that apply to some targets, and the tree that they make.

mod carried;
mod closure;
mod gather;
mod grouping;
mod ignored;
mod links;
mod place;
mod prefix;
pub(crate) mod secrets;

use std::sync::Arc;

use dunnage_inspect::{Target, scan_file};
use dunnage_recipe::{Files, Ignored, Layering, Owner, Parsed, PayloadRecipe, digest_of};
use dunnage_steps::files::{Inputs, Patterns, ProjectFiles, Selector, inputs_of};
use dunnage_steps::step::{Planner, Step};
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Context, Digest, Error, Result, bad_input, path, progress, text};
use serde_json::Value;

use crate::BuildRequest;
use crate::plan::Side;
use carried::IgnoredInputs;
pub use gather::{Gathered, PayloadFile, Taken, claimed_twice, inside_a_file};
pub use ignored::GitIgnore;
pub use links::OutwardLink;
pub use place::Placed;
use place::place;

pub struct Payload<'a> {
    pub name: &'a str,
    pub side: Side,
    recipe: &'a Parsed<PayloadRecipe>,
    targets: &'a [Target],
    pub rules: Vec<Rule<'a>>,
}

/// A `[[files]]` rule that applies to the targets.
pub struct Rule<'a> {
    pub files: &'a Files,
    /// `to`, in its one spelling.
    pub to: String,
    /// Begins every message about it.
    pub heading: String,
    pub origin: Origin,
    written: &'a Value,
}

pub enum Origin {
    /// A link or an empty folder.
    Recipe,
    Project(FromProject),
    Step(Arc<Step>, IgnoredInputs),
}

pub struct FromProject {
    pub placed: Vec<Placed<HostFile>>,
    pub outward_links: Vec<OutwardLink>,
    /// `from` names one file.
    is_outright: bool,
}

/// What all the payloads of one build are planned with.
pub struct Planning<'a, 'b> {
    pub request: BuildRequest<'a>,
    pub files: &'b ProjectFiles<'b>,
    pub planner: Planner<'b>,
    pub git_ignore: GitIgnore,
}

impl<'a> Payload<'a> {
    pub fn plan(
        name: &'a str,
        recipe: &'a Parsed<PayloadRecipe>,
        side: Side,
        planning: &mut Planning<'a, '_>,
    ) -> Result<Self> {
        let mut payload = Self {
            name,
            side,
            recipe,
            targets: planning.request.targets,
            rules: Vec::new(),
        };
        for (number, files) in recipe.files.iter().enumerate() {
            let heading = format!("{} [[files]] to {}", recipe.file, files.to);
            let in_rule = |error: Error| error.within(&heading);
            validate(files, side).map_err(in_rule)?;
            if !files.arch.any_of(payload.targets) {
                continue;
            }

            let origin = match (&files.step, &files.from) {
                (None, None) => Ok(Origin::Recipe),
                (None, Some(from)) => payload
                    .take_from_project(files, from, planning)
                    .map(Origin::Project),
                (Some(step), _) => match planning.planner.step(step)? {
                    Some(step) => take_from_step(files, step, planning),
                    // It is for other targets.
                    None => continue,
                },
            };
            payload.rules.push(Rule {
                files,
                to: path::normalize(&files.to)?,
                origin: origin.map_err(in_rule)?,
                heading,
                written: &recipe.written["files"][number],
            });
        }
        Ok(payload)
    }

    fn take_from_project(
        &self,
        rule: &Files,
        from: &str,
        planning: &Planning,
    ) -> Result<FromProject> {
        let Planning {
            files, git_ignore, ..
        } = planning;
        let root = files.project.root();
        let selector = files.selector(from)?;
        let on_host = disk::host_path(root, &selector.fixed);
        secrets::require_not_in_git(&selector.fixed, root)?;

        // A closure is looked for all around its library, and is as good as named.
        let around = Selector {
            fixed: path::parent(&selector.fixed).into(),
            pattern: None,
        };
        let searched = if rule.closure { &around } else { &selector };
        let is_folder = on_host.is_dir();
        let asks_git = is_folder && rule.ignored != Some(Ignored::Take);
        let (tree, ()) = rayon::join(
            || files.select(searched, &|_| true),
            || {
                if asks_git {
                    git_ignore.prepare(&on_host);
                }
            },
        );
        let tree = tree?;
        if tree.is_empty() {
            return Err(bad_input!("`{from}` matches nothing in the project"));
        }

        let mut placed = place(rule, &selector, &tree, scan_file)?;
        if asks_git {
            let ignored = git_ignore.inside(root, &selector.fixed, &tree)?;
            if !ignored.is_empty() && !git_ignore.ignores_itself(files, from)? {
                ignored::settle(rule, &mut placed, |item| ignored.covers(&item.from))?;
            }
        }
        self.prune(rule, &mut placed, |file| file.stat.size);

        let mut outward_links = Vec::new();
        if is_folder {
            let folder = on_host.canonicalize().or_bad_input(on_host.display())?;
            outward_links = links::leaving_host_folder(&placed, root, &folder);
        }
        Ok(FromProject {
            placed,
            outward_links,
            is_outright: !is_folder && !rule.closure,
        })
    }

    /// Leaves out the data for other GPUs, if the rule asks for that.
    fn prune<F>(&self, rule: &Files, placed: &mut Vec<Placed<F>>, size_of: fn(&F) -> u64) {
        if !rule.prune {
            return;
        }
        let is_for_others = |item: &mut Placed<F>| {
            dunnage_inspect::serves_other_targets_only(&item.from, self.targets)
        };
        let sizes: Vec<u64> = placed
            .extract_if(.., is_for_others)
            .filter_map(|item| item.entry.as_file().map(size_of))
            .collect();
        if !sizes.is_empty() {
            progress::note(format!(
                "{}: left out {} files for other GPUs, which saves {}",
                self.name,
                sizes.len(),
                text::bytes(sizes.iter().sum())
            ));
        }
    }

    /// Whether the image's `/etc/passwd` or `/etc/group` has to be read for it.
    pub fn names_an_owner(&self) -> bool {
        let mut owners = self.rules.iter().filter_map(|it| it.files.owner.as_ref());
        owners.any(Owner::has_name)
    }

    /// Whether it may come to more layers than one or two.
    pub fn may_hold_packages(&self) -> bool {
        self.side == Side::Native && self.steps().next().is_some()
    }

    /// The steps whose output it takes.
    pub fn steps(&self) -> impl Iterator<Item = &Arc<Step>> {
        self.rules.iter().filter_map(|rule| match &rule.origin {
            Origin::Step(step, _) => Some(step),
            _ => None,
        })
    }

    pub fn placed_from_project(&self) -> impl Iterator<Item = &Placed<HostFile>> {
        self.rules.iter().flat_map(Rule::placed_from_project)
    }

    pub fn project_files(&self) -> impl Iterator<Item = &HostFile> {
        self.placed_from_project()
            .filter_map(|item| item.entry.as_file())
    }

    /// For each rule that takes a step's output, the inputs of that step that git ignores.
    pub fn ignored_inputs(&self) -> impl Iterator<Item = &IgnoredInputs> {
        self.rules.iter().filter_map(|rule| match &rule.origin {
            Origin::Step(_, ignored) => Some(ignored),
            _ => None,
        })
    }

    /// What it is made from, apart from its steps' own inputs.
    pub fn inputs(&self, files: &ProjectFiles) -> Result<Inputs> {
        let taken = self
            .placed_from_project()
            .map(|item| (item.from.clone(), item.entry.clone()))
            .collect();
        let mut inputs: Inputs = inputs_of(&files.contents(&taken)?).collect();

        let rules = Value::from_iter(self.rules.iter().map(Rule::as_input));
        inputs.insert(format!("{} [[files]]", self.recipe.file), digest_of(&rules));
        Ok(inputs)
    }
}

/// Refuses a rule that is wrong in itself, whatever targets it is for.
fn validate(rule: &Files, side: Side) -> Result<()> {
    rule.validate()?;
    if side == Side::Front && rule.layer == Some(Layering::Uncompressed) {
        let error = bad_input!("the front is one layer, so no file of it has a layer of its own");
        return Err(error.hint("move this rule to another payload"));
    }
    Patterns::new(rule.exclude.iter().map(String::as_str))?;
    if rule.step.is_some() {
        place::selector_in_output(rule)?;
    }
    Ok(())
}

fn take_from_step(rule: &Files, step: Arc<Step>, planning: &Planning) -> Result<Origin> {
    secrets::require_no_git_inputs(&step, planning.request.project.root())?;
    let ignored = match rule.ignored {
        Some(Ignored::Take) => IgnoredInputs::default(),
        _ => IgnoredInputs::of(&step, planning)?,
    };
    Ok(Origin::Step(step, ignored))
}

impl Rule<'_> {
    pub fn placed_from_project(&self) -> &[Placed<HostFile>] {
        match &self.origin {
            Origin::Project(taken) => &taken.placed,
            _ => &[],
        }
    }

    /// The rule as written, with `ignored` replaced by its effect. So saying `"take"` of files that
    /// a gated image already holds changes no input.
    fn as_input(&self) -> Value {
        let mut written = self.written.clone();
        if let Some(keys) = written.as_object_mut() {
            keys.remove("ignored");
        }
        if let Origin::Step(_, ignored) = &self.origin
            && self.files.ignored == Some(Ignored::Leave)
            && !ignored.is_empty()
        {
            written["ignored"] = Digest::of_value(ignored).hex().into();
        }
        written
    }
}
