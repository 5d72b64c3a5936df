//! A set of symbols as one string, which is cheap to cache and is searched without parsing.

use std::fmt;

use memchr::{memchr, memchr2, memrchr};
use serde::{Deserialize, Serialize};

/// Words sorted by name, each followed by a space. A word is `name`, or `name@@VERSION` for the
/// default version of a symbol, or `name@VERSION` for any other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Symbols(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Symbol<'a> {
    pub name: &'a str,
    pub version: Option<&'a str>,
    pub is_default: bool,
}

impl Symbols {
    /// No name or version may hold a space or `@`.
    pub fn new(mut symbols: Vec<Symbol>) -> Self {
        symbols.sort_unstable();
        symbols.dedup();

        let mut words = String::new();
        for symbol in symbols {
            words.push_str(symbol.name);
            if let Some(version) = symbol.version {
                words.push_str(if symbol.is_default { "@@" } else { "@" });
                words.push_str(version);
            }
            words.push(' ');
        }
        Self(words)
    }

    pub fn iter(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.0.split_terminator(' ').map(Symbol::parse)
    }

    /// Every version of one symbol.
    pub fn named<'a>(&'a self, name: &str) -> impl Iterator<Item = Symbol<'a>> {
        self.0[self.first_not_before(name)..]
            .split_terminator(' ')
            .map(Symbol::parse)
            .take_while(move |symbol| symbol.name == name)
    }

    /// Where the first word begins whose name does not sort before `name`, by bisection.
    fn first_not_before(&self, name: &str) -> usize {
        let words = self.0.as_bytes();
        // Each bound is the start of a word, or the end of them all.
        let mut low = 0;
        let mut high = words.len();
        while low < high {
            let middle = low.midpoint(high);
            let start = match memrchr(b' ', &words[low..middle]) {
                Some(space) => low + space + 1,
                None => low,
            };
            let rest = &words[start..];
            let name_length = memchr2(b' ', b'@', rest).unwrap_or(rest.len());

            if &rest[..name_length] >= name.as_bytes() {
                high = start;
                continue;
            }
            let name_end = start + name_length;
            low = match memchr(b' ', &words[name_end..]) {
                Some(space) => name_end + space + 1,
                None => words.len(),
            };
        }
        low
    }
}

impl<'a> Symbol<'a> {
    fn parse(word: &'a str) -> Self {
        match word.split_once('@') {
            None => Self {
                name: word,
                version: None,
                is_default: true,
            },
            Some((name, rest)) => Self {
                name,
                version: Some(rest.trim_start_matches('@')),
                is_default: rest.starts_with('@'),
            },
        }
    }
}

impl fmt::Display for Symbol<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.version {
            Some(version) => write!(f, "{}@{version}", self.name),
            None => f.write_str(self.name),
        }
    }
}
