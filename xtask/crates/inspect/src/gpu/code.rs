//! The vendors' rules for which code runs on which GPU.

use serde::{Deserialize, Serialize};

use super::Coverage;
use crate::Target;

/// What one code object was compiled for, as compilers spell it: `sm_90a`, `compute_80` for PTX, `gfx90a:xnack+`,
/// `gfx11-generic`, or `amdgcnspirv`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Code(String);

/// `EF_AMDGPU_MACH` of LLVM's AMDGPU guide, from 0x20 on. A dash is a number that is not in use.
const AMD_PROCESSORS: &str = "\
    600 601 700 701 702 703 704 - 801 802 803 810 900 902 904 906 \
    908 909 90c 1010 1011 1012 1030 1031 1032 1033 602 705 805 1035 1034 90a \
    940 1100 1013 1150 1103 1036 1101 1102 1200 1250 1151 941 942 - 1201 950 \
    - 9-generic 10-1-generic 10-3-generic 11-generic 1152 - - 1153 12-generic 1251 - - - - 9-4-generic";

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

    pub fn from_amd_flags(flags: u64, abi_version: u8) -> Option<Self> {
        let name = AMD_PROCESSORS
            .split(' ')
            .nth((flags as usize & 0xff).checked_sub(0x20)?)
            .filter(|name| *name != "-")?;
        let needs_xnack = abi_version >= 2 && flags & 0x300 == 0x300;
        Some(Self(format!(
            "gfx{name}{}",
            if needs_xnack { ":xnack+" } else { "" }
        )))
    }

    /// The AMD processors that a path names, as in `Kernels.so-000-gfx90a-xnack-.hsaco`.
    pub fn named_in(path: &str) -> impl Iterator<Item = Self> {
        path.match_indices("gfx").filter_map(|(at, _)| {
            let rest = &path[at..];
            if let Some((generic, _)) = AMD_GENERICS
                .iter()
                .find(|(generic, _)| rest.starts_with(generic))
            {
                return Some(Self((*generic).into()));
            }
            let name = rest.split(|c: char| !c.is_ascii_alphanumeric()).next()?;
            Target::named(name).map(|_| Self(name.into()))
        })
    }

    /// The GPUs that it was compiled for, though it may run on others.
    pub fn targets(&self) -> Vec<Target> {
        if let Some((_, capability, _)) = self.nvidia() {
            return vec![Target::Sm(capability)];
        }
        let processor = self.0.split(':').next().unwrap_or_default();
        match AMD_GENERICS
            .iter()
            .find(|(generic, _)| *generic == processor)
        {
            Some((_, members)) => members.iter().copied().map(Target::Gfx).collect(),
            None => Target::named(processor).into_iter().collect(),
        }
    }

    /// Whether it is PTX, its compute capability, and its suffix.
    fn nvidia(&self) -> Option<(bool, u32, &str)> {
        let (kind, rest) = self.0.split_once('_')?;
        let digits = rest.trim_end_matches(['a', 'f']);
        Some((
            kind == "compute",
            digits.parse().ok()?,
            &rest[digits.len()..],
        ))
    }

    /// `None` where the target is another vendor's.
    pub fn coverage(&self, target: Target) -> Option<Coverage> {
        let (runs, is_compiled_late) = match (target, self.nvidia()) {
            (Target::Sm(gpu), Some((is_ptx, code, suffix))) => {
                let runs = match suffix {
                    "a" => gpu == code,
                    "" if is_ptx => gpu >= code,
                    _ => gpu >= code && gpu / 10 == code / 10,
                };
                (runs, is_ptx)
            }
            (Target::Gfx(_), None) if self.0 == "amdgcnspirv" => (true, true),
            // XNACK is off unless the host turns it on.
            (Target::Gfx(_), None) => (
                self.targets().contains(&target) && !self.0.contains(":xnack+"),
                false,
            ),
            _ => return None,
        };
        Some(match (runs, is_compiled_late) {
            (false, _) => Coverage::None,
            (true, true) => Coverage::JitOnly,
            (true, false) => Coverage::Native,
        })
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
            let served =
                |target| Code::new(code.into()).coverage(target).unwrap() != Coverage::None;
            assert!(
                Target::parse_list(runs_on).unwrap().into_iter().all(served),
                "{code} on {runs_on}"
            );
            assert!(
                !Target::parse_list(not_on).unwrap().into_iter().any(served),
                "{code} on {not_on}"
            );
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
