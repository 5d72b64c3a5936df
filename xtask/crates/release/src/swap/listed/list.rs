//! The patterns of `[adopt]`, which are globs as git reads them.

use std::path::Path;

use dunnage_store::{Context, Result, path};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

/// Says which paths are native. Paths start at the top of the repository.
pub(super) struct NativeList {
    included: Globs,
    /// The patterns that begin with `!`.
    excluded: Globs,
    /// Those that begin with `+`, which no exclusion applies to.
    forced: Globs,
}

struct Globs {
    /// What the patterns name, and all that lies inside it.
    named: GlobSet,
    /// The folders on the way there.
    above: GlobSet,
}

impl NativeList {
    /// The patterns start at `project`, a folder of the repository.
    pub fn new(project: &Path, patterns: &[String]) -> Result<Self> {
        let mut included = Vec::new();
        let mut excluded = Vec::new();
        let mut forced = Vec::new();
        for pattern in patterns {
            if let Some(rest) = pattern.strip_prefix('!') {
                excluded.push(rest);
            } else if let Some(rest) = pattern.strip_prefix('+') {
                forced.push(rest);
            } else {
                included.push(pattern.as_str());
            }
        }
        // As in git, exclusions alone mean everything else.
        if included.is_empty() && !excluded.is_empty() {
            included.push("**");
        }

        Ok(Self {
            included: Globs::new(project, &included)?,
            excluded: Globs::new(project, &excluded)?,
            forced: Globs::new(project, &forced)?,
        })
    }

    pub fn has(&self, name: &Path) -> bool {
        self.forced.names(name) || (self.included.names(name) && !self.excluded.names(name))
    }

    pub fn may_have_inside(&self, folder: &Path) -> bool {
        self.forced.reaches(folder)
            || (self.included.reaches(folder) && !self.excluded.names(folder))
    }
}

impl Globs {
    fn new(project: &Path, patterns: &[&str]) -> Result<Self> {
        let project = escaped(&project.to_string_lossy(), WILDCARDS);
        let mut named = Vec::new();
        let mut above = Vec::new();
        for pattern in patterns {
            // Git has no braces, and also tries a pattern as a plain name.
            for spelling in [escaped(pattern, "{}"), escaped(pattern, WILDCARDS)] {
                let glob = path::normalize(&format!("{project}/{spelling}"))?;
                above.extend(path::ancestors(&glob).map(str::to_owned));
                named.push(path::join(&glob, "**"));
                named.push(glob);
            }
        }
        Ok(Self {
            named: compile(&named)?,
            above: compile(&above)?,
        })
    }

    fn names(&self, name: &Path) -> bool {
        self.named.is_match(name)
    }

    fn reaches(&self, folder: &Path) -> bool {
        self.names(folder) || self.above.is_match(folder)
    }
}

const WILDCARDS: &str = r"*?[]{}\";

fn escaped(text: &str, special: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if special.contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

fn compile(globs: &[String]) -> Result<GlobSet> {
    const WHAT: &str = "bad pattern under [adopt]";

    let mut set = GlobSetBuilder::new();
    for glob in globs {
        let mut builder = GlobBuilder::new(glob.trim_start_matches('/'));
        set.add(builder.literal_separator(true).build().or_bad_input(WHAT)?);
    }
    set.build().or_bad_input(WHAT)
}
