//! `[[files]]`

use dunnage_store::{Result, bad_input, path};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Arches, Owner, Platforms};

/// Puts something into the payload. With only `to`, that is an empty folder.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Files {
    /// The step whose output `from` is in. The default is the project.
    pub step: Option<String>,
    /// A file, a folder or a pattern such as `lib/*.so*`.
    /// For a step, the default is all of its output.
    pub from: Option<String>,
    /// The path in the image. A file goes inside it if it ends with `/`.
    pub to: String,
    /// Patterns, relative to `from`, for what is left out.
    #[serde(default)]
    pub exclude: Vec<String>,
    /// What to do with files that git ignores. Without this, they stop the build.
    pub ignored: Option<Ignored>,
    /// Puts the library `from` into the folder `to`, with its links and
    /// with the libraries that it needs from the same place.
    #[serde(default)]
    pub closure: bool,
    /// Leaves out the rocBLAS and hipBLASLt data of other architectures.
    #[serde(default)]
    pub prune: bool,
    /// Makes `to` a symbolic link to this.
    pub link: Option<String>,
    /// For the files, or for the empty folder, such as `0o1777`.
    /// The default is `0o644` or `0o755`.
    pub mode: Option<u32>,
    /// `USER` or `USER:GROUP`, each a number or a name that the image has. The default is `0:0`.
    pub owner: Option<Owner>,
    /// Where its files go. By default, those of packages go into layers that follow the packages.
    pub layer: Option<Layering>,
    #[serde(default)]
    pub arch: Arches,
    #[serde(default)]
    pub platforms: Platforms,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ignored {
    Take,
    Leave,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Layering {
    /// With the payload's files that are of no package.
    Shared,
    /// The one file is a layer of its own, which is not compressed and may be of any size.
    Uncompressed,
}

impl Files {
    /// Refuses what is wrong whatever the project and the steps hold.
    pub fn validate(&self) -> Result<()> {
        if self.mode.is_some_and(|mode| !is_plausible_mode(mode)) {
            return Err(bad_input!("`mode` is octal, as in 0o755"));
        }
        let takes_files = self.from.is_some() || self.step.is_some();
        if self.layer.is_some() && !takes_files {
            return Err(bad_input!("`layer` needs `from` or `step`"));
        }
        match self.link.as_deref() {
            Some("") => return Err(bad_input!("`link` is empty")),
            Some(_) if takes_files => {
                return Err(bad_input!("`link` goes with neither `from` nor `step`"));
            }
            _ => {}
        }

        match self.from.as_deref() {
            Some(from) if from.trim().is_empty() => {
                return Err(bad_input!("`from` is empty").hint("for everything, write \".\""));
            }
            Some(from) if from.starts_with('/') && self.step.is_none() => {
                let error = bad_input!("`from` is absolute, but names a path in the project");
                return Err(error.hint(
                    "drop the first /; for a file of the host, make a link to it in the project",
                ));
            }
            _ => {}
        }
        self.validate_to(takes_files)
    }

    fn validate_to(&self, takes_files: bool) -> Result<()> {
        let to = path::normalize(&self.to)?;
        if self.to.trim().is_empty() || to == "/" && !takes_files {
            return Err(bad_input!("`to` must name something inside the image"));
        }
        if to.contains('\0') || path::names(&to).any(|name| name.starts_with(".wh.")) {
            return Err(bad_input!(
                "no name in `to` may hold a NUL, or begin with `.wh.`"
            ));
        }
        Ok(())
    }
}

/// The owner can read, and nobody else can do what the owner cannot. A mode that was written in
/// decimal by mistake seldom comes out so.
fn is_plausible_mode(mode: u32) -> bool {
    let of_owner = (mode >> 6) & 0o7;
    let of_others = (mode >> 3 | mode) & 0o7;
    mode <= 0o7777 && of_owner & 0o4 != 0 && of_others & !of_owner == 0
}
