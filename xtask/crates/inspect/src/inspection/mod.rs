//! All that `inspect` says of an image, for programs and for people.

mod page;
mod render;

use dunnage_store::{DiffId, Digest};
use serde::Serialize;
use serde_json::Value;

use crate::{Contents, Target};

#[derive(Serialize)]
pub struct Inspection {
    /// As the user wrote it.
    pub reference: String,
    pub digest: Digest,
    pub platform: String,
    /// Those of the index that the reference names, or else the image's own.
    pub platforms: Vec<String>,
    /// The `config` object of the image's configuration.
    pub config: Value,
    /// Lowest first.
    pub layers: Vec<LayerSummary>,
    /// What is attached to the image, such as `provenance` or `SBOM`.
    pub evidence: Vec<String>,
    pub verdict: VerdictSummary,
    /// The GPUs that it is taken to be for.
    pub targets: Vec<Target>,
    pub contents: Contents,
}

#[derive(Serialize)]
pub struct LayerSummary {
    pub digest: Digest,
    pub diff_id: DiffId,
    /// Of the blob.
    pub size: u64,
    /// What the image's history says of it.
    pub created_by: String,
}

#[derive(Serialize)]
pub struct VerdictSummary {
    pub status: Fitness,
    /// What was tested and what was not, or why the image is not fit.
    pub details: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fitness {
    Fit,
    Failed,
    Ungated,
}
