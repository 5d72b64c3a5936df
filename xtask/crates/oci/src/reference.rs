//! Names for images, as skopeo writes them.

use std::path::{Path, PathBuf};
use std::{fmt, str::FromStr};

use dunnage_store::{Digest, Error, Result, bad_input};
use serde::{Deserialize, Serialize};

use crate::ImageName;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Reference {
    /// `NAME:TAG`, `NAME@sha256:…` or `sha256:…` in the store.
    Local(ImageName),
    /// `oci:DIR[:TAG]`. Here and in an archive, a digest may stand for the tag.
    Layout(PathBuf, Option<String>),
    /// `oci-archive:FILE[:TAG]`
    OciArchive(PathBuf, Option<String>),
    /// `docker-archive:FILE[:NAME:TAG]`
    DockerArchive(PathBuf, Option<String>),
    /// `docker-daemon:NAME:TAG`, or an image ID.
    Daemon(ImageName),
    /// `docker://HOST/NAME:TAG` or `@sha256:…`, without the scheme.
    Registry(ImageName),
    /// A root file system.
    Folder(PathBuf),
}

impl Reference {
    /// A folder, or else an image in the store.
    fn without_transport(text: &str) -> Result<Self> {
        let path = Path::new(text);
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        if path.is_file() {
            let hint = format!("write oci-archive:{text} or docker-archive:{text}");
            return Err(bad_input!("`{text}` is a file").hint(hint));
        }
        if text.starts_with(['/', '.']) {
            return Err(bad_input!("there is no folder `{text}`"));
        }
        if let Some((scheme, rest)) = text.split_once(':')
            && rest.starts_with("//")
        {
            let hint = "use docker://, docker-daemon:, docker-archive:, oci: or oci-archive:";
            return Err(bad_input!("unknown transport `{scheme}://`").hint(hint));
        }
        text.parse().map(Self::Local)
    }

    /// The same place from any working directory, for a path that was relative to `folder`.
    pub fn relative_to(&self, folder: &Path) -> Self {
        let mut resolved = self.clone();
        if let Self::Layout(path, _)
        | Self::OciArchive(path, _)
        | Self::DockerArchive(path, _)
        | Self::Folder(path) = &mut resolved
        {
            *path = folder.join(&*path);
        }
        resolved
    }

    /// The name that it gives the image. The label in a layout or an archive is one only if it is
    /// `NAME:TAG`.
    pub fn name(&self) -> Option<ImageName> {
        match self {
            Self::Local(name) | Self::Daemon(name) | Self::Registry(name) => Some(name.clone()),
            _ => full_name(self.label()?),
        }
    }

    pub fn tag(&self) -> Option<String> {
        match self.name() {
            Some(name) => name.tag().map(str::to_owned),
            None => {
                let is_tag = |label: &&str| label.parse::<Digest>().is_err();
                self.label().filter(is_tag).map(str::to_owned)
            }
        }
    }

    /// The image of the same place that has `digest`. Docker and folders hold no others.
    pub fn at_digest(&self, digest: Digest) -> Self {
        let label = Some(digest.to_string());
        match self {
            Self::Local(name) => Self::Local(name.at_digest(digest)),
            Self::Registry(name) => Self::Registry(name.at_digest(digest)),
            Self::Layout(folder, _) => Self::Layout(folder.clone(), label),
            Self::OciArchive(file, _) => Self::OciArchive(file.clone(), label),
            Self::DockerArchive(file, _) => Self::DockerArchive(file.clone(), label),
            Self::Daemon(_) | Self::Folder(_) => self.clone(),
        }
    }

    /// What follows the path of a layout or an archive: a tag, or a whole name.
    fn label(&self) -> Option<&str> {
        match self {
            Self::Layout(_, label) | Self::OciArchive(_, label) | Self::DockerArchive(_, label) => {
                label.as_deref()
            }
            _ => None,
        }
    }

    /// This destination with the tag of `image`, if it has none. An archive takes the whole name.
    pub fn named_after(&self, image: &Self) -> Result<Self> {
        let tag = image.tag();
        let tag_or_default = tag.as_deref().unwrap_or(ImageName::DEFAULT_TAG);
        let label = match image.name() {
            Some(name) if name.tag().is_some() => Some(name.tagged()?),
            _ => tag.clone(),
        };
        let with_some_tag = |name: &ImageName| match (name.tag(), name.digest()) {
            (None, None) => name.with_tag(tag_or_default),
            _ => Ok(name.clone()),
        };

        Ok(match self {
            Self::Local(name) => Self::Local(with_some_tag(name)?),
            Self::Daemon(name) => Self::Daemon(with_some_tag(name)?),
            Self::Registry(name) => Self::Registry(with_some_tag(name)?),
            Self::Layout(folder, None) => Self::Layout(folder.clone(), Some(tag_or_default.into())),
            Self::OciArchive(file, None) => Self::OciArchive(file.clone(), label),
            Self::DockerArchive(file, None) => Self::DockerArchive(file.clone(), label),
            Self::DockerArchive(file, Some(name)) => {
                let name = with_some_tag(&name.parse()?)?;
                Self::DockerArchive(file.clone(), Some(name.to_string()))
            }
            labelled => labelled.clone(),
        })
    }

    /// The file or folder that it names on this machine.
    pub fn on_disk(&self) -> Option<&Path> {
        match self {
            Self::Layout(path, _)
            | Self::OciArchive(path, _)
            | Self::DockerArchive(path, _)
            | Self::Folder(path) => Some(path),
            Self::Local(_) | Self::Daemon(_) | Self::Registry(_) => None,
        }
    }
}

/// The label of an image in a layout or an archive, if that is `NAME:TAG` and not a tag alone.
pub(crate) fn full_name(label: &str) -> Option<ImageName> {
    let name: ImageName = label.parse().ok()?;
    name.tag().is_some().then_some(name)
}

/// Splits `PATH[:LABEL]`, which is the `rest` of the reference `text` after its transport.
fn path_and_label(text: &str, rest: &str) -> Result<(PathBuf, Option<String>)> {
    let (path, label) = rest.split_once(':').unwrap_or((rest, ""));
    if path.is_empty() {
        return Err(bad_input!("`{text}` names no file or folder"));
    }
    if label.is_empty() {
        return Ok((path.into(), None));
    }
    Ok((path.into(), Some(label.into())))
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((transport, rest)) = text.split_once(':') else {
            return Self::without_transport(text);
        };
        let on_disk = || path_and_label(text, rest);
        match (transport, rest.strip_prefix("//")) {
            ("oci", _) => on_disk().map(|(folder, tag)| Self::Layout(folder, tag)),
            ("oci-archive", _) => on_disk().map(|(file, tag)| Self::OciArchive(file, tag)),
            ("docker-archive", _) => on_disk().map(|(file, name)| Self::DockerArchive(file, name)),
            ("docker-daemon", _) => rest.parse().map(Self::Daemon),
            ("docker", Some(name)) => name.parse().map(Self::Registry),
            _ => Self::without_transport(text),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (transport, path, label) = match self {
            Self::Local(name) => return name.fmt(f),
            Self::Daemon(name) => return write!(f, "docker-daemon:{name}"),
            Self::Registry(name) => return write!(f, "docker://{name}"),
            Self::Folder(path) => return path.display().fmt(f),
            Self::Layout(path, tag) => ("oci", path, tag),
            Self::OciArchive(path, tag) => ("oci-archive", path, tag),
            Self::DockerArchive(path, name) => ("docker-archive", path, name),
        };
        write!(f, "{transport}:{}", path.display())?;
        if let Some(label) = label {
            write!(f, ":{label}")?;
        }
        Ok(())
    }
}

impl TryFrom<String> for Reference {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_transport_round_trips() {
        let digest = Digest::of("");
        let pinned = format!("docker://localhost:5000/a/b@{digest}");
        for text in [
            "a/b:sync-1.0_x",
            "oci:out:v1",
            "oci-archive:a.tar",
            "docker-archive:a.tar:a/b:v1",
            &pinned,
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn an_image_may_be_named_like_a_transport() {
        assert_eq!(
            "docker:24".parse::<Reference>().unwrap(),
            Reference::Local("docker:24".parse().unwrap())
        );
    }

    #[test]
    fn a_name_cannot_change_the_url_that_it_goes_into() {
        for name in [
            "example.com/a/../b:1",
            "example.com/a?x=1",
            "example.com/A",
            "a:b c",
            "a@sha256:1",
            "u@h/a",
            "",
        ] {
            assert!(
                format!("docker://{name}").parse::<Reference>().is_err(),
                "{name}"
            );
        }
    }
}
