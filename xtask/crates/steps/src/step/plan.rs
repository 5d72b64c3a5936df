//! Turns the steps of a recipe into [`Step`]s for some targets, without running any.

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_inspect::Target;
use dunnage_store::disk::HostFile;
use dunnage_store::{Digest, Result, Tree, bad_input};

use super::{Action, Step, cargo, command, conda, dockerfile, go, kernels, source};
use crate::BuildContext;
use crate::files::{Inputs, ProjectFiles, inputs_of};
use dunnage_recipe::pins::{Pin, Pins, Request};
use dunnage_recipe::{Recipe, StepRecipe, Table, digest_of};

/// The input that only the front may have.
pub const VERSION_INPUT: &str = "(version)";

pub struct Planner<'a> {
    pub(super) context: BuildContext<'a>,
    pub(super) files: &'a ProjectFiles<'a>,
    pub(super) pins: &'a Pins,
    pub(super) version: &'a str,
    targets: &'a [Target],
    recipes: BTreeMap<&'a str, StepRecipe<'a>>,
    planned: BTreeMap<String, Option<Arc<Step>>>,
    in_progress: Vec<String>,
}

/// What a kind of step adds to the keys that all kinds share.
pub(super) struct Derived {
    pub files: Tree<HostFile>,
    pub inputs: Inputs,
    pub action: Box<dyn Action>,
}

impl Derived {
    pub(super) fn new(files: Tree<HostFile>, action: impl Action + 'static) -> Self {
        Self {
            files,
            inputs: Inputs::new(),
            action: Box::new(action),
        }
    }

    /// Names a setting that the output depends on. The brackets keep it apart from the names of files.
    pub(super) fn with(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.inputs.insert(format!("({name})"), Digest::of(value));
        self
    }
}

/// The packages that a step needs for `targets`.
fn requests(step: &StepRecipe, targets: &[Target]) -> Vec<Request> {
    let any = |is: fn(&Target) -> bool| targets.iter().any(is);
    let own: &[&str] = match step.table {
        Table::Conda(conda) => {
            return Request::group(
                conda.packages.iter().map(String::as_str),
                conda.dependencies,
            );
        }
        Table::Cargo(_) if targets.contains(&Target::Metal) => &["@cc", "@rust", "@rust-macos"],
        Table::Cargo(_) => &["@cc", "@rust"],
        Table::Go(go) if go.cgo => &["@cc", "@go"],
        Table::Go(_) => &["@go"],
        Table::Kernels(_) if any(|target| matches!(target, Target::Sm(_))) => &["@clang", "@ptxas"],
        Table::Kernels(_) => &["@clang"],
        Table::Command(_) => &["@cc"],
        Table::Dockerfile(_) | Table::Source(_) => &[],
    };
    let added = step.shared().map_or(&[][..], |shared| shared.toolchain);
    Request::group(
        own.iter().copied().chain(added.iter().map(String::as_str)),
        true,
    )
}

/// The packages that a step needs for any target.
pub fn all_requests(step: &StepRecipe) -> Vec<Request> {
    let may_be_metal = step.payload_arch.any_of(&[Target::Metal]);
    requests(
        step,
        &[Target::Sm(90)]
            .into_iter()
            .chain(may_be_metal.then_some(Target::Metal))
            .collect::<Vec<_>>(),
    )
}

impl<'a> Planner<'a> {
    pub fn new(
        context: BuildContext<'a>,
        files: &'a ProjectFiles<'a>,
        pins: &'a Pins,
        recipe: &'a Recipe,
        targets: &'a [Target],
        version: &'a str,
    ) -> Result<Self> {
        let (planned, in_progress) = Default::default();
        Ok(Self {
            context,
            files,
            pins,
            version,
            targets,
            recipes: recipe.steps()?,
            planned,
            in_progress,
        })
    }

    /// The step of that name, or `None` if it is for none of the targets.
    pub fn step(&mut self, name: &str) -> Result<Option<Arc<Step>>> {
        if let Some(planned) = self.planned.get(name) {
            return Ok(planned.clone());
        }
        let known = || {
            format!(
                "the steps are: {}",
                self.recipes.keys().copied().collect::<Vec<_>>().join(", ")
            )
        };
        let recipe = *self
            .recipes
            .get(name)
            .ok_or_else(|| bad_input!("there is no step `{name}`").hint(known()))?;
        if self.in_progress.iter().any(|outer| outer == name) {
            return Err(bad_input!(
                "steps use each other: {} -> {name}",
                self.in_progress.join(" -> ")
            ));
        }
        self.in_progress.push(name.into());
        let step = self
            .plan(&recipe)
            .map_err(|error| error.within(recipe.heading()))?;
        self.in_progress.pop();
        self.planned.insert(name.into(), step.clone());
        Ok(step)
    }

    fn plan(&mut self, recipe: &StepRecipe) -> Result<Option<Arc<Step>>> {
        let mut targets = recipe.shared().map_or(self.targets.to_vec(), |shared| {
            shared.arch.select(self.targets)
        });
        targets
            .retain(|target| *target != Target::Cpu || !matches!(recipe.table, Table::Kernels(_)));
        if targets.is_empty() {
            return Ok(None);
        }
        let used = recipe
            .shared()
            .into_iter()
            .flat_map(|shared| shared.uses)
            .map(|name| self.step(name));
        let mut uses: Vec<_> = used
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect();
        let packages = self.pins.packages_for(&requests(recipe, &targets))?;
        let derived = match recipe.table {
            Table::Cargo(table) => cargo::derive(self, table, &targets)?,
            Table::Go(table) => go::derive(self, recipe.name, table, &targets, &packages)?,
            Table::Command(table) => command::derive(table, &targets),
            Table::Dockerfile(table) => dockerfile::derive(self, table, &targets)?,
            Table::Source(table) => source::derive(self, recipe.name, table)?,
            Table::Conda(_) => {
                return self
                    .finish(recipe, None, conda::derive(packages), Vec::new(), uses)
                    .map(Some);
            }
            // Each target compiles alone, so that machines can share the work through a cache.
            Table::Kernels(table) => {
                let compile = |target: &Target| {
                    let toolchain = self.pins.packages_for(&requests(recipe, &[*target]))?;
                    self.finish(
                        recipe,
                        Some(*target),
                        kernels::derive(self, table, *target)?,
                        toolchain,
                        uses.clone(),
                    )
                };
                uses = targets.iter().map(compile).collect::<Result<_>>()?;
                kernels::derive_bundle(recipe.name, &targets)
            }
        };
        self.finish(recipe, None, derived, packages, uses).map(Some)
    }

    fn finish(
        &self,
        recipe: &StepRecipe,
        part: Option<Target>,
        Derived {
            mut files,
            mut inputs,
            action,
        }: Derived,
        toolchain: Vec<Pin>,
        uses: Vec<Arc<Step>>,
    ) -> Result<Arc<Step>> {
        let shared = recipe.shared();
        let declared = self
            .files
            .select_all(shared.map_or(&[], |shared| shared.inputs))?;
        declared
            .into_iter()
            .for_each(|(name, entry)| files.insert(name, entry));
        let contents = self.files.contents(&files)?;
        inputs.extend(inputs_of(&contents));
        inputs.insert(recipe.heading(), digest_of(recipe.written));
        inputs.extend(
            toolchain
                .iter()
                .chain(action.packages())
                .map(|pin| (format!("({})", pin.file), pin.content.digest)),
        );
        inputs.extend(uses.iter().map(|step| {
            (
                format!("(step {})", step.label),
                Digest::of_value(&step.inputs),
            )
        }));
        if recipe.written["run"]
            .as_str()
            .is_some_and(|script| script.replace("${version}", "").contains("{version}"))
        {
            return Err(bad_input!("`run` is not stamped")
                .hint("set env = { VERSION = \"{version}\" }, and use $VERSION"));
        }
        if ["env", "ldflags"]
            .iter()
            .any(|key| recipe.written[key].to_string().contains("{version}"))
        {
            inputs.insert(VERSION_INPUT.into(), Digest::of(self.version));
        }
        let env = shared
            .into_iter()
            .flat_map(|shared| shared.env)
            .map(|(key, value)| (key.clone(), self.stamped(value)));
        let name = part.map_or(recipe.name.into(), |target| {
            format!("{}.{target}", recipe.name)
        });
        let (label, env) = (format!("{}.{name}", recipe.kind), env.collect());
        let host_tools = shared.map_or(Vec::new(), |shared| shared.host_tools.to_vec());
        Ok(Arc::new(Step {
            label,
            name,
            inputs,
            files,
            contents,
            toolchain,
            uses,
            host_tools,
            env,
            action,
        }))
    }

    pub(super) fn stamped(&self, text: &str) -> String {
        text.replace("{version}", self.version)
    }
}
