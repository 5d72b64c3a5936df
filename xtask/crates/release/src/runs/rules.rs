//! `matrix.toml`: what a project calls its platforms and checks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use dunnage_recipe::Arches;
use dunnage_store::text::without_byte_order_mark;
use dunnage_store::{Context, Result, bad_input};
use serde::Deserialize;

use super::read_text;

const FILE: &str = "matrix.toml";
const MAX_FILE: u64 = 1 << 20;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// The rows that show even with no run, in order.
    pub(crate) surfaces: Vec<String>,
    /// Other names that runs give to a surface.
    aliases: BTreeMap<String, String>,
    /// The targets that a run on each surface tests.
    targets: BTreeMap<String, Vec<String>>,
    /// The check that a finished run ends with.
    pub(crate) last_check: Option<String>,
    /// With none, each check has its own.
    pub(crate) columns: Vec<Column>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Column {
    pub title: String,
    pub checks: BTreeSet<String>,
}

impl Rules {
    pub(crate) const HOW_TO_FINISH: &str = "a finished run has `\"finished\": true` under `meta`, \
        or ends with the check that `last_check` names in matrix.toml";

    /// The project's rules, or the defaults where it has none.
    pub fn load(project_root: &Path) -> Result<Self> {
        let file = project_root.join(FILE);
        match file.symlink_metadata() {
            Ok(_) => Self::read(&file),
            Err(_) => Ok(Self::default()),
        }
    }

    pub fn read(file: &Path) -> Result<Self> {
        let text = read_text(file, MAX_FILE)?;
        let rules: Self =
            toml::from_str(without_byte_order_mark(&text)).or_bad_input(file.display())?;
        rules
            .validate()
            .map_err(|error| error.within(file.display()))?;
        Ok(rules)
    }

    pub(crate) fn surface_of<'a>(&'a self, platform: &'a str) -> &'a str {
        self.aliases.get(platform).map_or(platform, String::as_str)
    }

    /// The targets or families of them that a run on `platform` tests, if that is known.
    pub(crate) fn targets_of(&self, platform: &str) -> Option<Vec<Arches>> {
        let listed = self.targets.get(self.surface_of(platform));
        let patterns = match (listed, platform) {
            (Some(listed), _) => listed.iter().map(String::as_str).collect(),
            (None, "cuda") => vec!["sm_*"],
            (None, "rocm") => vec!["gfx*"],
            (None, target) => vec![target],
        };
        patterns
            .into_iter()
            .map(|it| parse_pattern(it).ok())
            .collect()
    }

    /// Reads on from the name of a run.
    pub(crate) fn why_unfinished(&self) -> String {
        match &self.last_check {
            Some(check) => format!("was cut short: it does not end with `{check}`"),
            None => "may have been cut short: nothing shows that it finished".into(),
        }
    }

    fn validate(&self) -> Result<()> {
        let mut seen = BTreeSet::new();
        for name in self.surfaces.iter().chain(self.aliases.keys()) {
            if !seen.insert(name) {
                return Err(bad_input!(
                    "`{name}` is named twice among the surfaces and aliases"
                ));
            }
        }
        for (alias, surface) in &self.aliases {
            if !self.surfaces.contains(surface) {
                return Err(bad_input!(
                    "the alias `{alias}` stands for `{surface}`, which is not among the surfaces"
                ));
            }
        }
        for (surface, patterns) in &self.targets {
            for pattern in patterns {
                parse_pattern(pattern)
                    .map_err(|error| error.within(format!("targets.{surface}")))?;
            }
        }
        for column in &self.columns {
            if column.checks.is_empty() {
                return Err(bad_input!("the column `{}` has no checks", column.title));
            }
        }
        Ok(())
    }
}

fn parse_pattern(pattern: &str) -> Result<Arches> {
    Arches::try_from(vec![pattern.to_owned()])
}
