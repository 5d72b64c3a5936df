//! Which stamps a version names. `gate` and `matrix` both go by this.

use dunnage_assemble::stamp::{is_shared, without_v};

/// A version names the stamp that it is, and that of a clean build at the tag that it is:
/// `TAG-0-gHASH`. It never names a stamp that several trees share.
pub(crate) fn names_version(version: &str, stamp: &str) -> bool {
    let Some(rest) = without_v(stamp).strip_prefix(without_v(version)) else {
        return false;
    };
    let is_hash = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit());
    let is_at_tag = rest.strip_prefix("-0-g").is_some_and(is_hash);
    (rest.is_empty() || is_at_tag) && !is_shared(stamp)
}

/// What `matrix --version` asks for. With none, any version will do.
pub(crate) struct WantedVersions<'a>(pub &'a [String]);

impl WantedVersions<'_> {
    pub fn admits(&self, stamp: Option<&str>) -> bool {
        match stamp {
            _ if self.0.is_empty() => true,
            Some(stamp) => self.names(stamp) || self.pattern_for(stamp).is_some(),
            None => false,
        }
    }

    /// The `PREFIX*` without which a stamp would have been left out.
    pub fn pattern_for(&self, stamp: &str) -> Option<&str> {
        if self.names(stamp) {
            return None;
        }
        self.0.iter().map(String::as_str).find(|pattern| {
            let prefix = pattern.strip_suffix('*');
            prefix.is_some_and(|prefix| without_v(stamp).starts_with(without_v(prefix)))
        })
    }

    fn names(&self, stamp: &str) -> bool {
        self.0.iter().any(|version| names_version(version, stamp))
    }
}
