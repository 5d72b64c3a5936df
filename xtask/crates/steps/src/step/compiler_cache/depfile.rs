//! The rule for Make in which a compiler lists the files that it read.

use std::mem;
use std::path::{Path, PathBuf};

/// The files after the colon of the first rule.
pub(super) fn parse(text: &str) -> Vec<String> {
    let text = text.replace("\\\n", " ");
    let rule = text.lines().next().unwrap_or_default();
    let (_, list) = rule.split_once(':').unwrap_or_default();

    let mut files = Vec::new();
    let mut file = String::new();
    let mut characters = list.chars().peekable();
    while let Some(character) = characters.next() {
        match (character, characters.peek()) {
            ('\\', Some(' ' | '#')) | ('$', Some('$')) => file.extend(characters.next()),
            (' ' | '\t', _) => files.push(mem::take(&mut file)),
            _ => file.push(character),
        }
    }
    files.push(file);
    files.retain(|file| !file.is_empty());
    files
}

pub(super) fn escape(file: &str) -> String {
    file.replace(' ', "\\ ")
        .replace('#', "\\#")
        .replace('$', "$$")
}

/// The rule that a build asked for.
#[derive(Default)]
pub(super) struct Request {
    pub is_wanted: bool,
    /// `-MD`, as opposed to `-MMD`, which leaves out system headers.
    pub is_whole: bool,
    pub file: Option<String>,
}

impl Request {
    pub fn path(&self, object: &str) -> PathBuf {
        let beside_object = Path::new(object).with_extension("d");
        self.file.as_ref().map_or(beside_object, PathBuf::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_escaped_is_read_back() {
        let files = ["a.c", "/my files/#1.h", "$x.h", "c:d.h"];
        let text = format!("a.o: {}\nc:d.h:\n", files.map(escape).join(" \\\n  "));
        assert_eq!(parse(&text), files);
    }

    #[test]
    fn nvcc_puts_a_space_before_the_colon() {
        assert_eq!(parse("a.o : a.cu \\\n    b.h\n"), ["a.cu", "b.h"]);
    }
}
