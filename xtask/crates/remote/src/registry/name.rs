//! Which server and which repository a name means.

use std::fmt;

use dunnage_oci::ImageName;
use dunnage_store::{Context, Result, bad_input};
use oci_spec::distribution::Reference;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Name {
    /// `HOST[:PORT]`
    pub host: String,
    pub path: String,
}

impl Name {
    pub fn of(whole: &ImageName) -> Result<Self> {
        let name = whole
            .repository()
            .ok_or_else(|| bad_input!("`{whole}` names no repository"))?;
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        match name.split_once('/') {
            Some((host, path)) if is_host(host) && !is_default_registry(host) => Ok(Self {
                host: host.to_lowercase(),
                path: path.into(),
            }),
            // The library's parser starts slowly, so it is used only for the default registry.
            _ => {
                let parsed: Reference = name.parse().or_bad_input(name)?;
                Ok(Self {
                    host: parsed.resolve_registry().into(),
                    path: parsed.repository().into(),
                })
            }
        }
    }
}

/// Only the default registry has an address that differs from its name. `host` may be either.
pub(super) fn is_default_registry(host: &str) -> bool {
    let is_its_name = address_of(host) != host;
    // The address is the name with one more label in front.
    let is_its_address = host
        .split_once('.')
        .is_some_and(|(_, name)| address_of(name) == host);
    is_its_name || is_its_address
}

fn address_of(registry: &str) -> String {
    let reference = Reference::with_tag(registry.into(), String::new(), String::new());
    reference.resolve_registry().to_owned()
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.host, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Name> {
        Name::of(&text.parse()?)
    }

    #[test]
    fn tag_and_digest_are_no_part_of_a_repository() {
        let pinned = format!("Example.com:5000/a/b:v1@{}", dunnage_store::Digest::of(""));
        for (whole, name) in [
            (&*pinned, "example.com:5000/a/b"),
            ("localhost/a:1", "localhost/a"),
            ("[::1]:80/a", "[::1]:80/a"),
        ] {
            assert_eq!(parse(whole).unwrap().to_string(), name);
        }
    }

    #[test]
    fn every_spelling_of_the_default_registry_is_one_repository() {
        let short = parse("debian:12").unwrap();
        assert_eq!(short.path, "library/debian");
        assert!(is_default_registry(&short.host) && !is_default_registry("registry.example.com"));
        let named = "debian".parse::<Reference>().unwrap();
        for spelling in [
            short.to_string(),
            format!("{}/debian", short.host),
            format!("{}/debian", named.registry()),
        ] {
            assert_eq!(parse(&spelling).unwrap(), short);
        }
    }
}
