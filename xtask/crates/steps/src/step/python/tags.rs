//! The names of wheels, and which of them suits a platform best.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;

use dunnage_store::{Result, bad_input};

use super::{Platform, normalize_name};

/// The tags that came before `manylinux_2_N`, by that N.
const LEGACY_MANYLINUX: [(u32, &str); 3] = [
    (17, "manylinux2014"),
    (12, "manylinux2010"),
    (5, "manylinux1"),
];
const OLDEST_GLIBC_MINOR: u32 = 5;
const OLDEST_ABI3_MINOR: u32 = 2;

/// `PACKAGE-VERSION[-BUILD]-PYTHON-ABI-PLATFORM.whl`
#[derive(Clone)]
pub(super) struct WheelName {
    pub file: String,
    pub package: String,
    pub version: String,
    /// Its number, and what follows that.
    build: Option<(u64, String)>,
    /// Each is `PYTHON-ABI-PLATFORM`.
    tags: Vec<String>,
}

impl WheelName {
    pub fn parse(file: &str) -> Result<Self> {
        let parts: Vec<_> = file.trim_end_matches(".whl").split('-').collect();
        let (package, version, build, pythons, abis, platforms) = match parts[..] {
            [package, version, ref build @ .., pythons, abis, platforms] if build.len() < 2 => {
                (package, version, build.first(), pythons, abis, platforms)
            }
            _ => return Err(bad_input!("`{file}` is not the name of a wheel")),
        };

        let mut tags = Vec::new();
        for python in pythons.split('.') {
            for abi in abis.split('.') {
                tags.extend(
                    platforms
                        .split('.')
                        .map(|it| format!("{python}-{abi}-{it}")),
                );
            }
        }
        Ok(Self {
            file: file.into(),
            package: normalize_name(package),
            version: version.into(),
            build: build.map(|build| split_build(build)),
            tags,
        })
    }
}

fn split_build(build: &str) -> (u64, String) {
    let rest = build.trim_start_matches(|c: char| c.is_ascii_digit());
    let number = &build[..build.len() - rest.len()];
    (number.parse().unwrap_or(0), rest.into())
}

/// The tags that a platform accepts, in the order of uv and pip.
pub(super) struct Tags {
    /// The best has rank 0.
    ranks: HashMap<String, usize>,
    description: String,
}

impl Tags {
    pub fn of(platform: &Platform) -> Self {
        let minor = platform.python_minor;
        let glibc = platform.glibc_minor;
        let machine = platform.processor.machine();

        let mut generic = vec![format!("py3{minor}-none"), "py3-none".into()];
        generic.extend((0..minor).rev().map(|older| format!("py3{older}-none")));
        let mut pythons = vec![
            format!("cp3{minor}-cp3{minor}"),
            format!("cp3{minor}-abi3"),
            format!("cp3{minor}-none"),
        ];
        let older = (OLDEST_ABI3_MINOR..minor).rev();
        pythons.extend(older.map(|older| format!("cp3{older}-abi3")));
        pythons.extend_from_slice(&generic);

        let systems = systems(glibc);
        let mut tags = Vec::new();
        for python in pythons {
            tags.extend(systems.iter().map(|it| format!("{python}-{it}_{machine}")));
        }
        tags.push(format!("cp3{minor}-none-any"));
        tags.extend(generic.iter().map(|python| format!("{python}-any")));
        Self {
            ranks: tags.into_iter().zip(0..).collect(),
            description: format!("Python 3.{minor} on {machine} Linux with glibc 2.{glibc}"),
        }
    }

    /// The wheel with the best tag, and among those the latest build.
    pub fn best<T>(&self, wheels: Vec<(WheelName, T)>) -> Option<(WheelName, T)> {
        let rank = |name: &WheelName| name.tags.iter().filter_map(|it| self.ranks.get(it)).min();
        let fitting = wheels.into_iter().filter(|(name, _)| rank(name).is_some());
        fitting.min_by_key(|(name, _)| (rank(name), Reverse(name.build.clone())))
    }
}

fn systems(glibc_minor: u32) -> Vec<String> {
    let mut systems = Vec::new();
    for minor in (OLDEST_GLIBC_MINOR..=glibc_minor).rev() {
        systems.push(format!("manylinux_2_{minor}"));
        if let Some((_, legacy)) = LEGACY_MANYLINUX.iter().find(|(of, _)| *of == minor) {
            systems.push(legacy.to_string());
        }
    }
    systems.push("linux".into());
    systems
}

impl fmt::Display for Tags {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_are_ranked_by_abi_then_glibc_then_build() {
        let tags = Tags::of(&Platform {
            python: "3.12.1".into(),
            python_minor: 12,
            glibc_minor: 28,
            processor: dunnage_recipe::Processor::Amd64,
        });
        let best_first = [
            "10-cp312-cp312-manylinux_2_28_x86_64",
            "9a-cp312-cp312-manylinux_2_28_x86_64",
            "cp312-cp312-manylinux_2_28_x86_64",
            "cp312-cp312-manylinux1_x86_64.manylinux2014_x86_64",
            "cp312-cp312-linux_x86_64",
            "cp39-abi3-manylinux_2_28_x86_64",
            "py3-none-manylinux2010_x86_64",
            "py2.py3-none-any",
        ];
        let unfit = [
            "cp312-cp312-manylinux_2_34_x86_64",
            "cp312-cp312-musllinux_1_2_x86_64",
            "cp312-cp312-manylinux_2_28_aarch64",
            "cp313-abi3-manylinux_2_28_x86_64",
            "cp311-cp311-manylinux_2_28_x86_64",
            "py2-none-any",
        ];
        for start in 0..=best_first.len() {
            let offered = unfit.iter().chain(best_first[start..].iter().rev());
            let named = offered.map(|it| (WheelName::parse(&format!("a-1-{it}.whl")).unwrap(), it));
            let best = tags.best(named.collect());
            assert_eq!(best.map(|(_, tag)| tag), best_first.get(start));
        }
    }
}
