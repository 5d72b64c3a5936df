//! Text for people to read. What comes from outside is escaped, so it cannot act as markup.

use std::borrow::Cow;

pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// A text file as editors and shells save it: UTF-8, or whatever its byte order mark says.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// For a reader that must refuse or keep the bytes that [`decode`] would replace.
pub fn without_byte_order_mark(text: &str) -> &str {
    text.trim_start_matches(BYTE_ORDER_MARK)
}

/// Safe on a terminal: control and text-direction characters are spelt out.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let changes_direction = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || changes_direction {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// [`printable`] for text whose line breaks are meant.
pub fn printable_lines(text: &str) -> String {
    text.lines()
        .map(|line| printable(&line.replace('\t', "    ")))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Safe in Markdown, in a table cell too.
pub fn markdown(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in printable(text).chars() {
        if r"\`*_[]<>|&~#!$@".contains(c) {
            safe.push('\\');
        }
        safe.push(c);
    }
    safe
}

/// A size for people: `1.46 GB`.
pub fn bytes(count: u64) -> String {
    indicatif::DecimalBytes(count).to_string()
}

/// The first few items of a list that may be long, each on an indented line.
pub fn listing<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 20;
    let mut items = items.into_iter();
    let shown: String = items
        .by_ref()
        .take(SHOWN)
        .map(|item| format!("\n  {}", printable(item.as_ref())))
        .collect();
    match items.count() {
        0 => shown,
        more => format!("{shown}\n  and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_do_not_get_through() {
        assert_eq!(printable("a\x1b[2J\né\u{202e}"), r"a\u{1b}[2J\né\u{202e}");
        assert_eq!(markdown("[x](y)|<b>"), r"\[x\](y)\|\<b\>");
    }
}
