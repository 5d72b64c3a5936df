//! `payloads/NAME.toml`

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    Arches, CargoTable, CommandTable, CondaTable, DockerfileTable, GoTable, KernelsTable,
    SourceTable,
};

/// One layer: the steps that make its files, where the files go, and what they need at run time.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PayloadRecipe {
    pub arch: Arches,
    pub files: Vec<Files>,
    pub dlopen: Vec<DlopenRule>,
    /// Folders that a launcher puts in `LD_LIBRARY_PATH`.
    pub library_path: Vec<String>,
    /// SONAMEs that the host supplies, besides NVIDIA's driver.
    pub host_libraries: Vec<String>,

    pub cargo: BTreeMap<String, CargoTable>,
    pub go: BTreeMap<String, GoTable>,
    pub kernels: BTreeMap<String, KernelsTable>,
    pub command: BTreeMap<String, CommandTable>,
    pub dockerfile: BTreeMap<String, DockerfileTable>,
    pub conda: BTreeMap<String, CondaTable>,
    pub source: BTreeMap<String, SourceTable>,
}

/// Puts something into the payload. With only `to`, that is an empty folder.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Files {
    /// The step whose output `from` is in. The default is the project.
    pub step: Option<String>,
    /// A file, a folder or a pattern such as `lib/*.so*`.
    /// For a step, the default is all of its output.
    pub from: Option<String>,
    /// The path in the image. A file goes inside it if it ends with `/`.
    pub to: String,
    /// Patterns, relative to `from`, for what is left out.
    #[serde(default)]
    pub exclude: Vec<String>,
    /// Puts the library `from` into the folder `to`, with its links and
    /// with the libraries that it needs from the same place.
    #[serde(default)]
    pub closure: bool,
    /// Leaves out the rocBLAS and hipBLASLt data of other architectures.
    #[serde(default)]
    pub prune: bool,
    /// Makes `to` a symbolic link to this.
    pub link: Option<String>,
    /// For the files, or for the empty folder, such as `0o1777`.
    /// The default is `0o644` or `0o755`.
    pub mode: Option<u32>,
    #[serde(default)]
    pub arch: Arches,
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
