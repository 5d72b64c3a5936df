//! The matrix as Markdown. Whatever came from a file stays text.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use dunnage_inspect::Status;
use dunnage_store::text::markdown as escaped;

use super::{Cell, GateSummary, Matrix};

impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let has_runs_table = !self.rows.is_empty() || self.gates.is_empty();
        if has_runs_table {
            header(f, "surface", self.columns.iter(), &["measured on"])?;
        }
        for row in &self.rows {
            line(
                f,
                &row.surface,
                row.cells.iter().copied(),
                &[version(&row.version)],
            )?;
        }
        let notes = self
            .rows
            .iter()
            .flat_map(|row| row.notes.iter().map(move |note| (&row.surface, note)));
        for (number, (surface, note)) in notes.enumerate() {
            writeln!(
                f,
                "{}- **{}**: {note}.",
                if number == 0 { "\n" } else { "" },
                escaped(surface)
            )?;
        }
        if self.gates.is_empty() {
            return Ok(());
        }
        f.write_str(if has_runs_table { "\n" } else { "" })?;
        gates(f, &self.gates)
    }
}

fn gates(f: &mut Formatter<'_>, gates: &[GateSummary]) -> fmt::Result {
    let checks: BTreeSet<_> = gates.iter().flat_map(|gate| gate.checks.keys()).collect();
    header(
        f,
        "gated for",
        checks.iter().copied(),
        &["image", "measured on"],
    )?;
    for gate in gates {
        let cells = checks.iter().map(|check| match gate.checks.get(*check) {
            Some(Status::Passed) => Cell::Green,
            Some(Status::Failed) => Cell::Fail,
            Some(Status::NotRun) | None => Cell::NotRun,
        });
        let targets = if gate.targets.is_empty() {
            "no target".into()
        } else {
            gate.targets.join(", ")
        };
        line(
            f,
            &targets,
            cells,
            &[code(&gate.digest.short()), version(&gate.version)],
        )?;
    }
    Ok(())
}

fn header<'a>(
    f: &mut Formatter<'_>,
    first: &'a str,
    titles: impl Iterator<Item = &'a String>,
    last: &[&'a str],
) -> fmt::Result {
    let titles: Vec<_> = [first]
        .into_iter()
        .chain(titles.map(String::as_str))
        .chain(last.iter().copied())
        .map(escaped)
        .collect();
    writeln!(
        f,
        "| {} |\n|{}",
        titles.join(" | "),
        "---|".repeat(titles.len())
    )
}

fn line(
    f: &mut Formatter<'_>,
    name: &str,
    cells: impl Iterator<Item = Cell>,
    last: &[String],
) -> fmt::Result {
    write!(f, "| **{}** |", escaped(name))?;
    for cell in cells {
        let emphasis = if matches!(cell, Cell::Fail | Cell::Error) {
            "**"
        } else {
            ""
        };
        write!(f, " {emphasis}{cell}{emphasis} |")?;
    }
    writeln!(f, " {} |", last.join(" | "))
}

fn version(version: &Option<String>) -> String {
    version.as_deref().map_or("—".into(), code)
}

/// A name in backquotes, where they can hold it.
pub(super) fn code(name: &str) -> String {
    let is_plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || " ()*+-./:_".contains(c));
    if is_plain && !name.is_empty() {
        format!("`{name}`")
    } else {
        escaped(name)
    }
}

/// The first few of some items, if there are any.
pub(super) fn list(items: impl IntoIterator<Item = String>) -> Option<String> {
    const SHOWN: usize = 12;
    let mut items = items.into_iter();
    let shown = items
        .by_ref()
        .take(SHOWN)
        .reduce(|all, item| format!("{all}, {item}"))?;
    Some(match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    })
}
