//! Image names: `[HOST/]NAME[:TAG][@DIGEST]`, or a digest alone.

use std::fmt;
use std::str::FromStr;

use dunnage_store::{Digest, Error, Result, bad_input};

const MAX_REPOSITORY: usize = 255;
const MAX_TAG: usize = 128;

/// A name that a registry would take, so its parts can go into URLs and archives as they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageName {
    /// Only a digest that stands alone has none.
    repository: Option<String>,
    tag: Option<String>,
    digest: Option<Digest>,
}

impl ImageName {
    /// What a name with no tag stands for.
    pub const DEFAULT_TAG: &str = "latest";

    /// `[HOST/]NAME`
    pub fn repository(&self) -> Option<&str> {
        self.repository.as_deref()
    }

    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn tag_or_default(&self) -> &str {
        self.tag().unwrap_or(Self::DEFAULT_TAG)
    }

    pub fn digest(&self) -> Option<Digest> {
        self.digest
    }

    /// `NAME:TAG`, with the default tag if it has none.
    pub fn tagged(&self) -> Result<String> {
        match self.repository() {
            Some(repository) => Ok(format!("{repository}:{}", self.tag_or_default())),
            None => Err(bad_input!("`{self}` is a digest").hint("write NAME:TAG")),
        }
    }

    /// With the default registry and namespace spelt out, which is how containerd keeps names.
    pub fn in_full(&self) -> String {
        let written = self.to_string();
        match written.parse::<oci_spec::distribution::Reference>() {
            Ok(reference) => reference.whole(),
            // It has a host, of a form that the library does not know.
            Err(_) => written,
        }
    }

    pub fn with_tag(&self, tag: &str) -> Result<Self> {
        validate_tag(tag)?;
        Ok(Self {
            tag: Some(tag.into()),
            ..self.clone()
        })
    }

    /// The image of this repository that has `digest`, whatever its tag.
    pub fn at_digest(&self, digest: Digest) -> Self {
        Self {
            repository: self.repository.clone(),
            tag: None,
            digest: Some(digest),
        }
    }
}

impl From<Digest> for ImageName {
    fn from(digest: Digest) -> Self {
        Self {
            repository: None,
            tag: None,
            digest: Some(digest),
        }
    }
}

impl FromStr for ImageName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Ok(digest) = text.parse::<Digest>() {
            return Ok(digest.into());
        }
        let (named, digest) = match text.split_once('@') {
            Some((named, digest)) => (named, Some(digest.parse()?)),
            None => (text, None),
        };
        // A colon before a slash is that of a port.
        let (repository, tag) = match named.rsplit_once(':') {
            Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
            _ => (named, None),
        };

        validate_repository(repository)?;
        if let Some(tag) = tag {
            validate_tag(tag)?;
        }
        Ok(Self {
            repository: Some(repository.into()),
            tag: tag.map(str::to_owned),
            digest,
        })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.repository().unwrap_or_default())?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        match (&self.repository, self.digest) {
            (Some(_), Some(digest)) => write!(f, "@{digest}"),
            (None, Some(digest)) => write!(f, "{digest}"),
            (_, None) => Ok(()),
        }
    }
}

/// Whether `text` holds only letters, digits and the given `punctuation`.
fn is_made_of(text: &str, punctuation: &str) -> bool {
    text.chars()
        .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn is_host(text: &str) -> bool {
    text.contains(['.', ':']) && is_made_of(text, ".-:[]") && !text.starts_with('.')
}

fn is_path_component(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    is_made_of(text, "._-")
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text == text.to_lowercase()
}

fn validate_repository(repository: &str) -> Result<()> {
    let path = match repository.split_once('/') {
        Some((first, path)) if is_host(first) => path,
        _ => repository,
    };
    if repository.len() <= MAX_REPOSITORY && path.split('/').all(is_path_component) {
        return Ok(());
    }
    Err(bad_input!("`{repository}` is not an image name")
        .hint("use lower-case letters, digits and . _ - /"))
}

pub fn validate_tag(tag: &str) -> Result<()> {
    let fits = (1..=MAX_TAG).contains(&tag.len());
    if fits && is_made_of(tag, "._-") && !tag.starts_with(['.', '-']) {
        return Ok(());
    }
    Err(bad_input!("`{tag}` is not a tag").hint("use up to 128 letters, digits and . _ -"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_cut_into_its_parts_and_printed_as_written() {
        let digest = Digest::of("");
        let both = format!("h:1/a:v1@{digest}");
        let alone = digest.to_string();
        for (text, repository, tag, digest) in [
            ("h:5000/a/b", Some("h:5000/a/b"), None, None),
            ("a:v1", Some("a"), Some("v1"), None),
            (&both, Some("h:1/a"), Some("v1"), Some(digest)),
            (&alone, None, None, Some(digest)),
        ] {
            let name: ImageName = text.parse().unwrap();
            assert_eq!(name.repository(), repository);
            assert_eq!(name.tag(), tag);
            assert_eq!(name.digest(), digest);
            assert_eq!(name.to_string(), text);
        }
    }
}
