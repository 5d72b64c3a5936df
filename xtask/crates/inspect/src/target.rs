//! What an image is meant to run on.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use dunnage_store::{Error, Result, bad_input, text};
use serde::{Deserialize, Serialize};

const CHOICES: &str =
    "an architecture is cpu, metal, sm_NN (such as sm_90) or gfxNNNN (such as gfx1151)";

// Wide enough for GPUs to come, and narrow enough to catch most slips.
const SM_NUMBERS: Range<u32> = 10..1000;
const GFX_NUMBERS: Range<u32> = 0x600..0x2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Target {
    Cpu,
    /// An NVIDIA compute capability: 90 is `sm_90`.
    Sm(u32),
    /// An AMD processor, whose name is hexadecimal: `0x90a` is `gfx90a`.
    Gfx(u32),
    Metal,
}

impl Target {
    /// Targets between commas, sorted and without repeats.
    pub fn parse_list(list: &str) -> Result<Vec<Self>> {
        parse_list(list)
    }

    /// An AMD processor by the parts of its version: 9, 0 and 10 make `gfx90a`.
    pub fn amd(major: u32, minor: u32, stepping: u32) -> Option<Self> {
        Self::named(&format!("gfx{major}{minor:x}{stepping:x}"))
    }

    pub(crate) fn same_vendor(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }

    pub(crate) fn is_nvidia(self) -> bool {
        matches!(self, Self::Sm(_))
    }

    pub fn is_amd(self) -> bool {
        matches!(self, Self::Gfx(_))
    }

    /// The target with exactly this name.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let target = if let Some(digits) = name.strip_prefix("gfx") {
            let number = u32::from_str_radix(digits, 16).ok();
            Self::Gfx(number.filter(|number| GFX_NUMBERS.contains(number))?)
        } else if let Some(digits) = name.strip_prefix("sm_") {
            let number = digits.parse().ok();
            Self::Sm(number.filter(|number| SM_NUMBERS.contains(number))?)
        } else if name == "cpu" {
            Self::Cpu
        } else if name == "metal" {
            Self::Metal
        } else {
            return None;
        };

        // Parsing a number also accepts `sm_090` and `sm_+90`.
        if target.to_string() != name {
            return None;
        }
        Some(target)
    }

    /// The target that a wrong name probably means: `sm_90` for `sm90`, `sm_90a`, `compute_90` and
    /// `9.0`.
    fn meant_by(name: &str) -> Option<Self> {
        let looks_like_a_gpu = name.starts_with(['s', 'c', 'g']) || name.contains('.');
        if !looks_like_a_gpu {
            return None;
        }
        let digits: String = name.chars().filter(char::is_ascii_digit).collect();
        if name.starts_with("gfx") {
            Self::named(&format!("gfx{digits}"))
        } else {
            Self::named(&format!("sm_{digits}"))
        }
    }
}

pub(crate) fn parse_list<T: FromStr<Err = Error> + Ord>(list: &str) -> Result<Vec<T>> {
    let names = list
        .split(|c: char| c == ',' || c.is_whitespace())
        .filter(|name| !name.is_empty());
    let mut parsed = names.map(str::parse).collect::<Result<Vec<T>>>()?;
    parsed.sort();
    parsed.dedup();
    if parsed.is_empty() {
        Err(bad_input!("no architecture is named").hint(CHOICES))
    } else {
        Ok(parsed)
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let name = given.trim().to_ascii_lowercase();
        if let Some(target) = Self::named(&name) {
            return Ok(target);
        }
        let hint = match Self::meant_by(&name) {
            Some(meant) => format!("did you mean {meant}?"),
            None => CHOICES.into(),
        };
        Err(bad_input!("`{}` is not an architecture", text::printable(given)).hint(hint))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Sm(capability) => write!(f, "sm_{capability}"),
            Self::Gfx(processor) => write!(f, "gfx{processor:x}"),
            Self::Metal => f.write_str("metal"),
        }
    }
}

impl TryFrom<String> for Target {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_one_form_however_it_is_typed() {
        let targets = Target::parse_list(" SM_120 ,gfx90A,sm_90,, sm_120\r\n").unwrap();
        assert_eq!(
            serde_json::to_string(&targets).unwrap(),
            r#"["sm_90","sm_120","gfx90a"]"#
        );
    }

    #[test]
    fn a_near_miss_gets_the_right_spelling() {
        for name in ["sm90", "sm_90a", "compute_90", "9.0", "sm_+90"] {
            assert_eq!(
                name.parse::<Target>().unwrap_err().hint.unwrap(),
                "did you mean sm_90?"
            );
        }
        for list in ["", "amd64", "cuda", "gfx", "sm_090"] {
            assert_eq!(Target::parse_list(list).unwrap_err().hint.unwrap(), CHOICES);
        }
    }
}
