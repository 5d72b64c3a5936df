//! GPU code, and which GPUs it runs on.

mod code;
mod tensile;
mod units;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use self::code::{AMD_PROCESSOR_BITS, Code};
pub use self::tensile::serves_other_targets_only;
pub(crate) use self::tensile::{data_of, path_in_data};
pub(crate) use self::units::{Folder, Folders, Unit};
use crate::Target;
use crate::facts::{Trouble, is_default};

/// The GPU code in one file. It lies in containers (fatbins or offload bundles), each of which
/// holds the same kernels compiled for several GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GpuCode {
    /// Each different list of code objects, and how many containers hold that list.
    pub containers: Vec<(Vec<Code>, u32)>,
    /// A hash of the size and CRC-32 of each container. It stays the same when they only move.
    #[serde(skip_serializing_if = "is_default")]
    pub checksum: Option<String>,
    /// The archives that ROCm moved the code to, relative to the file.
    #[serde(skip_serializing_if = "is_default")]
    pub kpacks: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub trouble: Option<Trouble>,
}

/// How well a target is served, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Coverage {
    None,
    /// Some kernels are there for it, and others are not.
    Partial,
    /// The driver has to compile kernels at first use.
    JitOnly,
    Native,
}

/// How many containers of a file serve a target in each way. Another vendor's are not counted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Share {
    pub native: u64,
    pub jit: u64,
    pub none: u64,
}

impl GpuCode {
    pub fn troubled(trouble: Trouble) -> Self {
        Self {
            trouble: Some(trouble),
            ..Self::default()
        }
    }

    pub fn codes(&self) -> impl Iterator<Item = &Code> {
        self.containers.iter().flat_map(|(codes, _)| codes)
    }

    pub fn share(&self, target: Target) -> Share {
        let mut share = Share::default();
        for (codes, count) in &self.containers {
            let best = codes.iter().filter_map(|code| code.coverage(target)).max();
            match best {
                Some(Coverage::Native) => share.native += u64::from(*count),
                Some(Coverage::JitOnly) => share.jit += u64::from(*count),
                Some(_) => share.none += u64::from(*count),
                None => {}
            }
        }
        share
    }
}

impl Share {
    /// `None` where there is nothing for the vendor.
    pub fn coverage(self) -> Option<Coverage> {
        let served = self.native + self.jit;
        if served == 0 && self.none == 0 {
            None
        } else if served == 0 {
            Some(Coverage::None)
        } else if self.none > 0 {
            Some(Coverage::Partial)
        } else if self.jit > 0 {
            Some(Coverage::JitOnly)
        } else {
            Some(Coverage::Native)
        }
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Partial => "partial",
            Self::JitOnly => "JIT only",
            Self::Native => "native",
        })
    }
}
