//! The faults that the recipes and the lock file show for some targets, without reading an input.

use std::collections::BTreeMap;

use dunnage_recipe::{StepRecipe, Table};
use dunnage_store::{Result, bad_input};

use super::plan::Planner;
use super::{cargo, go};

impl<'a> Planner<'a> {
    /// Checks the steps that the native payloads need.
    pub(super) fn check_native_steps(&self) -> Result<()> {
        for step in self.needed_steps(false)? {
            if step.holds_stamp() {
                let label = format!("{}.{}", step.kind, step.name);
                let error = bad_input!("{label} uses {{version}}, but is not only the front's");
                return Err(error.hint(
                    "a native payload that holds the stamp could never be swapped onto; \
                     name its payload as `front`",
                ));
            }
            let targets = self.targets_of(&step);
            let fits = match step.table {
                Table::Cargo(table) => cargo::apple_sdk(table, &targets).map(drop),
                Table::Go(table) => go::platform(self, table, &targets).map(drop),
                _ => Ok(()),
            };
            fits.map_err(|error| error.within(step.heading()))?;
        }
        Ok(())
    }

    /// Checks that every step that the image needs exists, is pinned and has well-formed patterns.
    /// Planning finds the same one step at a time, so only a step whose planning fetches calls this.
    pub(super) fn check_before_fetching(&self) -> Result<()> {
        for step in [self.needed_steps(false)?, self.needed_steps(true)?].concat() {
            self.check_pins_and_patterns(&step)
                .map_err(|error| error.within(step.heading()))?;
        }
        Ok(())
    }

    fn check_pins_and_patterns(&self, step: &StepRecipe) -> Result<()> {
        self.packages_of(step, &self.targets_of(step))?;
        for item in step.shared().map_or(&[][..], |shared| shared.inputs) {
            self.files.selector(item.trim_start_matches('!'))?;
        }
        if let Table::Source(table) = step.table
            && let Some(url) = &table.url
        {
            self.pins.archive(url, table.sha256.as_deref())?;
        }
        if let Table::Dockerfile(table) = step.table {
            for image in table.images.values() {
                self.pins
                    .image(&image.parse()?, self.recipe.platform.as_ref())?;
            }
        }
        Ok(())
    }

    /// The steps that the front, or the other payloads, take or use for the targets.
    fn needed_steps(&self, of_front: bool) -> Result<Vec<StepRecipe<'a>>> {
        let mut pending = Vec::new();
        for (name, payload) in &self.recipe.payloads {
            if self.recipe.is_front(name) == of_front && payload.arch.any_of(self.targets) {
                let rules = payload
                    .files
                    .iter()
                    .filter(|rule| rule.arch.any_of(self.targets));
                for step in rules.filter_map(|rule| rule.step.as_ref()) {
                    pending.push((step, payload.file.clone()));
                }
            }
        }

        let mut needed = BTreeMap::new();
        while let Some((name, named_in)) = pending.pop() {
            let step = self
                .recipe_of(name)
                .map_err(|error| error.within(named_in))?;
            if !self.targets_of(&step).is_empty() && needed.insert(name, step).is_none() {
                pending.extend(step.uses().iter().map(|used| (used, step.heading())));
            }
        }
        Ok(needed.into_values().collect())
    }
}
