//! The operating system and processor that an image is for.

use std::{fmt, str::FromStr};

use dunnage_store::{Error, bad_input};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
}

impl Platform {
    pub fn new(os: &str, architecture: &str) -> Self {
        Self {
            os: os.into(),
            architecture: architecture.into(),
            variant: None,
        }
    }

    /// What an image is built for unless something says otherwise.
    pub fn usual() -> Self {
        Self::new("linux", "amd64")
    }

    /// Such as `linux/arm64` for `linux/arm64/v8`.
    pub fn without_variant(&self) -> Self {
        Self::new(&self.os, &self.architecture)
    }

    /// What containers on this machine run.
    pub fn host() -> Self {
        Self::new("linux", &oci_spec::image::Arch::default().to_string())
    }

    /// Whether an image for this platform will do for `wanted`. A missing variant fits any, and an
    /// earlier one fits a later one.
    pub fn serves(&self, wanted: &Self) -> bool {
        self.distance_from(wanted).is_some()
    }

    /// How far it is from the best image for `wanted`, or `None` if it will not do.
    ///
    /// For a variant, the best is that variant, then each earlier one, and then an image that names
    /// none. Otherwise it is one that names none, and then the one that asks least of a processor.
    /// On 32-bit Arm, engines take no variant to mean `v7`.
    pub(crate) fn distance_from(&self, wanted: &Self) -> Option<u32> {
        const ARM_DEFAULT: u32 = 7;

        if self.os != wanted.os || self.architecture != wanted.architecture {
            return None;
        }
        if self.variant == wanted.variant {
            return Some(0);
        }
        if self.variant.is_none() {
            return Some(u32::MAX);
        }
        if wanted.variant.is_some() {
            let steps_back = wanted.generation()?.checked_sub(self.generation()?)?;
            return (steps_back > 0).then_some(steps_back);
        }

        let usual = if self.architecture == "arm" {
            ARM_DEFAULT
        } else {
            0
        };
        let steps = self.generation().map_or(u32::MAX, |it| it.abs_diff(usual));
        Some(steps.saturating_add(1))
    }

    /// 3 for the variant `v3`.
    fn generation(&self) -> Option<u32> {
        self.variant.as_ref()?.strip_prefix('v')?.parse().ok()
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        if let Some(variant) = &self.variant {
            write!(f, "/{variant}")?;
        }
        Ok(())
    }
}

impl FromStr for Platform {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lowercase = text.trim().to_lowercase();
        let parts: Vec<_> = lowercase.split('/').collect();
        let is_word = |part: &&str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '.';
            !part.is_empty() && part.chars().all(is_plain)
        };
        let is_well_formed = parts.iter().all(is_word);
        match parts[..] {
            // No image is labelled with what `uname` says, so no engine would choose this one.
            [_, "aarch64" | "x86_64", ..] => Err(bad_input!(
                "`{text}` is not a platform; write linux/arm64 or linux/amd64"
            )),
            [os, architecture] if is_well_formed => Ok(Self::new(os, architecture)),
            [os, architecture, variant] if is_well_formed => Ok(Self {
                variant: Some(variant.into()),
                ..Self::new(os, architecture)
            }),
            _ => Err(bad_input!("`{text}` is not a platform such as linux/amd64")),
        }
    }
}
