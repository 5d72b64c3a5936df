//! GPU code, and which GPUs it runs on.

mod code;
mod tensile;
mod units;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use self::code::Code;
pub use self::tensile::serves_other_targets_only;
pub(crate) use self::tensile::{data_folder, data_of};
pub(crate) use self::units::{Folders, Unit};
use crate::Target;
use crate::facts::{Trouble, is_default};

/// The GPU code in one file. A container (a fatbin or an offload bundle) holds the same kernels for several GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GpuCode {
    /// What a container holds, and how many containers hold just that.
    pub containers: Vec<(Vec<Code>, u32)>,
    /// Of the size and CRC-32 of each container, wherever in the file they lie.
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

/// The containers of a file that are for a target's vendor, by how they serve it.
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
            match codes.iter().filter_map(|code| code.coverage(target)).max() {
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
        Some(match (self.native, self.jit, self.none) {
            (0, 0, 0) => return None,
            (0, 0, _) => Coverage::None,
            (_, _, 1..) => Coverage::Partial,
            (_, 1.., _) => Coverage::JitOnly,
            _ => Coverage::Native,
        })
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
