//! The matrix as Markdown. Whatever came from a file stays text.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use dunnage_inspect::{Status, Target};
use dunnage_store::text::markdown as escaped;

use super::{GateSummary, Matrix};
use crate::runs::Grade;

impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.gates.is_empty() {
            return self.write_runs(f);
        }
        if !self.rows.is_empty() {
            self.write_runs(f)?;
            writeln!(f)?;
        }
        self.write_gates(f)
    }
}

impl Matrix {
    fn write_runs(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_header(f, "surface", &self.columns, &["measured on"])?;
        let mut notes = Vec::new();
        for row in &self.rows {
            write_row(f, &row.surface, &row.cells, &[version(&row.version)])?;
            notes.extend(
                row.notes
                    .iter()
                    .map(|note| (row.surface.clone(), note.clone())),
            );
        }
        write_notes(f, &notes)
    }

    fn write_gates(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let checks = self
            .gates
            .iter()
            .flat_map(|gate| gate.checks.keys().cloned());
        let checks = Vec::from_iter(checks.collect::<BTreeSet<_>>());
        write_header(f, "gated for", &checks, &["image", "measured on"])?;

        let mut notes = Vec::new();
        for gate in &self.gates {
            let grade = |check: &String| match gate.checks.get(check) {
                Some(Status::Passed) => Grade::Green,
                Some(Status::Failed) => Grade::Fail,
                Some(Status::NotRun) | None => Grade::NotRun,
            };
            let cells: Vec<_> = checks.iter().map(grade).collect();
            let last = [code(&gate.digest.short()), version(&gate.version)];
            write_row(f, &title_of(gate), &cells, &last)?;

            let lines = gate.tested.lines();
            notes.extend(lines.iter().map(|line| (title_of(gate), escaped(line))));
        }
        write_notes(f, &notes)
    }
}

fn title_of(gate: &GateSummary) -> String {
    let names: Vec<_> = gate.targets.iter().map(Target::to_string).collect();
    let targets = match names.is_empty() {
        true => "no target".into(),
        false => names.join(", "),
    };
    match &gate.platform {
        Some(platform) => format!("{targets} on {platform}"),
        None => targets,
    }
}

fn write_header(
    f: &mut Formatter<'_>,
    first: &str,
    titles: &[String],
    last: &[&str],
) -> fmt::Result {
    let mut cells = vec![escaped(first)];
    cells.extend(titles.iter().map(|title| escaped(title)));
    cells.extend(last.iter().map(|title| escaped(title)));
    writeln!(f, "| {} |", cells.join(" | "))?;
    writeln!(f, "|{}", "---|".repeat(cells.len()))
}

fn write_row(f: &mut Formatter<'_>, title: &str, cells: &[Grade], last: &[String]) -> fmt::Result {
    write!(f, "| **{}** |", escaped(title))?;
    for cell in cells {
        match cell {
            Grade::Fail | Grade::Error => write!(f, " **{cell}** |")?,
            _ => write!(f, " {cell} |")?,
        }
    }
    writeln!(f, " {} |", last.join(" | "))
}

/// Each note is Markdown already, and goes with the title of its row.
fn write_notes(f: &mut Formatter<'_>, notes: &[(String, String)]) -> fmt::Result {
    if !notes.is_empty() {
        writeln!(f)?;
    }
    for (title, note) in notes {
        writeln!(f, "- **{}**: {note}.", escaped(title))?;
    }
    Ok(())
}

fn version(version: &Option<String>) -> String {
    version.as_deref().map_or("—".into(), code)
}

/// A name in backquotes, where they can hold it.
pub(super) fn code(name: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || " ()*+-./:_".contains(c);
    if !name.is_empty() && name.chars().all(is_plain) {
        format!("`{name}`")
    } else {
        escaped(name)
    }
}

/// The first few of some items, if there are any.
pub(super) fn list(items: impl IntoIterator<Item = String>) -> Option<String> {
    const SHOWN: usize = 12;

    let items = Vec::from_iter(items);
    match items.len() {
        0 => None,
        1..=SHOWN => Some(items.join(", ")),
        count => Some(format!(
            "{} and {} more",
            items[..SHOWN].join(", "),
            count - SHOWN
        )),
    }
}
