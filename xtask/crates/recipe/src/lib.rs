//! Recipes as people write them, and the lock file. The doc comments on the recipes' fields become
//! the descriptions of the JSON Schemas.

mod accept;
mod arches;
mod debian;
mod files;
mod healthcheck;
mod image;
mod parsed;
mod payload;
pub mod pins;
mod platforms;
mod project;
mod recipe;
mod revision;
mod service;
mod steps;
pub mod urls;
mod users;
mod validate;

pub use accept::{AcceptRule, read_acceptances};
pub use arches::Arches;
pub use debian::{DebianRepository, DebianTable, PinnedDeb, PinnedDebs};
pub use files::{Files, Ignored, Layering};
pub use healthcheck::Healthcheck;
pub use image::{Adopt, ImageRecipe, Omission, RunConfig};
pub use parsed::{Parsed, digest_of, read_toml};
pub use payload::{DlopenRule, PayloadRecipe};
pub use platforms::{Platforms, Processor};
pub use project::Project;
pub use recipe::Recipe;
pub use revision::Revision;
pub use service::{Probe, Service, Smoke, SmokeCommand};
pub use steps::{
    CargoTable, CommandTable, CondaTable, DockerfileTable, GoTable, KernelsTable, PythonTable,
    SharedKeys, SourceTable, StepRecipe, Table,
};
pub use users::{Owner, User};

/// The JSON Schemas of the files in `images/` and in `payloads/`.
pub fn schemas() -> [serde_json::Value; 2] {
    [
        schemars::schema_for!(ImageRecipe).to_value(),
        schemars::schema_for!(PayloadRecipe).to_value(),
    ]
}
