//! `swap --binary [PLATFORM=]FILE`

use std::path::{Path, PathBuf};
use std::str::FromStr;

use dunnage_oci::{Opened, Platform};
use dunnage_store::{Error, Result, bad_input};

const HINT: &str = "give --binary PLATFORM=FILE for each image, or choose one with --platform";

/// A front that was built elsewhere.
#[derive(Clone)]
pub struct Binary {
    /// Needed where an index is swapped.
    pub platform: Option<Platform>,
    pub file: PathBuf,
}

impl FromStr for Binary {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let names_a_platform = text.starts_with("linux/") || text.starts_with("darwin/");
        Ok(match text.split_once('=').filter(|_| names_a_platform) {
            Some((platform, file)) => Self {
                platform: Some(platform.parse()?),
                file: file.into(),
            },
            None => Self {
                platform: None,
                file: text.into(),
            },
        })
    }
}

impl Binary {
    /// The file for each of the `images`. Either each has one, or none is given.
    pub(super) fn for_each<'a>(
        given: &'a [Self],
        images: &[Opened],
    ) -> Result<Vec<Option<&'a Path>>> {
        if given.is_empty() {
            return Ok(vec![None; images.len()]);
        }
        if given.len() > images.len() {
            return Err(
                bad_input!("--binary is given more often than there are images").hint(HINT),
            );
        }

        let mut files = Vec::new();
        for Opened { image, .. } in images {
            let platform = image.platform();
            let fits = |binary: &&Self| match &binary.platform {
                Some(named) => named == platform || *named == platform.without_variant(),
                None => images.len() == 1,
            };
            let Some(binary) = given.iter().find(fits) else {
                return Err(bad_input!("no --binary is for {platform}").hint(HINT));
            };
            files.push(Some(binary.file.as_path()));
        }
        Ok(files)
    }
}
