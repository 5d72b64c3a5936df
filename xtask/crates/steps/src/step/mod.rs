//! Steps. A step's inputs are its files, its toolchain and its settings, and their hash is its
//! cache key.

mod builder;
mod cargo;
mod cmake;
mod command;
mod compiler_cache;
mod conda;
mod cross;
mod debian;
mod diagnose;
mod dockerfile;
mod exposure;
mod go;
mod host_paths;
mod host_tools;
mod kernels;
mod launcher;
mod own_program;
mod plan;
mod preflight;
mod python;
mod run;
mod sandbox;
mod source;
mod targets;
mod time_left;
mod together;
mod toolchain;
mod work_folder;
mod wrappers;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use dunnage_recipe::Processor;
use dunnage_recipe::pins::Pin;
use dunnage_store::disk::HostFile;
use dunnage_store::{Content, Digest, Result, Tree};
use serde::{Deserialize, Serialize};

pub use builder::Builders;
pub use cargo::metadata as cargo_metadata;
pub(crate) use compiler_cache::Entries;
use exposure::Exposure;
use host_paths::HostPath;
pub use own_program::run_as_launcher;
pub use plan::Planner;
use plan::VERSION_INPUT;
pub use python::satisfies as python_satisfies;
pub use run::{Mode, Reuse, Reused, Runner};
pub(crate) use toolchain::sets_for_any_target;
use work_folder::WorkFolder;

use crate::Package;
use crate::files::Inputs;

/// Change this when the same inputs would give another output, as a new compiler flag does. It is
/// no input itself, so that upgrading dunnage empties the cache but does not invalidate a gate.
pub const BEHAVIOUR: u32 = 6;

pub struct Step {
    /// Such as `cargo.runtime`.
    pub label: String,
    /// The folder in which other steps find its output.
    name: String,
    /// The repository of the image that it was planned for.
    image: String,
    /// Everything that can change the output. Gates store these names and digests.
    pub inputs: Inputs,
    /// `inputs`, less the targets where those cannot reach the step. Its key is made of these.
    keyed: Inputs,
    /// The inputs that are files of the project.
    pub files: Tree<HostFile>,
    /// What `files` held when the step was planned.
    contents: Tree,
    pub toolchain: Vec<Pin>,
    pub uses: Vec<Arc<Step>>,
    host_tools: Vec<String>,
    host_paths: Vec<HostPath>,
    env: BTreeMap<String, String>,
    /// What its compilers make programs for.
    processor: Processor,
    action: Box<dyn Action>,
}

/// What one kind of step does.
trait Action: Send + Sync {
    /// Fills the output folder, and returns the packages that went into it.
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>>;

    /// The steps that do not compile only fetch and patch. They all run first.
    fn compiles(&self) -> bool {
        true
    }

    /// Whether its output may hold files that it was given. A compiler's never does.
    fn may_pass_on(&self) -> bool {
        false
    }

    /// Whether its output is a tree of sources, such as CMake's `FetchContent` would fetch.
    fn is_source_tree(&self) -> bool {
        false
    }

    fn runs_in_sandbox(&self) -> bool {
        self.compiles()
    }

    /// Whether `--builder` takes it off this machine.
    fn runs_on_builder(&self) -> bool {
        self.compiles()
    }

    fn cache(&self) -> Cache {
        Cache::None
    }

    /// Packages that it unpacks, to be fetched beside the toolchains.
    fn packages(&self) -> &[Pin] {
        &[]
    }
}

/// What lasts in a step's folder from run to run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cache {
    None,
    /// dunnage knows what makes it stale, so projects can share it.
    OfCompiler,
    /// The recipe's script decides what is in it.
    OfProject,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    pub tree: Tree,
    pub packages: Vec<Package>,
    /// `/PACKAGE/FILE`
    pub licenses: Tree,
    /// Files that it only copied or unpacked, and so are a vendor's.
    pub passed_on: Vec<Content>,
    pub(crate) exposure: Exposure,
}

impl Output {
    pub(crate) fn blobs(&self) -> impl Iterator<Item = Content> {
        let files = self.tree.files().chain(self.licenses.files());
        let streams = self.packages.iter().filter_map(|it| it.deflated.first());
        let archives = streams.map(|stream| stream.archive);
        files.map(|(_, content)| *content).chain(archives)
    }
}

impl Step {
    pub(crate) fn key(&self) -> Digest {
        Digest::of_value(&(BEHAVIOUR, &self.keyed))
    }

    /// The digest of the inputs that `keep` accepts by name, less the stamp.
    fn digest_of_inputs(&self, keep: impl Fn(&str) -> bool) -> Digest {
        let mut inputs = self.keyed.clone();
        inputs.retain(|name, _| name != VERSION_INPUT && keep(name));
        Digest::of_value(&(BEHAVIOUR, inputs))
    }

    /// Whether the input of this name is a file, folder or link of the project.
    fn is_file(&self, input: &str) -> bool {
        self.files.get(&format!("/{input}")).is_some()
    }

    /// Tells apart the steps that one label has in a build for several platforms.
    fn platform_inputs(&self) -> [Option<&Digest>; 2] {
        ["(platform)", "(processor)"].map(|name| self.inputs.get(name))
    }

    /// Whether its `host_paths` let it read the file with this real path.
    pub fn reads_on_host(&self, real: &Path) -> bool {
        let mut readable = self.host_paths.iter().flat_map(HostPath::readable);
        readable.any(|allowed| real.starts_with(allowed))
    }

    /// Whether the `/etc/passwd` and `/etc/group` that it makes hold the recipe's `[users]`.
    pub fn holds_declared_users(&self) -> bool {
        self.inputs.contains_key("(users)")
    }

    pub fn compiles(&self) -> bool {
        self.action.compiles()
    }

    /// This step and all that it uses, each after what it uses.
    pub fn with_used(self: &Arc<Self>) -> Vec<Arc<Self>> {
        fn add<'a>(step: &'a Arc<Step>, seen: &mut HashSet<&'a str>, all: &mut Vec<Arc<Step>>) {
            if !seen.insert(&step.label) {
                return;
            }
            for used in &step.uses {
                add(used, seen, all);
            }
            all.push(step.clone());
        }

        let mut all = Vec::new();
        add(self, &mut HashSet::new(), &mut all);
        all
    }
}

fn ends_with_any(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| name.ends_with(ending))
}
