//! A set of symbols as one string, which is cheap to cache and is searched as it stands.

use serde::{Deserialize, Serialize};

/// Words sorted by name, each followed by a space: `name`, `name@@VERSION`, or `name@VERSION` where that version is not
/// the default.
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
                words.extend([if symbol.is_default { "@@" } else { "@" }, version]);
            }
            words.push(' ');
        }
        Self(words)
    }

    pub fn iter(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.0.split_terminator(' ').map(Symbol::parse)
    }

    /// Every version of one symbol, by bisection.
    pub fn named<'a>(&'a self, name: &str) -> impl Iterator<Item = Symbol<'a>> {
        let words = self.0.as_bytes();
        let (mut low, mut high) = (0, words.len());
        while low < high {
            let middle = low.midpoint(high);
            let start =
                memchr::memrchr(b' ', &words[low..middle]).map_or(low, |space| low + space + 1);
            let end = memchr::memchr2(b' ', b'@', &words[start..])
                .map_or(words.len(), |length| start + length);
            if &words[start..end] < name.as_bytes() {
                low = memchr::memchr(b' ', &words[end..])
                    .map_or(words.len(), |length| end + length + 1);
            } else {
                high = start;
            }
        }
        self.0[low..]
            .split_terminator(' ')
            .map(Symbol::parse)
            .take_while(move |symbol| symbol.name == name)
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

impl std::fmt::Display for Symbol<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)?;
        self.version
            .map_or(Ok(()), |version| write!(f, "@{version}"))
    }
}
