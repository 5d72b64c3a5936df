//! Turns the steps of a recipe into [`Step`]s for some targets, without running any.

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_inspect::{Arch, Target};
use dunnage_recipe::pins::{Pin, Pins};
use dunnage_recipe::{KernelsTable, Processor, Recipe, StepRecipe, Table, digest_of};
use dunnage_store::disk::HostFile;
use dunnage_store::{Digest, Kind, Result, Tree, bad_input};

use super::{
    Action, HostPath, Step, cargo, command, conda, cross, dockerfile, go, kernels, python, source,
    targets, toolchain,
};
use crate::BuildContext;
use crate::files::{AbsoluteLinks, Inputs, Patterns, ProjectFiles, inputs_of, merge};

/// The input that only the front may have.
pub(super) const VERSION_INPUT: &str = "(version)";

pub struct Planner<'a> {
    pub(super) context: BuildContext<'a>,
    pub(super) files: &'a ProjectFiles<'a>,
    pub(super) pins: &'a Pins,
    version: &'a str,
    pub(super) targets: &'a [Target],
    pub(super) recipe: &'a Recipe,
    recipes: BTreeMap<&'a str, StepRecipe<'a>>,
    planned: BTreeMap<String, Option<Arc<Step>>>,
}

/// What a kind of step derives from its own keys.
pub(super) struct Derived {
    files: Tree<HostFile>,
    settings: Inputs,
    action: Box<dyn Action>,
}

impl Derived {
    pub fn new(files: Tree<HostFile>, action: impl Action + 'static) -> Self {
        Self {
            files,
            settings: Inputs::new(),
            action: Box::new(action),
        }
    }

    /// Adds an input that is no file. The brackets keep its name apart from those of files.
    pub fn with_setting(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.settings.insert(format!("({name})"), Digest::of(value));
        self
    }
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
        let planner = Self {
            context,
            files,
            pins,
            version,
            targets,
            recipe,
            recipes: recipe.steps()?,
            planned: BTreeMap::new(),
        };
        planner.check_native_steps()?;
        Ok(planner)
    }

    /// The step of that name, or `None` if it is for none of the targets.
    pub fn step(&mut self, name: &str) -> Result<Option<Arc<Step>>> {
        if let Some(planned) = self.planned.get(name) {
            return Ok(planned.clone());
        }
        let recipe = self.recipe_of(name)?;
        let step = self
            .plan(&recipe)
            .map_err(|error| error.within(recipe.heading()))?;
        self.planned.insert(name.into(), step.clone());
        Ok(step)
    }

    pub(super) fn recipe_of(&self, name: &str) -> Result<StepRecipe<'a>> {
        self.recipes.get(name).copied().ok_or_else(|| {
            let known: Vec<_> = self.recipes.keys().copied().collect();
            bad_input!("there is no step `{name}`")
                .hint(format!("the steps are: {}", known.join(", ")))
        })
    }

    fn plan(&mut self, recipe: &StepRecipe) -> Result<Option<Arc<Step>>> {
        let targets = self.targets_of(recipe);
        if targets.is_empty() {
            return Ok(None);
        }
        cross::require_toolchain(recipe, self.recipe)?;
        let mut uses = Vec::new();
        for name in recipe.uses() {
            if let Some(used) = self.step(name)? {
                uses.push(used);
            }
        }

        let arches = self.arches_of(recipe, &targets);
        let mut toolchain = self.packages_of(recipe, &targets)?;
        let derived = match recipe.table {
            Table::Cargo(table) => cargo::derive(self, table, &targets)?,
            Table::Go(table) => go::derive(self, recipe.name, table, &targets, &toolchain)?,
            Table::Python(table) => python::derive(self, table, &targets, &toolchain)?,
            Table::Command(table) => command::derive(table, &arches),
            Table::Dockerfile(table) => dockerfile::derive(self, table, &arches)?,
            Table::Source(table) => source::derive(self, recipe.name, table)?,
            Table::Debian(table) => super::debian::derive(self, recipe.name, table)?,
            // Its packages are its output, and it has no toolchain.
            Table::Conda(_) => conda::derive(std::mem::take(&mut toolchain)),
            Table::Kernels(table) => {
                uses = self.kernels_for_each(recipe, table, &arches, &uses)?;
                kernels::derive_bundle(recipe.name, &arches)
            }
        };
        let step = self.finish(recipe, recipe.name, derived, toolchain, uses)?;
        Ok(Some(step))
    }

    pub(super) fn targets_of(&self, recipe: &StepRecipe) -> Vec<Target> {
        let mut targets = match recipe.shared() {
            Some(shared) => shared.arch.select(self.targets),
            None => self.targets.to_vec(),
        };
        if matches!(recipe.table, Table::Kernels(_)) {
            targets.retain(|target| *target != Target::Cpu);
        }
        targets
    }

    /// The kinds of code that a step compiles for its `targets`.
    fn arches_of(&self, recipe: &StepRecipe, targets: &[Target]) -> Vec<Arch> {
        let mut asked = self.recipe.arches.clone();
        if asked.is_empty() {
            asked.extend(targets.iter().copied().map(Arch::from));
        }
        asked.retain(|arch| targets.contains(&arch.target));
        match recipe.shared() {
            Some(shared) => shared.arch.to_compile(&asked),
            None => asked,
        }
    }

    pub(super) fn packages_of(&self, recipe: &StepRecipe, targets: &[Target]) -> Result<Vec<Pin>> {
        let sets = toolchain::sets_for(recipe, targets, self.recipe.processor());
        self.pins.packages_for(&sets)
    }

    /// Each target compiles in a step of its own, so that machines can share the work in a cache.
    fn kernels_for_each(
        &self,
        recipe: &StepRecipe,
        table: &KernelsTable,
        arches: &[Arch],
        uses: &[Arc<Step>],
    ) -> Result<Vec<Arc<Step>>> {
        let mut steps = Vec::new();
        for &arch in arches {
            let name = kernels::step_name(recipe.name, arch);
            let toolchain = self.packages_of(recipe, &[arch.target])?;
            let derived = kernels::derive(self, table, arch)?;
            steps.push(self.finish(recipe, &name, derived, toolchain, uses.to_vec())?);
        }
        Ok(steps)
    }

    /// Adds what comes from the keys that all kinds share.
    fn finish(
        &self,
        recipe: &StepRecipe,
        name: &str,
        derived: Derived,
        toolchain: Vec<Pin>,
        uses: Vec<Arc<Step>>,
    ) -> Result<Arc<Step>> {
        let files = self.all_files(recipe, derived.files)?;
        let contents = self.files.contents(&files)?;
        let mut env = BTreeMap::new();
        let mut host_tools = Vec::new();
        let mut host_paths = Vec::new();
        if let Some(shared) = recipe.shared() {
            for (key, value) in shared.env {
                env.insert(key.clone(), self.stamped(value));
            }
            host_tools = shared.host_tools.to_vec();
            for written in shared.host_paths {
                host_paths.push(HostPath::read(written, self.context.store())?);
            }
        }

        let mut inputs = derived.settings;
        inputs.extend(inputs_of(&contents));
        inputs.insert(recipe.heading(), digest_of(recipe.written));
        for pin in toolchain.iter().chain(derived.action.packages()) {
            inputs.insert(format!("({})", pin.file), pin.content.digest);
        }
        for host_path in &host_paths {
            let (name, digest) = host_path.as_input(self.files)?;
            inputs.insert(name, digest);
        }
        let processor = cross::processor_of(recipe, self.recipe.processor());
        if processor != Processor::Amd64 {
            inputs.insert("(processor)".into(), Digest::of(processor.machine()));
        }
        if recipe.holds_stamp() {
            inputs.insert(VERSION_INPUT.into(), Digest::of(self.version));
        }

        let mut keyed = inputs.clone();
        for used in &uses {
            let name = format!("(step {})", used.label);
            inputs.insert(name.clone(), Digest::of_value(&used.inputs));
            keyed.insert(name, Digest::of_value(&used.keyed));
        }

        let mut step = Step {
            label: format!("{}.{name}", recipe.kind),
            name: name.into(),
            image: self.recipe.image.name.clone(),
            inputs,
            keyed,
            files,
            contents,
            toolchain,
            uses,
            host_tools,
            host_paths,
            env,
            processor,
            action: derived.action,
        };
        let is_command = matches!(recipe.table, Table::Command(_));
        if is_command && !targets::matter_to(&step, recipe, self.context.store())? {
            step.keyed.remove(targets::INPUT);
        }
        Ok(Arc::new(step))
    }

    /// The `derived` files, those that `inputs` names, and what their links lead to.
    fn all_files(&self, recipe: &StepRecipe, derived: Tree<HostFile>) -> Result<Tree<HostFile>> {
        let mut files = derived;
        if let Some(shared) = recipe.shared() {
            merge(&mut files, self.files.select_all(shared.inputs)?);
            let absolute = match recipe.table {
                Table::Dockerfile(_) => AbsoluteLinks::Keep,
                _ => AbsoluteLinks::Follow,
            };
            let excluded = Patterns::excluded_by(shared.inputs)?;
            self.files.follow_links(&mut files, &excluded, absolute)?;
        }
        for (name, entry) in files.iter() {
            if let Kind::Special(what) = &entry.kind {
                return Err(bad_input!(
                    "`{}` is a {what}, not a file, folder or link",
                    &name[1..]
                ));
            }
        }
        Ok(files)
    }

    pub(super) fn stamped(&self, text: &str) -> String {
        text.replace("{version}", self.version)
    }
}
