//! Which commit a `source` step takes from its repository.

use std::fs;

use dunnage_store::text::without_byte_order_mark;
use dunnage_store::{Context, Result, bad_input, disk, path};

use crate::validate::is_full_hash;
use crate::{Project, SourceTable};

/// A file that is larger holds more than a tag.
const LARGEST_TAG_FILE: u64 = 1024;

pub enum Revision {
    Commit(String),
    /// `lock` pins the commit.
    Tag(String),
}

impl SourceTable {
    /// For a table with `git`.
    pub fn revision(&self, project: &Project) -> Result<Revision> {
        let written = match &self.tag_file {
            Some(file) => read_tag(project, file).map_err(|error| error.within(file))?,
            None => self.commit.clone().or(self.tag.clone()).unwrap_or_default(),
        };
        if is_full_hash(&written) {
            return Ok(Revision::Commit(written));
        }
        require_tag(&written)?;
        Ok(Revision::Tag(written))
    }
}

fn read_tag(project: &Project, file: &str) -> Result<String> {
    let at = disk::host_path(project.root(), &path::normalize(file)?);
    let metadata = fs::metadata(&at).or_bad_input("`tag_file`")?;
    let mut text = String::new();
    if metadata.is_file() && metadata.len() <= LARGEST_TAG_FILE {
        text = fs::read_to_string(&at).or_bad_input("`tag_file`")?;
    }
    let words: Vec<_> = without_byte_order_mark(&text).split_whitespace().collect();
    match words[..] {
        [tag] => Ok(tag.into()),
        _ => Err(bad_input!(
            "`tag_file` must hold one tag or commit, and nothing else"
        )),
    }
}

/// git would take some of these characters for a pattern, and allows none of them in a name.
pub(crate) fn require_tag(tag: &str) -> Result<()> {
    let is_forbidden = |c: char| c.is_control() || " ~^:?*[\\".contains(c);
    if tag.is_empty() || tag.contains(is_forbidden) {
        return Err(bad_input!("`{tag}` cannot be the name of a tag"));
    }
    Ok(())
}
