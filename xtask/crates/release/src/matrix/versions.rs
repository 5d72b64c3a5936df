//! Which stamps `--version` admits.

/// With none, any version will do.
pub(super) struct Wanted<'a>(pub &'a [String]);

impl Wanted<'_> {
    pub fn admits(&self, stamp: Option<&str>) -> bool {
        self.0.is_empty()
            || stamp.is_some_and(|stamp| self.names(stamp) || self.pattern_for(stamp).is_some())
    }

    /// The `PREFIX*` without which a stamp would have been left out.
    pub fn pattern_for(&self, stamp: &str) -> Option<&str> {
        let covers = |pattern: &&String| {
            pattern
                .strip_suffix('*')
                .is_some_and(|prefix| plain(stamp).starts_with(plain(prefix)))
        };
        self.0
            .iter()
            .find(covers)
            .filter(|_| !self.names(stamp))
            .map(String::as_str)
    }

    /// A version names the stamp that it is, and the stamp of a clean build at the tag that it is: `TAG-0-gHASH`.
    fn names(&self, stamp: &str) -> bool {
        let is_hash = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit());
        let is_at_tag =
            |rest: &str| rest.is_empty() || rest.strip_prefix("-0-g").is_some_and(is_hash);
        self.0.iter().any(|version| {
            plain(stamp)
                .strip_prefix(plain(version))
                .is_some_and(is_at_tag)
        })
    }
}

fn plain(version: &str) -> &str {
    version.strip_prefix('v').unwrap_or(version)
}
