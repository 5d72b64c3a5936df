//! Recipes as people write them. The doc comments on their fields become the JSON Schema's descriptions.

mod image;
mod payload;
pub mod pins;
mod project;
mod service;
mod steps;

use std::collections::BTreeMap;
use std::path::Path;

use dunnage_inspect::{CheckOptions, Dlopen, Target};
use dunnage_store::{Context, Digest, Result, bad_input};
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};

pub use image::{Adopt, ImageRecipe, RunConfig};
pub use payload::{DlopenRule, Files, PayloadRecipe};
pub use project::Project;
pub use service::{Probe, Service, Smoke, SmokeCommand};
pub use steps::Table;
pub use steps::{Cargo, Command, Conda, Dockerfile, Go, Kernels, Source, StepRecipe};

const MAX_FILE: u64 = 4 << 20;

/// An image's recipe with those of its payloads.
pub struct Recipe {
    /// The name of the file in `images/`, without `.toml`.
    pub name: String,
    pub image: Parsed<ImageRecipe>,
    /// In layer order, so the front is last.
    pub payloads: Vec<(String, Parsed<PayloadRecipe>)>,
}

/// A file both typed and as written. Digests are taken of what was written, so that a key which a later release adds
/// does not make a gated recipe look changed.
pub struct Parsed<T> {
    pub file: String,
    pub typed: T,
    pub written: serde_json::Value,
}

impl<T> std::ops::Deref for Parsed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.typed
    }
}

pub fn digest_of(written: &serde_json::Value) -> Digest {
    Digest::of(dunnage_oci::canonical_json(written))
}

/// Reads `file` of the project. Line ends are made alike first, or a script would differ between checkouts.
pub fn read_toml<T: DeserializeOwned>(root: &Path, file: &str) -> Result<Parsed<T>> {
    let path = root.join(file);
    if std::fs::metadata(&path).or_bad_input(file)?.len() > MAX_FILE {
        return Err(bad_input!("{file} is over the limit of {MAX_FILE} bytes"));
    }
    let text = std::fs::read_to_string(&path)
        .or_bad_input(file)?
        .replace("\r\n", "\n");
    let typed = toml::from_str(&text).or_bad_input(file)?;
    Ok(Parsed {
        file: file.into(),
        typed,
        written: toml::from_str(&text).or_bad_input(file)?,
    })
}

impl Recipe {
    pub fn load(root: &Path, name: &str) -> Result<Self> {
        let image: Parsed<ImageRecipe> = read_toml(root, &format!("images/{name}.toml"))?;
        image
            .config
            .validate()
            .map_err(|error| error.within(format_args!("{} [config]", image.file)))?;
        if image.platform.is_some() && image.base()?.is_some() {
            return Err(
                bad_input!("{}: an image has the platform of its base", image.file)
                    .hint("use `lock --platform`"),
            );
        }
        let mut payloads: Vec<(String, _)> = Vec::new();
        let natives = image
            .payloads
            .iter()
            .filter(|payload| Some(*payload) != image.front.as_ref());
        for payload in natives.chain(&image.front) {
            let file = format!("payloads/{payload}.toml");
            if payloads.iter().any(|(earlier, _)| earlier == payload) {
                return Err(bad_input!(
                    "{}: the payload `{payload}` is listed twice",
                    image.file
                ));
            }
            if !root.join(&file).exists() {
                return Err(bad_input!("{}: there is no {file}", image.file)
                    .hint("write it, or correct the name"));
            }
            payloads.push((payload.clone(), read_toml(root, &file)?));
        }
        Ok(Self {
            name: name.into(),
            image,
            payloads,
        })
    }

    /// What the payloads declare for `targets`.
    pub fn declared(&self, targets: &[Target]) -> CheckOptions {
        let mut options = CheckOptions {
            targets: targets.into(),
            ..CheckOptions::default()
        };
        for (_, payload) in self
            .payloads
            .iter()
            .filter(|(_, payload)| payload.arch.any_of(targets))
        {
            options
                .library_path
                .extend(payload.library_path.iter().cloned());
            options
                .host_libraries
                .extend(payload.host_libraries.iter().cloned());
            let opened = payload
                .dlopen
                .iter()
                .filter(|rule| rule.arch.any_of(targets));
            options.dlopen.extend(opened.map(|rule| Dlopen {
                by: rule.by.clone(),
                library: rule.library.clone(),
                symbols: rule.symbols.clone(),
            }));
        }
        options
    }

    pub fn is_front(&self, payload: &str) -> bool {
        self.image.front.as_deref() == Some(payload)
    }

    /// Every step of every payload. Any payload may use any of them.
    pub fn steps(&self) -> Result<BTreeMap<&str, StepRecipe<'_>>> {
        let mut steps: BTreeMap<&str, StepRecipe> = BTreeMap::new();
        for step in self
            .payloads
            .iter()
            .flat_map(|(_, payload)| StepRecipe::all_in(payload))
        {
            if step.name.is_empty()
                || !step
                    .name
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            {
                return Err(
                    bad_input!("{}: `{}` is not a step name", step.file, step.name)
                        .hint("use letters, digits, - and _"),
                );
            }
            if let Some(other) = steps.get(step.name) {
                return Err(bad_input!(
                    "two steps are named `{}`, in {} and {}",
                    step.name,
                    other.file,
                    step.file
                ));
            }
            steps.insert(step.name, step);
        }
        Ok(steps)
    }
}

/// The architectures that something is for, such as `["sm_*", "gfx1151"]`. Left out, it is for all.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>")]
pub struct Arches(Vec<String>);

impl TryFrom<Vec<String>> for Arches {
    type Error = dunnage_store::Error;

    fn try_from(patterns: Vec<String>) -> Result<Self> {
        let normalize = |pattern: &String| match pattern.trim().to_lowercase() {
            family
                if family.ends_with('*')
                    && (family.starts_with("sm_") || family.starts_with("gfx")) =>
            {
                Ok(family)
            }
            one => one.parse::<Target>().map(|target| target.to_string()),
        };
        patterns
            .iter()
            .map(normalize)
            .collect::<Result<_>>()
            .map(Self)
    }
}

impl Arches {
    /// Those of `targets` that it is for.
    pub fn select(&self, targets: &[Target]) -> Vec<Target> {
        let is_for = |name: String| {
            let fits = |pattern: &String| {
                pattern
                    .strip_suffix('*')
                    .map_or(*pattern == name, |start| name.starts_with(start))
            };
            self.0.is_empty() || self.0.iter().any(fits)
        };
        targets
            .iter()
            .copied()
            .filter(|target| is_for(target.to_string()))
            .collect()
    }

    pub fn any_of(&self, targets: &[Target]) -> bool {
        self.0.is_empty() || !self.select(targets).is_empty()
    }
}

/// The JSON Schemas of the files in `images/` and in `payloads/`.
pub fn schemas() -> [serde_json::Value; 2] {
    [
        schemars::schema_for!(ImageRecipe),
        schemars::schema_for!(PayloadRecipe),
    ]
    .map(|schema| schema.to_value())
}
