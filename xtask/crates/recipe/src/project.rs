//! A folder with `images/` in it.

use std::fs;
use std::path::{Path, PathBuf};

use dunnage_inspect::Target;
use dunnage_oci::Platform;
use dunnage_store::{Context, Result, bad_input, path};

use crate::pins::Pins;
use crate::{ImageRecipe, Recipe, read_toml};

#[derive(Clone, Debug)]
pub struct Project {
    root: PathBuf,
}

impl Project {
    /// The project that is `folder`, whether or not it has recipes yet.
    pub fn at(folder: &Path) -> Result<Self> {
        Ok(Self {
            root: folder.canonicalize().or_bad_input(folder.display())?,
        })
    }

    /// The nearest folder at or above `start` that has a recipe.
    pub fn around(start: &Path) -> Option<Self> {
        let start = Self::at(start).ok()?.root;
        start
            .ancestors()
            .map(|root| Self { root: root.into() })
            .find(|project| !project.recipe_names().is_empty())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn recipe_names(&self) -> Vec<String> {
        let Ok(files) = fs::read_dir(self.root.join("images")) else {
            return Vec::new();
        };
        let mut names = Vec::new();
        for file in files.flatten() {
            let file = file.file_name();
            if let Some(name) = file.to_str().and_then(|file| file.strip_suffix(".toml"))
                && !name.starts_with('.')
            {
                names.push(name.to_owned());
            }
        }
        names.sort();
        names
    }

    /// The recipe of that name or, without one, the only recipe or the default.
    pub fn recipe(&self, name: Option<&str>) -> Result<Recipe> {
        let names = self.recipe_names();
        if names.is_empty() {
            let error = bad_input!("{} has no images/*.toml", self.root.display());
            return Err(error.hint("`dunnage init` writes one"));
        }
        let name = match name {
            Some(name) => name.trim_start_matches("images/").trim_end_matches(".toml"),
            None => self.default_among(&names)?,
        };
        if !names.iter().any(|known| known == name) {
            return Err(bad_input!("there is no images/{name}.toml").hint(choices(&names)));
        }
        Recipe::load(&self.root, name)
    }

    /// [`Project::recipe`], for the platform that a build of `targets` will have.
    pub fn recipe_to_build(
        &self,
        name: Option<&str>,
        targets: &[Target],
        wanted: Option<&Platform>,
    ) -> Result<Recipe> {
        let recipe = self.recipe(name)?;
        let fixed = match targets == [Target::Metal] {
            true => Some(Platform::new("darwin", "arm64")),
            false => recipe.platform.clone(),
        };
        let platform = match (fixed, wanted) {
            (Some(fixed), Some(wanted)) if !fixed.serves(wanted) => {
                let error = bad_input!("the recipe makes an image for {fixed}, not {wanted}");
                return Err(error.hint("`--arch metal` and a recipe's `platform` each fix it"));
            }
            (Some(fixed), _) => Some(fixed),
            (None, Some(wanted)) if wanted.os != "linux" => {
                let error = bad_input!("an image is built for Linux, not {wanted}");
                return Err(error.hint("for macOS, use --arch metal"));
            }
            (None, Some(wanted)) => Some(wanted.clone()),
            (None, None) => Pins::load(self)?.default_platform()?,
        };
        Ok(recipe.for_platform(platform.as_ref()))
    }

    fn default_among<'a>(&self, names: &'a [String]) -> Result<&'a str> {
        if let [only] = names {
            return Ok(only);
        }
        let mut defaults = Vec::new();
        for name in names {
            if read_toml::<ImageRecipe>(&self.root, &format!("images/{name}.toml"))?.default {
                defaults.push(name);
            }
        }
        if let [only] = defaults[..] {
            return Ok(only);
        }
        let error = bad_input!("{} of the recipes say `default = true`", defaults.len());
        Err(error.hint(choices(names)))
    }

    /// The name that a path of the host has in a tree of the project.
    pub fn name_of(&self, at: &Path) -> Result<String> {
        let inside = at.strip_prefix(&self.root).map_err(|_| {
            bad_input!("{} is outside the project", at.display())
                .hint("put images/ in a folder that holds it too")
        })?;
        path::normalize(&inside.to_string_lossy())
    }
}

fn choices(names: &[String]) -> String {
    format!("name one of: {}", names.join(", "))
}
