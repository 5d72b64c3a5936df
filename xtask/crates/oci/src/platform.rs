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

    /// Whether an image for this platform will do for `wanted`. A missing variant fits any.
    pub fn serves(&self, wanted: &Self) -> bool {
        let variant_fits =
            wanted.variant.is_none() || self.variant.is_none() || self.variant == wanted.variant;
        self.os == wanted.os && self.architecture == wanted.architecture && variant_fits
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
