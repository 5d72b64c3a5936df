//! The versions in a host's profile.

use std::fmt;
use std::str::FromStr;

use dunnage_store::{Error, Result, bad_input, text};
use serde::{Deserialize, Serialize};

/// The version of a kernel or driver, such as `580.65.06` or `6.18.4-arch1-1`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Release {
    text: String,
    numbers: Vec<u32>,
}

impl Release {
    /// The numbers that it begins with. They end in no zero, so that `6.12` equals `6.12.0`.
    pub(crate) fn numbers(&self) -> &[u32] {
        &self.numbers
    }
}

impl FromStr for Release {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let text = given.trim();
        let mut words = text.split(|c: char| !c.is_ascii_digit() && c != '.');
        let dotted = words.next().unwrap_or_default().trim_end_matches('.');
        let Ok(mut numbers) = dotted
            .split('.')
            .map(str::parse)
            .collect::<Result<Vec<u32>, _>>()
        else {
            let given = text::printable(given);
            return Err(bad_input!("`{given}` is not a version such as 6.18.4"));
        };
        while numbers.last() == Some(&0) {
            numbers.pop();
        }
        let text = text.into();
        Ok(Self { text, numbers })
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl TryFrom<String> for Release {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Release> for String {
    fn from(release: Release) -> Self {
        release.text
    }
}

/// A level of the x86-64 psABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CpuLevel {
    #[serde(rename = "x86-64-v1", alias = "x86-64")]
    V1 = 1,
    #[serde(rename = "x86-64-v2")]
    V2,
    #[serde(rename = "x86-64-v3")]
    V3,
    #[serde(rename = "x86-64-v4")]
    V4,
}

impl fmt::Display for CpuLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "x86-64-v{}", *self as u8)
    }
}
