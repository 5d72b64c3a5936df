//! What a build compiles for: a target, and the kind of code for it.

use std::fmt;
use std::str::FromStr;

use dunnage_store::{Error, Result, bad_input, text};
use serde::{Deserialize, Serialize};

use crate::Target;
use crate::target::parse_list;

/// NVIDIA's first GPUs with code for one architecture (`a`), and for one family (`f`).
const FIRST_WITH_SUFFIX: [(char, u32); 2] = [('a', 90), ('f', 100)];

/// A name in `--arch` as compilers spell it: `sm_90`, but also `sm_90a`, `compute_90` for PTX, and
/// `gfx90a:xnack-`. Checks, gates and hosts know only the [`Target`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Arch {
    pub target: Target,
    pub is_ptx: bool,
    /// NVIDIA's `a` or `f`.
    pub suffix: Option<char>,
    /// AMD's two features. Code that names neither setting runs with both.
    sramecc: Option<bool>,
    xnack: Option<bool>,
}

impl Arch {
    /// Names between commas, sorted and without repeats.
    pub fn parse_list(list: &str) -> Result<Vec<Self>> {
        parse_list(list)
    }

    /// The targets of a sorted list.
    pub fn targets(arches: &[Self]) -> Vec<Target> {
        let mut targets: Vec<_> = arches.iter().map(|arch| arch.target).collect();
        targets.dedup();
        targets
    }

    /// Whether its name is that of its target.
    pub fn is_plain(self) -> bool {
        self == self.target.into()
    }

    /// Such as `90a`, for an NVIDIA target.
    pub fn nvidia_number(self) -> Option<String> {
        let Target::Sm(number) = self.target else {
            return None;
        };
        Some(format!("{number}{}", String::from_iter(self.suffix)))
    }

    fn nvidia(name: &str) -> Option<Self> {
        let (kind, rest) = name.split_once('_')?;
        let number = rest.strip_suffix(['a', 'f']).unwrap_or(rest);
        let arch = Self {
            is_ptx: kind == "compute",
            suffix: rest[number.len()..].chars().next(),
            ..Target::named(&format!("sm_{number}"))?.into()
        };
        let is_too_old = |(suffix, first): &(char, u32)| {
            arch.suffix == Some(*suffix) && arch.target < Target::Sm(*first)
        };
        let exists = !FIRST_WITH_SUFFIX.iter().any(is_too_old);
        (exists && matches!(kind, "sm" | "compute")).then_some(arch)
    }

    fn amd(name: &str) -> Option<Self> {
        let mut parts = name.split(':');
        let target = Target::named(parts.next()?).filter(|target| target.is_amd())?;
        let mut arch = Self::from(target);
        for part in parts {
            let feature = match part.strip_suffix(['+', '-'])? {
                "sramecc" => &mut arch.sramecc,
                "xnack" => &mut arch.xnack,
                _ => return None,
            };
            if feature.replace(part.ends_with('+')).is_some() {
                return None;
            }
        }
        Some(arch)
    }
}

impl From<Target> for Arch {
    fn from(target: Target) -> Self {
        Self {
            target,
            is_ptx: false,
            suffix: None,
            sramecc: None,
            xnack: None,
        }
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let name = given.trim().to_ascii_lowercase();
        if let Some(arch) = Self::nvidia(&name).or_else(|| Self::amd(&name)) {
            return Ok(arch);
        }
        if name.starts_with("gfx") && name.contains(':') {
            let error = bad_input!("`{}` is not an architecture", text::printable(given));
            return Err(error.hint("an AMD target takes :sramecc and :xnack, each with + or -"));
        }
        given.parse::<Target>().map(Self::from)
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(number) = self.nvidia_number() {
            let kind = if self.is_ptx { "compute" } else { "sm" };
            return write!(f, "{kind}_{number}");
        }
        write!(f, "{}", self.target)?;
        for (feature, setting) in [("sramecc", self.sramecc), ("xnack", self.xnack)] {
            if let Some(is_on) = setting {
                write!(f, ":{feature}{}", if is_on { '+' } else { '-' })?;
            }
        }
        Ok(())
    }
}

impl TryFrom<String> for Arch {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl From<Arch> for String {
    fn from(arch: Arch) -> Self {
        arch.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_code_has_one_spelling_and_one_target() {
        let list = "compute_120f, SM_90A,compute_90 gfx90a:xnack-:sramecc+,sm_90,cpu";
        let arches = Arch::parse_list(list).unwrap();
        let names: Vec<_> = arches.iter().map(Arch::to_string).collect();
        assert_eq!(
            names.join(" "),
            "cpu sm_90 sm_90a compute_90 compute_120f gfx90a:sramecc+:xnack-"
        );
        let targets = Target::parse_list("cpu,sm_90,sm_120,gfx90a").unwrap();
        assert_eq!(Arch::targets(&arches), targets);
    }

    #[test]
    fn what_no_compiler_takes_is_refused() {
        let names = "sm_80a sm_90f sm_90aa lto_90 compute_ gfx90a:xnack gfx90a:xnack+:xnack- \
            gfx90a:wave+ gfx90a: cpu:xnack+ sm_90:xnack+";
        for name in names.split_whitespace() {
            assert!(name.parse::<Arch>().is_err(), "{name}");
        }
    }
}
