//! How an image was built, as SLSA provenance. It holds no time and nothing of the host, so it too is reproducible.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_inspect::CheckOptions;
use dunnage_oci::{Opened, Statement, media};
use dunnage_store::{Digest, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Package;
use crate::image::{BuildPlan, BuildRequest, GroupedInputs};

const SLSA: &str = "https://slsa.dev/provenance/v1";
const BUILD_TYPE: &str = "urn:dunnage:build:v1";

/// All that `gate` and `swap` need to know of a build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub recipe: String,
    /// The repository that the recipe names.
    pub name: String,
    pub version: String,
    pub install_root: Option<String>,
    pub front: Option<Front>,
    /// What the recipe declares. The rest comes from the image's config.
    pub check: CheckOptions,
    pub base: Option<Digest>,
    pub native: Part,
    pub of_front: Part,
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
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Provenance<D> {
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

impl Part {
    pub fn with_toolchains(plan: &BuildPlan, of_front: bool) -> Self {
        let steps = plan.steps(of_front);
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
    pub fn new(order: BuildRequest, plan: &BuildPlan) -> Self {
        Self {
            recipe: order.recipe.name.clone(),
            name: order.recipe.image.name.clone(),
            version: order.version.into(),
            install_root: order.recipe.image.install_root.clone(),
            front: None,
            check: order.recipe.declared(order.targets),
            base: plan.base.as_ref().map(|base| base.digest),
            native: Part::with_toolchains(plan, false),
            of_front: Part::with_toolchains(plan, true),
        }
    }

    pub fn part(&mut self, of_front: bool) -> &mut Part {
        if of_front {
            &mut self.of_front
        } else {
            &mut self.native
        }
    }

    /// From the provenance that was attached last, if dunnage built the image.
    pub fn of(opened: &Opened) -> Result<Option<Self>> {
        let provenance = opened.evidence(media::PROVENANCE)?.pop();
        let provenance = provenance
            .map(|evidence| evidence.predicate::<Provenance<Self>>(&*opened.source, SLSA))
            .transpose()?;
        Ok(provenance.map(|provenance| provenance.build_definition.internal_parameters))
    }

    pub fn packages(&self) -> impl Iterator<Item = &Package> {
        self.native.packages.union(&self.of_front.packages)
    }

    fn pinned(&self) -> BTreeSet<&Package> {
        self.packages()
            .chain(self.native.toolchains.union(&self.of_front.toolchains))
            .collect()
    }

    /// Each pinned package, patch and base, with its version or digest, for `diff`.
    pub fn pins(&self) -> BTreeMap<String, String> {
        let mut pins =
            BTreeMap::from_iter(self.base.map(|base| ("base".to_owned(), base.to_string())));
        for package in self.pinned() {
            let version = package.sha256.map_or(package.version.clone(), |sha256| {
                format!("{} ({})", package.version, sha256.short())
            });
            let versions = pins.entry(package.name.clone()).or_default();
            if !versions.contains(&version) {
                *versions = if versions.is_empty() {
                    version
                } else {
                    format!("{versions}, {version}")
                };
            }
            pins.extend(
                package
                    .patches
                    .iter()
                    .map(|(patch, digest)| (format!("patch {patch}"), digest.short())),
            );
        }
        pins
    }

    pub(super) fn provenance(&self, image: Digest) -> impl Serialize {
        let sha256 = |digest: &Digest| json!({"sha256": digest.hex()});
        let mut dependencies = Vec::from_iter(
            self.base
                .iter()
                .map(|base| json!({"name": "base", "digest": sha256(base)})),
        );
        for package in self.pinned() {
            dependencies.push(json!({"name": package.name, "uri": package.purl, "digest": package.sha256.as_ref().map_or(json!({}), sha256)}));
            dependencies.extend(
                package
                    .patches
                    .iter()
                    .map(|(patch, digest)| json!({"name": patch, "digest": sha256(digest)})),
            );
        }
        let build_definition = Definition {
            build_type: BUILD_TYPE.into(),
            external_parameters: json!({"arch": self.check.targets, "recipe": self.recipe, "version": self.version}),
            internal_parameters: self,
            resolved_dependencies: dependencies,
        };
        let run_details = json!({"builder": {"id": "urn:dunnage", "version": {"dunnage": env!("CARGO_PKG_VERSION")}}});
        Statement::new(
            image,
            SLSA,
            Provenance {
                build_definition,
                run_details,
            },
        )
    }
}
