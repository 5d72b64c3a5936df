//! An image's recipe together with those of its payloads.

use std::collections::BTreeMap;
use std::path::Path;

use dunnage_inspect::{CheckOptions, Dlopen, Target};
use dunnage_store::{Result, bad_input};

use crate::{ImageRecipe, Parsed, PayloadRecipe, StepRecipe, accept, read_toml, validate};

pub struct Recipe {
    /// The name of the file in `images/`, without `.toml`.
    pub name: String,
    pub image: Parsed<ImageRecipe>,
    /// In layer order, so the front is last.
    pub payloads: Vec<(String, Parsed<PayloadRecipe>)>,
}

impl Recipe {
    pub fn load(root: &Path, name: &str) -> Result<Self> {
        let image: Parsed<ImageRecipe> = read_toml(root, &format!("images/{name}.toml"))?;
        let image_file = &image.file;
        image.validate(image_file)?;
        if image.platform.is_some() && image.base()?.is_some() {
            let error = bad_input!("{image_file}: an image has the platform of its base");
            return Err(error.hint("use `lock --platform`"));
        }

        let mut payloads: Vec<(String, _)> = Vec::new();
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
            payloads.push((payload.clone(), read_toml(root, &file)?));
        }
        Ok(Self {
            name: name.into(),
            image,
            payloads,
        })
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
