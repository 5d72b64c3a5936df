//! How an image was built, as SLSA provenance. It holds no time and nothing of the host, so it too
//! is reproducible.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_inspect::{Arch, CheckOptions};
use dunnage_oci::{Platform, Statement};
use dunnage_store::Digest;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Package;
use crate::plan::{BuildPlan, Side};
use crate::{BuildRequest, GroupedInputs};

pub const PROVENANCE_PREDICATE: &str = "https://slsa.dev/provenance/v1";
const BUILD_TYPE: &str = "urn:dunnage:build:v1";

/// All that `gate` and `swap` need to know of a build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub recipe: String,
    /// The repository that the recipe names.
    pub name: String,
    pub version: String,
    pub install_root: Option<String>,
    /// `None` if the first release built the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub install_omits: Option<Vec<String>>,
    pub front: Option<Front>,
    /// What the recipe declares. The rest comes from the image's config.
    pub check: CheckOptions,
    /// What `--arch` was, if it named more than plain targets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arches: Vec<Arch>,
    pub base: Option<Digest>,
    /// What the recipe was planned for, if that was chosen. The image may name a variant too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    pub native: Part,
    pub of_front: Part,
    /// The stamp came from git, which did not track every input. Other trees get the same stamp.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub untracked_inputs: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Front {
    pub payload: String,
    pub path: String,
}

/// What the native payloads, or the front, were made from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub inputs: GroupedInputs,
    pub packages: BTreeSet<Package>,
    pub toolchains: BTreeSet<Package>,
    /// The steps that ran where nothing could keep them from the files of the host.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unconfined: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Provenance<D = Description> {
    build_definition: Definition<D>,
    run_details: Value,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Definition<D> {
    build_type: String,
    external_parameters: Value,
    internal_parameters: D,
    resolved_dependencies: Vec<Value>,
}

impl<D> Provenance<D> {
    pub fn into_description(self) -> D {
        self.build_definition.internal_parameters
    }
}

impl Part {
    pub(crate) fn with_toolchains(plan: &BuildPlan, side: Side) -> Self {
        let steps = plan.steps(side);
        Self {
            toolchains: steps
                .iter()
                .flat_map(|step| &step.toolchain)
                .map(dunnage_steps::conda_package::package)
                .collect(),
            ..Self::default()
        }
    }
}

impl Description {
    pub(crate) fn new(request: BuildRequest, plan: &BuildPlan) -> Self {
        Self {
            recipe: request.recipe.name.clone(),
            name: request.recipe.image.name.clone(),
            version: request.stamp.version.clone(),
            install_root: request.recipe.image.install_root.clone(),
            install_omits: Some(request.recipe.image.install_omits.clone()),
            front: None,
            check: request.recipe.declared(request.targets),
            arches: request.recipe.arches.clone(),
            base: plan.base.as_ref().map(|base| base.digest),
            platform: request.recipe.platform.clone(),
            native: Part::with_toolchains(plan, Side::Native),
            of_front: Part::with_toolchains(plan, Side::Front),
            untracked_inputs: false,
        }
    }

    pub(crate) fn note_unconfined(&mut self, plan: &BuildPlan, unconfined: &[String]) {
        for side in [Side::Native, Side::Front] {
            let steps = plan.steps(side);
            let on_this_side = |label: &&String| steps.iter().any(|step| step.label == **label);
            self.part_mut(side).unconfined =
                unconfined.iter().filter(on_this_side).cloned().collect();
        }
    }

    pub(crate) fn part_mut(&mut self, side: Side) -> &mut Part {
        match side {
            Side::Native => &mut self.native,
            Side::Front => &mut self.of_front,
        }
    }

    pub fn packages(&self) -> impl Iterator<Item = &Package> {
        self.native.packages.union(&self.of_front.packages)
    }

    fn pinned(&self) -> BTreeSet<&Package> {
        let toolchains = self.native.toolchains.union(&self.of_front.toolchains);
        self.packages().chain(toolchains).collect()
    }

    /// Each pinned package, patch and base, with its version or digest, for `diff`.
    pub fn pins(&self) -> BTreeMap<String, String> {
        let mut pins = BTreeMap::new();
        if let Some(base) = self.base {
            pins.insert("base".to_owned(), base.to_string());
        }

        for package in self.pinned() {
            let version = match package.sha256 {
                Some(sha256) => format!("{} ({})", package.version, sha256.short()),
                None => package.version.clone(),
            };
            // Two steps may pin different versions of one package.
            let versions = pins.entry(package.name.clone()).or_default();
            if versions.is_empty() {
                *versions = version;
            } else if !versions.contains(&version) {
                *versions += &format!(", {version}");
            }

            for (patch, digest) in &package.patches {
                pins.insert(format!("patch {patch}"), digest.short());
            }
        }
        pins
    }

    pub(super) fn provenance(&self, image: Digest) -> impl Serialize {
        let arch = match self.arches.is_empty() {
            true => json!(self.check.targets),
            false => json!(self.arches),
        };
        let build_definition = Definition {
            build_type: BUILD_TYPE.into(),
            external_parameters: json!({
                "arch": arch,
                "recipe": self.recipe,
                "version": self.version,
            }),
            internal_parameters: self,
            resolved_dependencies: self.dependencies(),
        };
        let builder = json!({
            "id": "urn:dunnage",
            "version": {"dunnage": env!("CARGO_PKG_VERSION")},
        });
        let provenance = Provenance {
            build_definition,
            run_details: json!({"builder": builder}),
        };
        Statement::new(image, PROVENANCE_PREDICATE, provenance)
    }

    /// The base, and each package with its patches, as SLSA's resource descriptors.
    fn dependencies(&self) -> Vec<Value> {
        let sha256 = |digest: &Digest| json!({"sha256": digest.hex()});

        let mut dependencies = Vec::new();
        if let Some(base) = &self.base {
            dependencies.push(json!({"name": "base", "digest": sha256(base)}));
        }
        for package in self.pinned() {
            dependencies.push(json!({
                "name": package.name,
                "uri": package.purl,
                "digest": package.sha256.as_ref().map_or(json!({}), sha256),
            }));
            for (patch, digest) in &package.patches {
                dependencies.push(json!({"name": patch, "digest": sha256(digest)}));
            }
        }
        dependencies
    }
}
