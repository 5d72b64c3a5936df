//! `matrix.toml`: the rows and columns of a project's matrix, and how its runs end.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use dunnage_store::{Context, Result, bad_input};
use serde::Deserialize;

use super::{read_text, without_bom};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// The rows that show even with no run, in order.
    pub(super) surfaces: Vec<String>,
    /// Other names that runs give to a surface.
    pub(super) aliases: BTreeMap<String, String>,
    /// A run has no verdict, so only this check at its end tells it from one that was killed.
    pub(super) last_check: String,
    /// With none, each check has its own.
    pub(super) columns: Vec<Column>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Column {
    pub title: String,
    pub checks: BTreeSet<String>,
}

impl Default for Rules {
    fn default() -> Self {
        let (surfaces, aliases, columns) = Default::default();
        Self {
            surfaces,
            aliases,
            columns,
            last_check: "endpoint_exclusive".into(),
        }
    }
}

impl Rules {
    /// The project's rules, or the defaults where there is no project or it has none.
    pub fn load(project_root: Option<&Path>) -> Result<Self> {
        let file = project_root
            .map(|root| root.join("matrix.toml"))
            .filter(|file| file.symlink_metadata().is_ok());
        file.map_or_else(|| Ok(Self::default()), |file| Self::read(&file))
    }

    pub fn read(file: &Path) -> Result<Self> {
        let rules: Self =
            toml::from_str(without_bom(&read_text(file, 1 << 20)?)).or_bad_input(file.display())?;
        rules
            .validate()
            .map_err(|error| error.within(file.display()))?;
        Ok(rules)
    }

    /// The check that a finished run ends with.
    pub fn last_check(&self) -> &str {
        &self.last_check
    }

    fn validate(&self) -> Result<()> {
        let mut seen = BTreeSet::new();
        if let Some(twice) = self
            .surfaces
            .iter()
            .chain(self.aliases.keys())
            .find(|name| !seen.insert(*name))
        {
            return Err(bad_input!(
                "`{twice}` is named twice among the surfaces and aliases"
            ));
        }
        if let Some((alias, surface)) = self
            .aliases
            .iter()
            .find(|(_, surface)| !self.surfaces.contains(surface))
        {
            return Err(bad_input!(
                "the alias `{alias}` stands for `{surface}`, which is not among the surfaces"
            ));
        }
        match self.columns.iter().find(|column| column.checks.is_empty()) {
            Some(column) => Err(bad_input!("the column `{}` has no checks", column.title)),
            None => Ok(()),
        }
    }
}
