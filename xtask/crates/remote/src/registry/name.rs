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
            // The library knows the default registry's rules, but is too slow to start to be asked about every name.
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

/// The default registry is the only one whose address is not its name, but one label longer.
pub(super) fn is_default_registry(host: &str) -> bool {
    let address = |name: &str| {
        Reference::with_tag(name.into(), String::new(), String::new())
            .resolve_registry()
            .to_owned()
    };
    address(host) != host
        || host
            .split_once('.')
            .is_some_and(|(_, name)| address(name) == host)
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
