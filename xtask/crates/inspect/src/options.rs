//! What the files cannot say about how an image is run.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::facts::is_default;
use crate::{Acceptance, Target, lookup};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckOptions {
    pub targets: Vec<Target>,
    /// The image's processor as OCI names it, such as `amd64`. The default is the processor that
    /// most of its programs are for.
    pub architecture: Option<String>,
    /// The image's system, such as `linux`. The default is that of its programs.
    #[serde(skip_serializing_if = "is_default")]
    pub os: Option<String>,
    /// The variant of that processor, such as `v3`.
    #[serde(skip_serializing_if = "is_default")]
    pub variant: Option<String>,
    /// The image's `User`, such as `app`, `1000` or `app:video`.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// The image's `KEY=value` list.
    pub env: Vec<String>,
    /// The program that the image starts, to be found through `PATH`.
    pub entrypoint: Option<String>,
    pub working_dir: Option<String>,
    /// Folders that a launcher puts in front of `LD_LIBRARY_PATH`.
    pub library_path: Vec<String>,
    /// SONAMEs that the host supplies, besides NVIDIA's driver. `libc.so.6` stands for all of
    /// glibc.
    pub host_libraries: Vec<String>,
    pub dlopen: Vec<Dlopen>,
    /// Paths that a step compiled. They fail where a vendor's file would only get a warning.
    pub built: BTreeSet<String>,
    /// The paths that were added to a base image. A fault in a file of the base that they never
    /// load is reported apart and fails nothing. `None` stands for every path.
    pub payload: Option<BTreeSet<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub accept: Vec<Acceptance>,
}

/// A library that is opened at run time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dlopen {
    /// The path of the program or library that opens it.
    pub by: String,
    /// A SONAME or a path.
    pub library: String,
    /// What is then looked up in it.
    #[serde(default)]
    pub symbols: Vec<String>,
}

impl CheckOptions {
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        lookup::variable(&self.env, name)
    }

    /// The GPU that ROCr will report, which `HSA_OVERRIDE_GFX_VERSION=11.0.0` makes `gfx1100`.
    pub(crate) fn as_overridden(&self, gpu: Target) -> Target {
        let overridden = || {
            let version = self.variable("HSA_OVERRIDE_GFX_VERSION")?;
            let parts: Option<Vec<u32>> = version.split('.').map(|it| it.parse().ok()).collect();
            let [major, minor, stepping] = parts?.try_into().ok()?;
            Target::amd(major, minor, stepping)
        };
        overridden().filter(|_| gpu.is_amd()).unwrap_or(gpu)
    }

    /// The targets, and the GPUs that they pass for.
    pub(crate) fn targets_and_overrides(&self) -> Vec<Target> {
        let both = |gpu: &Target| [*gpu, self.as_overridden(*gpu)];
        let all: BTreeSet<_> = self.targets.iter().flat_map(both).collect();
        Vec::from_iter(all)
    }
}
