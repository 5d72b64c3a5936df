//! The vendors' rules for which code runs on which GPU.

use serde::{Deserialize, Serialize};

use super::Coverage;
use crate::Target;

/// What one code object was compiled for, as compilers spell it: `sm_90a`, `compute_80` for PTX,
/// `gfx90a:xnack+`, `gfx11-generic`, or `amdgcnspirv`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Code(String);

/// The bits of an AMD code object's `e_flags` that number its processor: `EF_AMDGPU_MACH` in LLVM's
/// AMDGPU guide.
pub(crate) const AMD_PROCESSOR_BITS: u64 = 0xff;

/// The number of the first of [`AMD_PROCESSORS`].
const FIRST_AMD_PROCESSOR: u64 = 0x20;

/// The names after `gfx`, in the order of their numbers. A dash is a number that is not in use.
const AMD_PROCESSORS: &str = "\
    600 601 700 701 702 703 704 - 801 802 803 810 900 902 904 906 \
    908 909 90c 1010 1011 1012 1030 1031 1032 1033 602 705 805 1035 1034 90a \
    940 1100 1013 1150 1103 1036 1101 1102 1200 1250 1151 941 942 - 1201 950 \
    - 9-generic 10-1-generic 10-3-generic 11-generic 1152 - - \
    1153 12-generic 1251 - - - - 9-4-generic";

/// `EF_AMDGPU_FEATURE_XNACK_ON_V4`, and the first ABI version in which those bits mean it.
const XNACK_ON: u64 = 0x300;
const FIRST_ABI_WITH_XNACK_ON: u8 = 2;

/// AMD's portable code, which the runtime compiles for whichever GPU it finds.
const AMD_SPIRV: &str = "amdgcnspirv";

/// Each generic target, and the processors that its code runs on.
const AMD_GENERICS: [(&str, &[u32]); 6] = [
    ("gfx9-generic", &[0x900, 0x902, 0x904, 0x906, 0x909, 0x90c]),
    ("gfx9-4-generic", &[0x942, 0x950]),
    ("gfx10-1-generic", &[0x1010, 0x1011, 0x1012, 0x1013]),
    (
        "gfx10-3-generic",
        &[0x1030, 0x1031, 0x1032, 0x1033, 0x1034, 0x1035, 0x1036],
    ),
    (
        "gfx11-generic",
        &[
            0x1100, 0x1101, 0x1102, 0x1103, 0x1150, 0x1151, 0x1152, 0x1153,
        ],
    ),
    ("gfx12-generic", &[0x1200, 0x1201]),
];

impl Code {
    pub fn new(name: String) -> Self {
        Self(name)
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    /// From an ID such as `hipv4-amdgcn-amd-amdhsa--gfx1151`.
    pub fn from_bundle_id(id: &str) -> Option<Self> {
        let start = id.find("-gfx").or_else(|| id.find("-amdgcnspirv"))?;
        Some(Self(id[start + 1..].into()))
    }

    /// From the ELF header of an AMD code object. `None` is an unknown processor.
    pub fn from_amd_flags(flags: u64, abi_version: u8) -> Option<Self> {
        let position = (flags & AMD_PROCESSOR_BITS).checked_sub(FIRST_AMD_PROCESSOR)?;
        let name = AMD_PROCESSORS.split(' ').nth(position as usize)?;
        if name == "-" {
            return None;
        }
        let needs_xnack = abi_version >= FIRST_ABI_WITH_XNACK_ON && flags & XNACK_ON == XNACK_ON;
        let feature = if needs_xnack { ":xnack+" } else { "" };
        Some(Self(format!("gfx{name}{feature}")))
    }

    /// The AMD processors that a path names, as in `Kernels.so-000-gfx90a-xnack-.hsaco`.
    pub fn named_in(path: &str) -> impl Iterator<Item = Self> {
        path.match_indices("gfx")
            .filter_map(|(start, _)| Self::at_start_of(&path[start..]))
    }

    /// The GPUs that the processors in a path stand for.
    pub fn targets_named_in(path: &str) -> impl Iterator<Item = Target> {
        Self::named_in(path).flat_map(|code| code.targets())
    }

    fn at_start_of(text: &str) -> Option<Self> {
        for (generic, _) in AMD_GENERICS {
            if text.starts_with(generic) {
                return Some(Self(generic.into()));
            }
        }
        let name = text.split(|c: char| !c.is_ascii_alphanumeric()).next()?;
        Target::named(name).map(|_| Self(name.into()))
    }

    /// The GPUs that it was compiled for, though it may run on others.
    pub fn targets(&self) -> Vec<Target> {
        if let Some(nvidia) = self.nvidia() {
            return vec![Target::Sm(nvidia.capability)];
        }
        let processor = self.0.split(':').next().unwrap_or_default();
        for (generic, members) in AMD_GENERICS {
            if generic == processor {
                return members.iter().copied().map(Target::Gfx).collect();
            }
        }
        Vec::from_iter(Target::named(processor))
    }

    pub fn is_ptx(&self) -> bool {
        self.nvidia().is_some_and(|code| code.is_ptx)
    }

    /// `None` where the target is another vendor's.
    pub fn coverage(&self, target: Target) -> Option<Coverage> {
        match (target, self.nvidia()) {
            (Target::Sm(gpu), Some(nvidia)) => Some(nvidia.coverage(gpu)),
            (Target::Gfx(_), None) => Some(self.amd_coverage(target)),
            _ => None,
        }
    }

    fn amd_coverage(&self, target: Target) -> Coverage {
        // XNACK is off unless the host turns it on.
        let needs_xnack = self.0.contains(":xnack+");
        if self.0 == AMD_SPIRV {
            Coverage::JitOnly
        } else if self.targets().contains(&target) && !needs_xnack {
            Coverage::Native
        } else {
            Coverage::None
        }
    }

    fn nvidia(&self) -> Option<NvidiaCode<'_>> {
        let (kind, rest) = self.0.split_once('_')?;
        let digits = rest.trim_end_matches(['a', 'f']);
        Some(NvidiaCode {
            is_ptx: kind == "compute",
            capability: digits.parse().ok()?,
            suffix: &rest[digits.len()..],
        })
    }
}

/// The parts of a name such as `sm_90a`.
struct NvidiaCode<'a> {
    is_ptx: bool,
    capability: u32,
    /// `a` for one architecture, `f` for a family, or nothing.
    suffix: &'a str,
}

impl NvidiaCode<'_> {
    fn coverage(&self, gpu: u32) -> Coverage {
        let is_new_enough = gpu >= self.capability;
        let has_same_major = gpu / 10 == self.capability / 10;
        let runs = match self.suffix {
            "a" => gpu == self.capability,
            "" if self.is_ptx => is_new_enough,
            _ => is_new_enough && has_same_major,
        };

        if !runs {
            Coverage::None
        } else if self.is_ptx {
            Coverage::JitOnly
        } else {
            Coverage::Native
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_runs_where_the_vendors_say() {
        for (code, runs_on, not_on) in [
            ("sm_80", "sm_80,sm_86,sm_89", "sm_75,sm_90"),
            ("sm_86", "sm_89", "sm_80"),
            ("compute_80", "sm_80,sm_90,sm_120", "sm_75"),
            ("sm_90a", "sm_90", "sm_100,sm_120"),
            ("compute_100a", "sm_100", "sm_103,sm_120"),
            ("sm_100f", "sm_100,sm_103", "sm_120"),
            ("compute_120f", "sm_120,sm_121", "sm_100,sm_130"),
            ("gfx1100", "gfx1100", "gfx1101,gfx1151"),
            ("gfx11-generic", "gfx1100,gfx1151", "gfx1030,gfx1200"),
            ("gfx90a:sramecc+:xnack-", "gfx90a", "gfx908"),
        ] {
            let code = Code::new(code.into());
            for target in Target::parse_list(runs_on).unwrap() {
                let coverage = code.coverage(target).unwrap();
                assert_ne!(coverage, Coverage::None, "{code:?} on {target}");
            }
            for target in Target::parse_list(not_on).unwrap() {
                let coverage = code.coverage(target).unwrap();
                assert_eq!(coverage, Coverage::None, "{code:?} on {target}");
            }
        }
        assert_eq!(
            Code::new("gfx90a:xnack+".into()).coverage(Target::Gfx(0x90a)),
            Some(Coverage::None)
        );
    }

    #[test]
    fn amd_processors_have_their_numbers() {
        for (number, name) in [
            (0x2c, "gfx900"),
            (0x3f, "gfx90a"),
            (0x4a, "gfx1151"),
            (0x5f, "gfx9-4-generic"),
        ] {
            assert_eq!(Code::from_amd_flags(number, 3).unwrap().name(), name);
        }
        assert_eq!(Code::from_amd_flags(0x4d, 3), None);
    }
}
