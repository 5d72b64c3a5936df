//! The `platforms` key, and the processors that packages and compilers exist for.

use dunnage_oci::Platform;
use dunnage_store::{Error, Result, bad_input};
use schemars::JsonSchema;
use serde::Deserialize;

/// The platforms that something is for, such as `["linux/arm64"]`. Left out, it is for all.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>")]
pub struct Platforms(#[schemars(with = "Vec<String>")] Vec<Platform>);

impl TryFrom<Vec<String>> for Platforms {
    type Error = Error;

    fn try_from(names: Vec<String>) -> Result<Self> {
        let mut platforms = Vec::new();
        for name in names {
            let platform: Platform = name.parse()?;
            if platform.os != "linux" {
                return Err(bad_input!(
                    "`{name}` is not Linux; for macOS, write arch = [\"metal\"]"
                ));
            }
            platforms.push(platform);
        }
        Ok(Self(platforms))
    }
}

impl Platforms {
    pub(crate) fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn include(&self, platform: &Platform) -> bool {
        self.is_all() || self.0.iter().any(|own| own.serves(platform))
    }
}

/// What a Linux image's programs and packages are for. Steps always run on x86-64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    Amd64,
    Arm64,
}

impl Processor {
    /// Any other platform is given the build host's packages, of which `check` lets no program pass.
    pub(crate) fn of(platform: &Platform) -> Self {
        match (&*platform.os, &*platform.architecture) {
            ("linux", "arm64") => Self::Arm64,
            _ => Self::Amd64,
        }
    }

    /// As `uname`, compilers and wheels name it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// As Go, Debian and OCI name it.
    pub fn architecture(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// The folder of a conda channel that holds its packages.
    pub fn conda_subdir(self) -> &'static str {
        match self {
            Self::Amd64 => "linux-64",
            Self::Arm64 => "linux-aarch64",
        }
    }
}
