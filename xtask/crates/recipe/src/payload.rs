//! `payloads/NAME.toml`

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    Arches, CargoTable, CommandTable, CondaTable, DockerfileTable, Files, GoTable, KernelsTable,
    Platforms, PythonTable, SourceTable,
};

/// A part of an image: the steps that make its files, where the files go, and what they need at run time.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PayloadRecipe {
    pub arch: Arches,
    pub platforms: Platforms,
    pub files: Vec<Files>,
    pub dlopen: Vec<DlopenRule>,
    /// Folders that a launcher puts in `LD_LIBRARY_PATH`.
    pub library_path: Vec<String>,
    /// SONAMEs that the host supplies, besides NVIDIA's driver.
    pub host_libraries: Vec<String>,

    pub cargo: BTreeMap<String, CargoTable>,
    pub go: BTreeMap<String, GoTable>,
    pub python: BTreeMap<String, PythonTable>,
    pub kernels: BTreeMap<String, KernelsTable>,
    pub command: BTreeMap<String, CommandTable>,
    pub dockerfile: BTreeMap<String, DockerfileTable>,
    pub debian: BTreeMap<String, crate::DebianTable>,
    pub conda: BTreeMap<String, CondaTable>,
    pub source: BTreeMap<String, SourceTable>,
}

impl PayloadRecipe {
    /// A script or a conda package may be the same everywhere, and `check` finds one that is not.
    pub(crate) fn varies_by_platform(&self) -> bool {
        let mut limits = self.files.iter().map(|rule| &rule.platforms);
        let is_limited = !self.platforms.is_all() || !limits.all(Platforms::is_all);
        is_limited || !self.cargo.is_empty() || !self.go.is_empty() || !self.python.is_empty()
    }
}

/// A library that is opened at run time.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DlopenRule {
    /// The path of the program or library that opens it.
    pub by: String,
    /// Its SONAME or path.
    pub library: String,
    /// What is then looked up in it.
    #[serde(default)]
    pub symbols: Vec<String>,
    #[serde(default)]
    pub arch: Arches,
}
