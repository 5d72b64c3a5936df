//! A report as text or as Markdown.
//!
//! Every string is escaped here, so a name from an image cannot control a terminal or add markup.

use dunnage_store::text;

/// How many items of a list are shown. JSON has them all.
const ITEMS_SHOWN: usize = 50;

/// A cell that is wider than this does not widen the rest of its column.
const WIDEST_COLUMN: usize = 120;

/// How many names are shown on one line.
const NAMES_SHOWN: usize = 5;

#[derive(Clone, Copy)]
pub enum Style {
    Text,
    Markdown,
}

pub(crate) struct Document {
    style: Style,
    blocks: Vec<String>,
}

/// An item of a list.
pub(crate) struct Item {
    pub line: String,
    /// The lines that explain it.
    pub details: Vec<String>,
}

impl Item {
    pub fn plain(line: impl Into<String>) -> Self {
        Self {
            line: line.into(),
            details: Vec::new(),
        }
    }
}

impl Document {
    pub fn new(style: Style) -> Self {
        Self {
            style,
            blocks: Vec::new(),
        }
    }

    pub fn paragraph(&mut self, words: &str) {
        self.blocks.push(self.escape(words));
    }

    /// Values under short names. A value with no name goes on from the one before.
    pub fn fields(&mut self, fields: &[(&str, String)]) {
        let width = fields.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        let line = |(name, value): &(&str, String)| {
            let value = self.escape(value);
            match self.style {
                Style::Text => format!("{name:width$}  {value}"),
                Style::Markdown if name.is_empty() => format!("  - {value}"),
                Style::Markdown => format!("- **{name}:** {value}"),
            }
        };
        let lines: Vec<_> = fields.iter().map(line).collect();
        self.blocks.push(lines.join("\n"));
    }

    /// An empty list is left out, with its title.
    pub fn list(&mut self, title: &str, items: impl IntoIterator<Item = Item>) {
        let (bullet, indent) = match self.style {
            Style::Text => ("  ", "      "),
            Style::Markdown => ("- ", "  - "),
        };

        let mut lines = Vec::new();
        let mut items = items.into_iter();
        for item in items.by_ref().take(ITEMS_SHOWN) {
            lines.push(format!("{bullet}{}", self.escape(&item.line)));
            for detail in &item.details {
                lines.push(format!("{indent}{}", self.escape(detail)));
            }
        }
        let more = items.count();
        if more > 0 {
            lines.push(format!("{bullet}and {more} more, which --json lists"));
        }

        if !lines.is_empty() {
            self.section(title, &lines);
        }
    }

    /// The first row names the columns. A table with no other row is left out, with its title.
    pub fn table(&mut self, title: &str, rows: &[Vec<String>]) {
        self.table_with_numbers(title, 0, rows);
    }

    /// A table whose first `numbers` columns are aligned on the right.
    pub fn table_with_numbers(&mut self, title: &str, numbers: usize, rows: &[Vec<String>]) {
        if rows.len() < 2 {
            return;
        }
        let escape_row = |row: &Vec<String>| row.iter().map(|cell| self.escape(cell)).collect();
        let rows: Vec<Vec<String>> = rows.iter().map(escape_row).collect();
        let lines = match self.style {
            Style::Text => text_table(&rows, numbers),
            Style::Markdown => markdown_table(&rows, numbers),
        };
        self.section(title, &lines);
    }

    pub fn finish(self) -> String {
        self.blocks.join("\n\n") + "\n"
    }

    fn section(&mut self, title: &str, lines: &[String]) {
        let body = lines.join("\n");
        self.blocks.push(match self.style {
            Style::Text => format!("{title}\n{body}"),
            Style::Markdown => format!("### {title}\n\n{body}"),
        });
    }

    fn escape(&self, words: &str) -> String {
        match self.style {
            Style::Text => text::printable(words),
            Style::Markdown => text::markdown(words),
        }
    }
}

fn text_table(rows: &[Vec<String>], numbers: usize) -> Vec<String> {
    let mut widths = vec![0; rows[0].len()];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, WIDEST_COLUMN);
        }
    }

    let mut lines = Vec::new();
    for row in rows {
        let mut padded = String::new();
        for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
            padded += &match column < numbers {
                true => format!("  {cell:>width$}"),
                false => format!("  {cell:width$}"),
            };
        }
        lines.push(padded.trim_end().to_owned());
    }
    lines
}

fn markdown_table(rows: &[Vec<String>], numbers: usize) -> Vec<String> {
    let mut lines: Vec<String> = rows
        .iter()
        .map(|row| format!("| {} |", row.join(" | ")))
        .collect();
    let rule = "|--:".repeat(numbers) + &"|---".repeat(rows[0].len() - numbers) + "|";
    lines.insert(1, rule);
    lines
}

/// The first few of some names, on one line.
pub(crate) fn some_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<String> = names
        .by_ref()
        .take(NAMES_SHOWN)
        .map(|name| name.to_string())
        .collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// `1 failure`, `2 failures`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    match count {
        1 => format!("1 {noun}"),
        _ => format!("{count} {noun}s"),
    }
}
