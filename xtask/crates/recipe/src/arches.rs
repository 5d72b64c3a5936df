//! The `arch` key.

use dunnage_inspect::Target;
use dunnage_store::Result;
use schemars::JsonSchema;
use serde::Deserialize;

/// The targets that something is for, such as `["sm_*", "gfx1151"]`. Left out, it is for all.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>")]
pub struct Arches(Vec<String>);

impl TryFrom<Vec<String>> for Arches {
    type Error = dunnage_store::Error;

    fn try_from(patterns: Vec<String>) -> Result<Self> {
        let patterns = patterns.iter().map(|pattern| normalize(pattern));
        Ok(Self(patterns.collect::<Result<_>>()?))
    }
}

impl Arches {
    /// Those of `targets` that it is for.
    pub fn select(&self, targets: &[Target]) -> Vec<Target> {
        let selected = targets.iter().filter(|target| self.includes(target));
        selected.copied().collect()
    }

    pub fn any_of(&self, targets: &[Target]) -> bool {
        self.0.is_empty() || targets.iter().any(|target| self.includes(target))
    }

    fn includes(&self, target: &Target) -> bool {
        let name = target.to_string();
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(start) => name.starts_with(start),
            None => *pattern == name,
        };
        self.0.is_empty() || self.0.iter().any(matches)
    }
}

fn normalize(pattern: &str) -> Result<String> {
    let pattern = pattern.trim().to_lowercase();
    let names_gpus = pattern.starts_with("sm_") || pattern.starts_with("gfx");
    if names_gpus && pattern.ends_with('*') {
        return Ok(pattern);
    }
    Ok(pattern.parse::<Target>()?.to_string())
}
