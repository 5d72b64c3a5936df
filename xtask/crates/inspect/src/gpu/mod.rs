//! GPU code, and which GPUs it runs on.

mod alternatives;
mod code;
pub(crate) mod cuda;
mod tensile;
mod units;
mod unused;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use self::code::{AMD_PROCESSOR_BITS, Code};
pub use self::tensile::serves_other_targets_only;
pub(crate) use self::tensile::{data_of, path_in_data};
pub(crate) use self::units::{Folder, Folders, PICKS_BY_DEVICE, Unit, Unloadable};
pub use self::unused::{ForOtherGpus, for_other_gpus};
use crate::Target;
use crate::facts::{Trouble, Version, is_default};

/// The GPU code in one file. It lies in fatbins, which AMD also calls bundles. Each of them
/// holds the same kernels compiled for several GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GpuCode {
    /// Each different list of code objects, and how many fatbins hold that list.
    #[serde(alias = "containers")]
    pub fatbins: Vec<(Vec<Code>, u32)>,
    /// The same for the fatbins in other sections, among which the file itself picks by device.
    #[serde(skip_serializing_if = "is_default")]
    pub elsewhere: Vec<(Vec<Code>, u32)>,
    /// For each kind of NVIDIA's code, the most that any of it asks of the driver.
    #[serde(skip_serializing_if = "is_default")]
    pub encodings: BTreeMap<Code, Encoding>,
    /// How much of the file each kind of code takes.
    #[serde(skip_serializing_if = "is_default")]
    pub bytes: BTreeMap<Code, u64>,
    /// A hash of the size and CRC-32 of each fatbin. It stays the same when they only move.
    #[serde(skip_serializing_if = "is_default")]
    pub checksum: Option<String>,
    /// The archives that ROCm moved the code to, relative to the file.
    #[serde(skip_serializing_if = "is_default")]
    pub kpacks: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub trouble: Option<Trouble>,
}

/// How a cubin or PTX is written, which decides the drivers that can read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Encoding {
    /// For PTX, that of its instruction set. For a cubin, 1 and the ABI version of its ELF header.
    pub version: Version,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_zstd: bool,
}

impl Encoding {
    pub fn include(&mut self, other: Self) {
        self.version = self.version.max(other.version);
        self.is_zstd |= other.is_zstd;
    }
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

/// How many fatbins of a file serve a target in each way. Another vendor's are not counted.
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

    /// What its fatbins hold, in whatever section.
    pub fn lists(&self) -> impl Iterator<Item = &[Code]> {
        let all = self.fatbins.iter().chain(&self.elsewhere);
        all.map(|(codes, _)| codes.as_slice())
    }

    pub fn codes(&self) -> impl Iterator<Item = &Code> {
        self.lists().flatten()
    }

    /// A fatbin of another section is no gap where it is for another GPU, unless nothing serves.
    pub fn share(&self, target: Target) -> Share {
        let mut share = Share::of(&self.fatbins, target);
        let elsewhere = Share::of(&self.elsewhere, target);
        share.native += elsewhere.native;
        share.jit += elsewhere.jit;
        if share.coverage().is_none() {
            share.none = elsewhere.none;
        }
        share
    }
}

impl Share {
    fn of(fatbins: &[(Vec<Code>, u32)], target: Target) -> Self {
        let mut share = Self::default();
        for (codes, count) in fatbins {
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
