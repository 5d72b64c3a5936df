//! A folder with `images/` in it.

use std::path::{Path, PathBuf};

use dunnage_store::{Context, Result, bad_input};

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
        let files = std::fs::read_dir(self.root.join("images"))
            .into_iter()
            .flatten()
            .flatten();
        let names = files
            .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()));
        let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
        names.sort();
        names
    }

    /// The recipe of that name or, without one, the only recipe or the default.
    pub fn recipe(&self, name: Option<&str>) -> Result<Recipe> {
        let names = self.recipe_names();
        let choices = format!("name one of: {}", names.join(", "));
        match (
            name.map(|name| name.trim_start_matches("images/").trim_end_matches(".toml")),
            &names[..],
        ) {
            (_, []) => Err(bad_input!("{} has no images/*.toml", self.root.display())
                .hint("`dunnage init` writes one")),
            (Some(name), _) if names.iter().any(|known| known == name) => {
                Recipe::load(&self.root, name)
            }
            (Some(name), _) => Err(bad_input!("there is no images/{name}.toml").hint(choices)),
            (None, [only]) => Recipe::load(&self.root, only),
            (None, _) => {
                let mut defaults = Vec::new();
                for name in &names {
                    let image =
                        read_toml::<ImageRecipe>(&self.root, &format!("images/{name}.toml"))?;
                    defaults.extend(image.default.then_some(name));
                }
                match defaults[..] {
                    [only] => Recipe::load(&self.root, only),
                    _ => Err(
                        bad_input!("{} of the recipes say `default = true`", defaults.len())
                            .hint(choices),
                    ),
                }
            }
        }
    }

    /// The name in a tree of the project for a path on the host.
    pub fn name_of(&self, path: &Path) -> Result<String> {
        let inside = path.strip_prefix(&self.root).map_err(|_| {
            bad_input!("{} is outside the project", path.display())
                .hint("put images/ in a folder that holds it too")
        })?;
        dunnage_store::path::normalize(&inside.to_string_lossy())
    }
}
