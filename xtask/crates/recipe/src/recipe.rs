//! An image's recipe together with those of its payloads.

use std::collections::BTreeMap;
use std::path::Path;

use dunnage_inspect::{Arch, CheckOptions, Dlopen, Target};
use dunnage_oci::Platform;
use dunnage_store::{Error, Result, bad_input};
use serde_json::Map;

use crate::{
    ImageRecipe, Parsed, PayloadRecipe, Processor, StepRecipe, accept, read_toml, validate,
};

pub struct Recipe {
    /// The name of the file in `images/`, without `.toml`.
    pub name: String,
    pub image: Parsed<ImageRecipe>,
    /// In layer order, so the front is last.
    pub payloads: Vec<(String, Parsed<PayloadRecipe>)>,
    /// `None` if nothing has chosen one. The image is then for its base's, or for linux/amd64.
    pub platform: Option<Platform>,
    /// Whether it would be planned in another way for another platform.
    varies_by_platform: bool,
    /// What the build was asked for, if that names more than plain targets.
    pub arches: Vec<Arch>,
}

/// An empty file is valid TOML. But a failed save leaves one, and the image would lack the payload.
fn read_payload(root: &Path, file: &str) -> Result<Parsed<PayloadRecipe>> {
    let payload: Parsed<PayloadRecipe> = read_toml(root, file)?;
    if payload.written.as_object().is_some_and(Map::is_empty) {
        let error = bad_input!("{file} is empty");
        return Err(error.hint("restore it, or take the payload out of the image's recipe"));
    }
    Ok(payload)
}

impl Recipe {
    pub fn load(root: &Path, name: &str) -> Result<Self> {
        let image: Parsed<ImageRecipe> = read_toml(root, &format!("images/{name}.toml"))?;
        let image_file = &image.file;
        image.validate(image_file)?;
        let platform = image.platform.as_deref().map(str::parse).transpose();
        let platform = platform.map_err(|error: Error| error.within(image_file))?;

        let mut payloads: Vec<(String, Parsed<PayloadRecipe>)> = Vec::new();
        for payload in image.payloads_in_layer_order() {
            if payloads.iter().any(|(earlier, _)| earlier == payload) {
                return Err(bad_input!(
                    "{image_file}: the payload `{payload}` is listed twice"
                ));
            }
            let file = format!("payloads/{payload}.toml");
            if !root.join(&file).exists() {
                let error = bad_input!("{image_file}: there is no {file}");
                return Err(error.hint("write it, or correct the name"));
            }
            payloads.push((payload.clone(), read_payload(root, &file)?));
        }
        Ok(Self {
            name: name.into(),
            image,
            varies_by_platform: payloads.iter().any(|(_, it)| it.varies_by_platform()),
            payloads,
            platform,
            arches: Vec::new(),
        })
    }

    pub fn for_arches(mut self, arches: &[Arch]) -> Self {
        if !arches.iter().all(|arch| arch.is_plain()) {
            self.arches = arches.into();
        }
        self
    }

    /// Leaves out the payloads and rules of other platforms. `None` keeps the recipe's own.
    pub fn for_platform(mut self, platform: Option<&Platform>) -> Self {
        self.platform = platform.cloned().or(self.platform);
        let platform = self.platform_or_default();
        self.payloads
            .retain(|(_, payload)| payload.platforms.include(&platform));
        for (_, payload) in &mut self.payloads {
            let rules = &mut payload.typed.files;
            rules.retain(|rule| rule.platforms.include(&platform));
        }
        self
    }

    pub fn platform_or_default(&self) -> Platform {
        self.platform.clone().unwrap_or_else(Platform::usual)
    }

    /// With no platform chosen, a recipe is planned for linux/amd64 before its base is opened.
    pub fn require_planned_for(&self, base: &Platform) -> Result<()> {
        let planned = self.platform_or_default().without_variant();
        if !self.varies_by_platform || base.without_variant() == planned {
            return Ok(());
        }
        let error = bad_input!("the base is for {base}, and the payloads would be for {planned}");
        Err(error.hint(format!(
            "run `dunnage lock --platform {base}`, and commit the lock file"
        )))
    }

    pub fn processor(&self) -> Processor {
        Processor::of(&self.platform_or_default())
    }

    /// What the recipes declare for `targets`.
    pub fn declared(&self, targets: &[Target]) -> CheckOptions {
        let mut options = CheckOptions {
            targets: targets.into(),
            accept: accept::for_targets(&self.image.accept, targets),
            ..CheckOptions::default()
        };
        for (_, payload) in &self.payloads {
            if !payload.arch.any_of(targets) {
                continue;
            }
            options.library_path.extend(payload.library_path.clone());
            options
                .host_libraries
                .extend(payload.host_libraries.clone());
            for rule in &payload.dlopen {
                if rule.arch.any_of(targets) {
                    options.dlopen.push(Dlopen {
                        by: rule.by.clone(),
                        library: rule.library.clone(),
                        symbols: rule.symbols.clone(),
                    });
                }
            }
        }
        options
    }

    pub fn is_front(&self, payload: &str) -> bool {
        self.image.front.as_deref() == Some(payload)
    }

    /// Every step of every payload, by name, once all are checked. Any payload may use any of them.
    pub fn steps(&self) -> Result<BTreeMap<&str, StepRecipe<'_>>> {
        let mut steps = BTreeMap::new();
        for (_, payload) in &self.payloads {
            for step in StepRecipe::all_in(payload) {
                let StepRecipe { file, name, .. } = step;
                if !is_step_name(name) {
                    let error = bad_input!("{file}: `{name}` is not a step name");
                    return Err(error.hint("use letters, digits, - and _"));
                }
                if let Some(other) = steps.insert(name, step) {
                    return Err(bad_input!(
                        "two steps are named `{name}`, in {} and {file}",
                        other.file
                    ));
                }
            }
        }
        validate::steps(&steps)?;
        Ok(steps)
    }
}

fn is_step_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    !name.is_empty() && name.chars().all(is_allowed)
}
