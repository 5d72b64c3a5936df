//! The `arch` key.

use dunnage_inspect::{Arch, Target};
use dunnage_store::Result;
use schemars::JsonSchema;
use serde::Deserialize;

/// The targets that something is for, such as `["sm_*", "gfx1151"]`. Left out, it is for all.
/// In a step, a name such as `sm_90a`, `compute_*` or `gfx90a:xnack-` also says what to compile.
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
    pub fn is_for_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Those of `targets` that it is for.
    pub fn select(&self, targets: &[Target]) -> Vec<Target> {
        let selected = targets.iter().filter(|target| self.includes(**target));
        selected.copied().collect()
    }

    pub fn any_of(&self, targets: &[Target]) -> bool {
        self.is_for_all() || targets.iter().any(|target| self.includes(*target))
    }

    /// What a step compiles for when the build is `asked` for these. A plain name takes its target
    /// as that was asked for, and any other spelling stands for itself.
    pub fn to_compile(&self, asked: &[Arch]) -> Vec<Arch> {
        if self.is_for_all() {
            return asked.into();
        }
        let mut arches = Vec::new();
        for arch in asked {
            for named in self.0.iter().filter_map(|it| named_by(it, arch.target)) {
                arches.push(if named.is_plain() { *arch } else { named });
            }
        }
        arches.sort();
        arches.dedup();
        arches
    }

    fn includes(&self, target: Target) -> bool {
        self.is_for_all() || self.0.iter().any(|it| named_by(it, target).is_some())
    }
}

/// The code for `target` that `pattern` names, if it is about that target.
fn named_by(pattern: &str, target: Target) -> Option<Arch> {
    let Some(start) = pattern.strip_suffix('*') else {
        return pattern.parse().ok().filter(|it: &Arch| it.target == target);
    };
    let mut arch = Arch::from(target);
    arch.is_ptx = start.starts_with("compute_");
    arch.to_string().starts_with(start).then_some(arch)
}

fn normalize(pattern: &str) -> Result<String> {
    let pattern = pattern.trim().to_lowercase();
    let starts = ["sm_", "compute_", "gfx"];
    if starts.iter().any(|it| pattern.starts_with(it)) && pattern.ends_with('*') {
        return Ok(pattern);
    }
    Ok(pattern.parse::<Arch>()?.to_string())
}
