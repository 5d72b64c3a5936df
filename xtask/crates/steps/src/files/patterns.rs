//! Paths with wildcards.

use dunnage_store::{Context, Result, path};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

/// Patterns for paths below some folder. A path matches if it or a folder above it does.
pub struct Patterns(GlobSet);

impl Patterns {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            let glob = GlobBuilder::new(&path::normalize(pattern)?)
                .literal_separator(true)
                .build();
            set.add(glob.or_bad_input("bad pattern")?);
        }
        Ok(Self(set.build().or_bad_input("bad pattern")?))
    }

    /// The items of a list of inputs that begin with `!`.
    pub(crate) fn excluded_by(items: &[String]) -> Result<Self> {
        Self::new(items.iter().filter_map(|item| item.strip_prefix('!')))
    }

    pub fn matches(&self, name: &str) -> bool {
        if self.0.is_empty() {
            return false;
        }
        self.0.is_match(name) || path::ancestors(name).any(|folder| self.0.is_match(folder))
    }
}

/// A path, cut before its first name that holds a wildcard.
pub struct Selector {
    pub fixed: String,
    pub pattern: Option<Patterns>,
}

impl Selector {
    pub(crate) fn exactly(name: String) -> Self {
        Self {
            fixed: name,
            pattern: None,
        }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let whole = path::normalize(text)?;
        let Some(wildcard) = whole.find(['*', '?', '[', '{']) else {
            return Ok(Self::exactly(whole));
        };
        let fixed = path::parent(&whole[..wildcard]).to_owned();
        let rest = path::strip(&whole, &fixed).unwrap_or(&whole);
        Ok(Self {
            pattern: Some(Patterns::new([rest])?),
            fixed,
        })
    }
}
