//! Runs and gates, sorted into rows and columns.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_assemble::stamp;
use serde::Serialize;

use super::markdown::code;
use super::row::Standing;
use super::{GateSummary, Records, Row, gates};
use crate::runs::{Column, Rules, Run, WantedVersions};

/// The column for checks that the rules put in none. It shows only when one of them did not pass.
const OTHER_CHECKS: &str = "Other checks";
const NO_SURFACE: &str = "unknown";

/// Its `Display` is Markdown.
#[derive(Clone, Debug, Serialize)]
pub struct Matrix {
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
    /// One for each set of targets.
    pub gates: Vec<GateSummary>,
    /// Each file that `--version` did not admit, and why.
    pub left_out: Vec<String>,
}

impl Matrix {
    /// The order of the records does not matter. With no `versions`, all count.
    pub fn new(rules: &Rules, mut records: Records, versions: &[String]) -> Self {
        let wanted = WantedVersions(versions);

        // A run that broke off before it learnt the version may well be of a wanted one.
        let mut has_unversioned_run = BTreeSet::new();
        for (_, run) in &records.runs {
            if run.version().is_none() && !wanted.admits(None) {
                has_unversioned_run.insert(surface(rules, run).to_owned());
            }
        }
        let left_out = records.keep(&wanted).into_iter();
        let left_out = left_out.map(|(file, version)| match version {
            Some(version) => format!("{} was measured on {version}", file.display()),
            None => format!("{} names no version", file.display()),
        });

        // A run may be given both as a file and inside a gate record.
        let runs = records.runs.iter().map(|(_, run)| run.to_record(rules));
        let runs: BTreeSet<Run> = runs.collect();

        let mut standings = Vec::new();
        for (name, runs) in by_surface(rules, &runs, &has_unversioned_run) {
            let mut standing = Standing::of(runs, rules);
            if let Some(version) = standing.version() {
                standing.notes.extend(doubt_about(version, &wanted));
            }
            if has_unversioned_run.contains(name) {
                let note = "a run that names no version is left out";
                standing.notes.push(note.into());
            }
            standings.push((name, standing));
        }

        let columns = columns(rules, &standings);
        let rows = standings.into_iter();
        let rows = rows.map(|(name, standing)| standing.into_row(name, &columns));
        Self {
            rows: rows.collect(),
            columns: columns.into_iter().map(|column| column.title).collect(),
            gates: gates::to_show(records.gates.into_iter().map(|(_, gate)| gate).collect()),
            left_out: left_out.collect(),
        }
    }
}

fn surface<'a>(rules: &'a Rules, run: &'a Run) -> &'a str {
    rules.surface_of(run.platform().unwrap_or(NO_SURFACE))
}

/// The surfaces that the rules list, in their order, and then all others.
fn by_surface<'a>(
    rules: &'a Rules,
    runs: &'a BTreeSet<Run>,
    more_surfaces: &'a BTreeSet<String>,
) -> Vec<(&'a str, Vec<&'a Run>)> {
    let mut unlisted: BTreeMap<&str, Vec<&Run>> = BTreeMap::new();
    for name in more_surfaces {
        unlisted.entry(name).or_default();
    }
    for run in runs {
        unlisted.entry(surface(rules, run)).or_default().push(run);
    }

    let mut surfaces = Vec::new();
    for name in rules.surfaces.iter().map(String::as_str) {
        surfaces.push((name, unlisted.remove(name).unwrap_or_default()));
    }
    surfaces.extend(unlisted);
    surfaces
}

fn doubt_about(version: &str, wanted: &WantedVersions) -> Option<String> {
    if let Some(pattern) = wanted.pattern_for(version) {
        let pattern = code(pattern);
        return Some(format!(
            "its version counts only because it matches {pattern}"
        ));
    }
    stamp::is_shared(version).then(|| "any number of trees get its version".into())
}

fn columns(rules: &Rules, standings: &[(&str, Standing)]) -> Vec<Column> {
    let is_placed = |check: &str| rules.columns.iter().any(|it| it.checks.contains(check));
    let mut unplaced = BTreeSet::new();
    let mut any_failed = false;
    for (id, grade) in standings.iter().flat_map(|(_, standing)| &standing.grades) {
        if !is_placed(id.check()) {
            unplaced.insert(id.check().to_owned());
            any_failed |= grade.is_failure();
        }
    }

    let mut columns = rules.columns.clone();
    if columns.is_empty() {
        columns.extend(unplaced.into_iter().map(|check| Column {
            title: check.clone(),
            checks: [check].into(),
        }));
    } else if any_failed {
        columns.push(Column {
            title: OTHER_CHECKS.into(),
            checks: unplaced,
        });
    }
    columns
}
