//! What `dunnage host` prints, and `--host` reads.

use std::collections::BTreeSet;
use std::fmt;

use dunnage_store::{Context, Result, bad_input, text};
use serde::{Deserialize, Serialize};

use super::{CpuLevel, Release};
use crate::Target;

/// What is absent is not checked. So an unknown key is an error: it may be a misspelt one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Vec<Gpu>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvidia_driver: Option<Release>,
    /// Such as `linux/amd64`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_level: Option<CpuLevel>,
    /// In bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<Release>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    pub arch: Target,
    /// NVIDIA's, as `NVIDIA_REQUIRE_CUDA` spells it: `tesla`, `geforce` and so on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub brand: Option<String>,
    /// The size of a queue's save area, if AMD's kernel driver publishes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwsr_size: Option<u64>,
}

impl Gpu {
    pub fn of(arch: Target) -> Self {
        Self {
            arch,
            brand: None,
            cwsr_size: None,
        }
    }
}

impl Host {
    pub fn parse(json: &str) -> Result<Self> {
        let json = text::without_byte_order_mark(json);
        let host: Self = serde_json::from_str(json).or_bad_input("not a host's profile")?;

        if let Some(platform) = &host.platform
            && !is_platform(platform)
        {
            let error = bad_input!("`{}` is not a platform", text::printable(platform));
            return Err(error.hint("a platform is written like linux/amd64 or linux/arm64"));
        }
        if let Some(size) = host.page_size
            && (size < 4096 || !size.is_power_of_two())
        {
            return Err(bad_input!(
                "{size} is not a page size in bytes, such as 4096"
            ));
        }
        if host.targets().contains(&Target::Cpu) {
            return Err(bad_input!("`cpu` is not a GPU").hint(r#"with none, write "gpus": []"#));
        }
        Ok(host)
    }

    /// Each kind of GPU that it has.
    pub fn targets(&self) -> BTreeSet<Target> {
        self.all_gpus().map(|gpu| gpu.arch).collect()
    }

    pub(crate) fn all_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus.iter().flatten()
    }

    pub(crate) fn nvidia_gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.all_gpus().filter(|gpu| gpu.arch.is_nvidia())
    }

    pub(crate) fn os_and_architecture(&self) -> Option<(&str, &str)> {
        let mut parts = self.platform.as_ref()?.split('/');
        Some((parts.next()?, parts.next()?))
    }
}

/// It refuses `x86_64` and `aarch64`, which are what `uname` says and no image does.
fn is_platform(text: &str) -> bool {
    let is_name = |part: &str| {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '.';
        !part.is_empty() && part.chars().all(is_plain) && part != "aarch64"
    };
    let parts = text.split('/');
    matches!(parts.clone().count(), 2 | 3) && parts.into_iter().all(is_name)
}

/// In one line.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts: Vec<String> = self.targets().iter().map(Target::to_string).collect();
        if self.gpus.as_ref().is_some_and(Vec::is_empty) {
            parts.push("no GPU".into());
        }
        if let Some(driver) = &self.nvidia_driver {
            parts.push(format!("NVIDIA driver {driver}"));
        }
        parts.extend(self.platform.clone());
        parts.extend(self.cpu_level.map(|level| level.to_string()));
        parts.extend(self.page_size.map(|size| format!("pages of {size} bytes")));
        parts.extend(self.kernel.as_ref().map(|it| format!("kernel {it}")));
        f.write_str(&parts.join(", "))
    }
}
