//! Steps: input files, a toolchain, arguments and an environment, whose hash is the cache key.

mod cargo;
mod command;
mod conda;
mod diagnose;
mod dockerfile;
mod go;
mod kernels;
mod plan;
mod run;
mod sandbox;
mod source;
mod toolchain;
mod workshop;

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_store::disk::HostFile;
use dunnage_store::{Content, Digest, Result, Tree};
use serde::{Deserialize, Serialize};

pub(crate) use cargo::metadata as cargo_metadata;
pub(crate) use plan::{Planner, VERSION_INPUT, all_requests};
pub(crate) use run::Runner;
pub use run::{Reuse, Reused};
use workshop::Workshop;

use crate::evidence::Package;
use crate::files::Inputs;
use crate::pins::Pin;

/// Change this when the same inputs would give another output, as a new compiler flag does. It is no input itself,
/// so that upgrading dunnage empties the cache but does not invalidate a gate.
pub(crate) const BEHAVIOUR: u32 = 1;

pub(crate) struct Step {
    /// Such as `cargo.runtime`.
    pub label: String,
    /// The folder in which other steps find its output.
    name: String,
    /// Everything that can change the output. Nothing else is within the step's sight.
    pub inputs: Inputs,
    files: Tree<HostFile>,
    contents: Tree,
    pub toolchain: Vec<Pin>,
    pub uses: Vec<Arc<Step>>,
    host_tools: Vec<String>,
    env: BTreeMap<String, String>,
    action: Box<dyn Action>,
}

/// What one kind of step does.
trait Action: Send + Sync {
    /// Fills the workshop's output folder, and returns the packages that went into it.
    fn run(&self, workshop: &Workshop) -> Result<Vec<Package>>;

    /// Sources are all fetched and patched before the first compiler starts.
    fn is_source(&self) -> bool {
        false
    }

    /// Packages that it unpacks, to be fetched beside the toolchains.
    fn packages(&self) -> &[Pin] {
        &[]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Output {
    pub tree: Tree,
    pub packages: Vec<Package>,
    /// `/PACKAGE/FILE`
    pub licenses: Tree,
    /// Files that it only copied from a source.
    pub passed_on: Vec<Content>,
}

impl Output {
    pub(crate) fn blobs(&self) -> impl Iterator<Item = Content> {
        self.tree.files().chain(self.licenses.files()).map(|(_, content)| *content)
    }
}

impl Step {
    pub(crate) fn key(&self) -> Digest {
        Digest::of_value(&(BEHAVIOUR, &self.inputs))
    }

    pub(crate) fn compiles(&self) -> bool {
        !self.action.is_source()
    }

    /// This step and all that it uses, each after what it uses.
    pub(crate) fn with_used(self: &Arc<Self>) -> Vec<Arc<Self>> {
        let mut all: Vec<Arc<Self>> = Vec::new();
        for step in self.uses.iter().flat_map(Self::with_used).chain([self.clone()]) {
            if !all.iter().any(|earlier| earlier.label == step.label) {
                all.push(step);
            }
        }
        all
    }
}
