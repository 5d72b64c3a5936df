//! What a user asks to have built.

use std::path::PathBuf;

use dunnage_inspect::Target;
use dunnage_oci::{ImageName, Platform};
use dunnage_recipe::{Project, Recipe};
use dunnage_store::{Result, bad_input};

use crate::stamp::Stamp;
use crate::{InstallScope, KeyFile};

const DEFAULT_TAG: &str = "{version}-{arch}";

/// One image to build.
#[derive(Clone, Copy)]
pub struct BuildRequest<'a> {
    pub project: &'a Project,
    pub recipe: &'a Recipe,
    pub targets: &'a [Target],
    pub stamp: &'a Stamp,
}

/// What the caller will do with the image. A build that could not serve that stops early.
#[derive(Default)]
pub struct Delivery<'a> {
    /// The files and folders that it will be written to.
    pub outputs: Vec<PathBuf>,
    pub signing_key: Option<&'a KeyFile>,
    /// What the image must be for, if that was chosen.
    pub platform: Option<&'a Platform>,
    /// The part that becomes a native install.
    pub install: Option<&'a InstallScope>,
}

impl Delivery<'_> {
    pub(crate) fn require_platform(&self, made: &Platform) -> Result<()> {
        let Some(wanted) = self.platform.filter(|wanted| !made.serves(wanted)) else {
            return Ok(());
        };
        let error = bad_input!("the pinned base is for {made}, not {wanted}");
        Err(error.hint("`dunnage lock --platform A,B` pins a base for each platform"))
    }
}

impl BuildRequest<'_> {
    /// `NAME:TAG` in the store.
    pub fn name(&self) -> Result<ImageName> {
        let image = &self.recipe.image;
        let pattern = image.tag.as_deref().unwrap_or(DEFAULT_TAG);
        let tag = expand(pattern, &self.stamp.version, self.targets);
        let name = format!("{}:{tag}", image.name).parse::<ImageName>();
        name.map_err(|error| error.within(&image.file))
    }

    /// The platform of an image that has no base.
    pub(crate) fn platform(&self) -> Result<Platform> {
        if self.targets.contains(&Target::Metal) && self.targets.len() > 1 {
            let error = bad_input!("`metal` is for macOS, so it cannot share an image");
            return Err(error.hint("build it by itself"));
        }
        Ok(self.recipe.platform_or_default())
    }
}

/// Fills in `{version}` and `{arch}`, in a form that a tag or a file name can hold.
pub fn expand(text: &str, version: &str, targets: &[Target]) -> String {
    let names: Vec<_> = targets.iter().map(Target::to_string).collect();
    text.replace("{version}", &version.replace(['+', '/'], "_"))
        .replace("{arch}", &names.join("-"))
}
