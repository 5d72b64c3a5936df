//! The operating system and processor that an image is for.

use std::{fmt, str::FromStr};

use dunnage_store::{Error, bad_input};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        match parts[..] {
            [os, architecture] => Ok(Self::new(os, architecture)),
            [os, architecture, variant] => Ok(Self {
                variant: Some(variant.into()),
                ..Self::new(os, architecture)
            }),
            _ => Err(bad_input!("`{text}` is not a platform such as linux/amd64")),
        }
    }
}
