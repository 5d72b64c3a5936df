//! A report as text or as Markdown. Every string passes through here, so no name from an image can be more than text.

use dunnage_store::text;

/// How many items of a list are shown. JSON has them all.
const SHOWN: usize = 50;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Style {
    Text,
    Markdown,
}

pub(crate) struct Document {
    style: Style,
    blocks: Vec<String>,
}

/// A line, and the lines that explain it.
pub(crate) type Item = (String, Vec<String>);

impl Document {
    pub fn new(style: Style) -> Self {
        Self {
            style,
            blocks: Vec::new(),
        }
    }

    fn escape(&self, words: &str) -> String {
        if self.style == Style::Text {
            text::printable(words)
        } else {
            text::markdown(words)
        }
    }

    pub fn paragraph(&mut self, words: &str) {
        self.blocks.push(self.escape(words));
    }

    /// An empty list leaves no trace.
    pub fn list(&mut self, title: &str, items: impl IntoIterator<Item = Item>) {
        let (bullet, indent) = if self.style == Style::Text {
            ("  ", "      ")
        } else {
            ("- ", "  - ")
        };
        let (mut items, mut lines) = (items.into_iter(), Vec::new());
        for (line, details) in items.by_ref().take(SHOWN) {
            lines.push(format!("{bullet}{}", self.escape(&line)));
            lines.extend(
                details
                    .iter()
                    .map(|detail| format!("{indent}{}", self.escape(detail))),
            );
        }
        if let more @ 1.. = items.count() {
            lines.push(format!("{bullet}and {more} more, which --json lists"));
        }
        self.section(title, lines);
    }

    /// The first row names the columns. A table with no other leaves no trace.
    pub fn table(&mut self, title: &str, rows: &[Vec<String>]) {
        let [heading, _, ..] = rows else { return };
        let rows: Vec<Vec<String>> = rows
            .iter()
            .map(|row| row.iter().map(|cell| self.escape(cell)).collect())
            .collect();
        let width = |column: usize| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<usize> = (0..heading.len()).map(width).collect();
        let line = |row: &Vec<String>| match self.style {
            Style::Markdown => format!("| {} |", row.join(" | ")),
            Style::Text => {
                let cells = row
                    .iter()
                    .zip(&widths)
                    .map(|(cell, width)| format!("  {cell:width$}"));
                cells.collect::<String>().trim_end().to_owned()
            }
        };
        let mut lines: Vec<String> = rows.iter().map(line).collect();
        if self.style == Style::Markdown {
            lines.insert(1, "|---".repeat(heading.len()) + "|");
        }
        self.section(title, lines);
    }

    fn section(&mut self, title: &str, lines: Vec<String>) {
        if !lines.is_empty() {
            let title = if self.style == Style::Text {
                title.into()
            } else {
                format!("### {title}\n")
            };
            self.blocks.push(format!("{title}\n{}", lines.join("\n")));
        }
    }

    pub fn finish(self) -> String {
        self.blocks.join("\n\n") + "\n"
    }
}

/// The first few of some names, on one line.
pub(crate) fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<String> = names
        .by_ref()
        .take(5)
        .map(|name| name.to_string())
        .collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// `1 failure`, `2 failures`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
