//! Names for images, as skopeo writes them.

use std::path::{Path, PathBuf};
use std::{fmt, str::FromStr};

use dunnage_store::{Digest, Error, Result, bad_input};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Reference {
    /// `NAME:TAG`, `NAME@sha256:…` or `sha256:…` in the store.
    Local(String),
    /// `oci:DIR[:TAG]`
    Layout(PathBuf, Option<String>),
    /// `oci-archive:FILE[:TAG]`
    OciArchive(PathBuf, Option<String>),
    /// `docker-archive:FILE[:NAME:TAG]`
    DockerArchive(PathBuf, Option<String>),
    /// `docker-daemon:NAME:TAG`, or an image ID.
    Daemon(String),
    /// `docker://HOST/NAME:TAG` or `@sha256:…`, without the scheme.
    Registry(String),
    /// A root file system.
    Folder(PathBuf),
}

/// The name and tag of `NAME[:TAG]`, where the name may hold a port.
pub fn split_tag(name: &str) -> (&str, Option<&str>) {
    match name.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
        _ => (name, None),
    }
}

/// Refuses what a registry would: `[HOST/]NAME[:TAG][@DIGEST]` goes into URLs and archives as it is.
pub fn validate_name(whole: &str) -> Result<()> {
    let (named, digest) = whole
        .split_once('@')
        .map_or((whole, None), |(named, digest)| (named, Some(digest)));
    digest.map(Digest::from_str).transpose()?;
    let (name, tag) = split_tag(named);
    let made_of = |text: &str, more: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || more.contains(c))
    };
    let is_host = |first: &str| {
        first.contains(['.', ':']) && made_of(first, ".-:[]") && !first.starts_with('.')
    };
    let path = name
        .split_once('/')
        .filter(|(first, _)| is_host(first))
        .map_or(name, |(_, path)| path);
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    let is_part =
        |part: &str| made_of(part, "._-") && part.starts_with(is_edge) && part.ends_with(is_edge);
    if name.len() > 255 || !path.split('/').all(is_part) || path != path.to_lowercase() {
        return Err(bad_input!("`{name}` is not an image name")
            .hint("use lower-case letters, digits and . _ - /"));
    }
    match tag {
        Some(tag)
            if !(1..=128).contains(&tag.len())
                || !made_of(tag, "._-")
                || tag.starts_with(['.', '-']) =>
        {
            Err(bad_input!("`{tag}` is not a tag").hint("use up to 128 letters, digits and . _ -"))
        }
        _ => Ok(()),
    }
}

impl Reference {
    /// The same place from any working directory, for a path that was relative to `folder`.
    pub fn relative_to(&self, folder: &Path) -> Self {
        let mut whole = self.clone();
        if let Self::Layout(path, _)
        | Self::OciArchive(path, _)
        | Self::DockerArchive(path, _)
        | Self::Folder(path) = &mut whole
        {
            *path = folder.join(&*path);
        }
        whole
    }
}

impl Reference {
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

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let on_disk = |rest: &str| match rest.split_once(':').unwrap_or((rest, "")) {
            ("", _) => Err(bad_input!("`{text}` names no file or folder")),
            (path, tag) => Ok((
                PathBuf::from(path),
                Some(tag.to_owned()).filter(|tag| !tag.is_empty()),
            )),
        };
        let named = |name: &str| validate_name(name).map(|()| name.to_owned());
        match text.split_once(':') {
            Some(("oci", rest)) => on_disk(rest).map(|(path, tag)| Self::Layout(path, tag)),
            Some(("oci-archive", rest)) => {
                on_disk(rest).map(|(path, tag)| Self::OciArchive(path, tag))
            }
            Some(("docker-archive", rest)) => {
                on_disk(rest).map(|(path, name)| Self::DockerArchive(path, name))
            }
            Some(("docker-daemon", name)) => named(name).map(Self::Daemon),
            Some(("docker", rest)) if rest.starts_with("//") => {
                named(&rest[2..]).map(Self::Registry)
            }
            _ if Path::new(text).is_dir() => Ok(Self::Folder(text.into())),
            _ if Path::new(text).is_file() => Err(bad_input!("`{text}` is a file")
                .hint(format!("write oci-archive:{text} or docker-archive:{text}"))),
            _ if text.starts_with(['/', '.']) => Err(bad_input!("there is no folder `{text}`")),
            Some((scheme, rest)) if rest.starts_with("//") => {
                Err(bad_input!("unknown transport `{scheme}://`")
                    .hint("use docker://, docker-daemon:, docker-archive:, oci: or oci-archive:"))
            }
            _ => named(text).map(Self::Local),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (transport, path, tag) = match self {
            Self::Local(name) => return f.write_str(name),
            Self::Daemon(name) => return write!(f, "docker-daemon:{name}"),
            Self::Registry(name) => return write!(f, "docker://{name}"),
            Self::Folder(path) => return path.display().fmt(f),
            Self::Layout(path, tag) => ("oci", path, tag),
            Self::OciArchive(path, tag) => ("oci-archive", path, tag),
            Self::DockerArchive(path, name) => ("docker-archive", path, name),
        };
        write!(f, "{transport}:{}", path.display())?;
        tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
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
        assert_eq!(
            "docker:24".parse::<Reference>().unwrap(),
            Reference::Local("docker:24".into())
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
