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
mod work_folder;

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_store::disk::HostFile;
use dunnage_store::{Content, Digest, Result, Tree};
use serde::{Deserialize, Serialize};

pub use cargo::metadata as cargo_metadata;
pub use plan::{Planner, VERSION_INPUT, all_requests};
pub use run::Runner;
pub use run::{Reuse, Reused};
use work_folder::WorkFolder;

use crate::Package;
use crate::files::Inputs;
use dunnage_recipe::pins::Pin;

/// Change this when the same inputs would give another output, as a new compiler flag does. It is no input itself,
/// so that upgrading dunnage empties the cache but does not invalidate a gate.
pub const BEHAVIOUR: u32 = 2;

pub struct Step {
    /// Such as `cargo.runtime`.
    pub label: String,
    /// The folder in which other steps find its output.
    name: String,
    /// Everything that can change the output. Nothing else is within the step's sight.
    pub inputs: Inputs,
    pub files: Tree<HostFile>,
    contents: Tree,
    pub toolchain: Vec<Pin>,
    pub uses: Vec<Arc<Step>>,
    host_tools: Vec<String>,
    env: BTreeMap<String, String>,
    action: Box<dyn Action>,
}

/// What one kind of step does.
trait Action: Send + Sync {
    /// Fills the work_folder's output folder, and returns the packages that went into it.
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>>;

    /// Sources are all fetched and patched before the first compiler starts.
    fn is_source(&self) -> bool {
        false
    }

    /// Whether what it keeps from run to run is checked by tools that dunnage does not know.
    fn keeps_own_cache(&self) -> bool {
        false
    }

    /// Packages that it unpacks, to be fetched beside the toolchains.
    fn packages(&self) -> &[Pin] {
        &[]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    pub tree: Tree,
    pub packages: Vec<Package>,
    /// `/PACKAGE/FILE`
    pub licenses: Tree,
    /// Files that it only copied from a source.
    pub passed_on: Vec<Content>,
}

impl Output {
    pub fn blobs(&self) -> impl Iterator<Item = Content> {
        self.tree
            .files()
            .chain(self.licenses.files())
            .map(|(_, content)| *content)
    }
}

impl Step {
    pub fn key(&self) -> Digest {
        Digest::of_value(&(BEHAVIOUR, &self.inputs))
    }

    /// A digest of the inputs whose changes a compiler's own cache cannot be trusted to notice: all but the stamp and the
    /// files with one of these `endings`.
    fn inputs_apart_from(&self, endings: &[&str]) -> Digest {
        let is_tracked = |name: &str| {
            name == VERSION_INPUT || endings.iter().any(|ending| name.ends_with(ending))
        };
        Digest::of_value(
            &self
                .inputs
                .iter()
                .filter(|(name, _)| !is_tracked(name))
                .collect::<Vec<_>>(),
        )
    }

    pub fn compiles(&self) -> bool {
        !self.action.is_source()
    }

    /// This step and all that it uses, each after what it uses.
    pub fn with_used(self: &Arc<Self>) -> Vec<Arc<Self>> {
        fn add(step: &Arc<Step>, all: &mut Vec<Arc<Step>>) {
            if !all.iter().any(|earlier| earlier.label == step.label) {
                step.uses.iter().for_each(|used| add(used, all));
                all.push(step.clone());
            }
        }
        let mut all = Vec::new();
        add(self, &mut all);
        all
    }
}
