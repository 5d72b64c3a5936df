//! Runs and gates, sorted into rows and columns.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::markdown::code;
use super::row::Standing;
use super::rules::Column;
use super::versions::Wanted;
use super::{GateSummary, Records, Row, Rules, Run};

/// The column for checks that the rules put in none. It shows only when one of them did not pass.
const OTHER_CHECKS: &str = "Other checks";
const NO_SURFACE: &str = "unknown";

/// Its `Display` is Markdown.
#[derive(Clone, Debug, Serialize)]
pub struct Matrix {
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
    /// The newest for each set of targets.
    pub gates: Vec<GateSummary>,
    /// Each file that `--version` did not admit, and why.
    pub left_out: Vec<String>,
}

impl Matrix {
    /// The order of the records does not matter. With no `versions`, all count.
    pub fn new(rules: &Rules, mut records: Records, versions: &[String]) -> Self {
        let wanted = Wanted(versions);
        // A run that broke off before it learnt the version may well be of this one.
        let unversioned = records
            .runs
            .iter()
            .filter(|(_, run)| run.version().is_none() && !wanted.admits(None));
        let unversioned: BTreeSet<String> = unversioned
            .map(|(_, run)| surface(rules, run).into())
            .collect();
        let left_out = records
            .keep(&wanted)
            .into_iter()
            .map(|(file, version)| match version {
                Some(version) => format!("{} was measured on {version}", file.display()),
                None => format!("{} names no version", file.display()),
            });
        // A run may be given both as a file and inside a gate record.
        let runs: BTreeSet<Run> = records
            .runs
            .iter()
            .map(|(_, run)| run.to_record())
            .collect();
        let mut by_surface: BTreeMap<&str, Vec<&Run>> = unversioned
            .iter()
            .map(|name| (name.as_str(), Vec::new()))
            .collect();
        runs.iter()
            .for_each(|run| by_surface.entry(surface(rules, run)).or_default().push(run));
        let listed = rules.surfaces.iter().map(|name| {
            (
                name.as_str(),
                by_surface.remove(name.as_str()).unwrap_or_default(),
            )
        });
        let surfaces = listed.collect::<Vec<_>>().into_iter().chain(by_surface);
        let mut standings: Vec<_> = surfaces
            .map(|(name, runs)| (name, Standing::of(runs, rules)))
            .collect();
        for (name, standing) in &mut standings {
            if let Some(pattern) = standing
                .version()
                .and_then(|version| wanted.pattern_for(version))
            {
                standing.notes.push(format!(
                    "its version counts only because it matches {}",
                    code(pattern)
                ));
            }
            if unversioned.contains(*name) {
                standing
                    .notes
                    .push("a run that names no version is left out".into());
            }
        }
        let columns = columns(rules, &standings);
        Self {
            rows: standings
                .into_iter()
                .map(|(name, standing)| standing.into_row(name, &columns))
                .collect(),
            columns: columns.into_iter().map(|column| column.title).collect(),
            gates: newest_gates(records.gates.into_iter().map(|(_, gate)| gate).collect()),
            left_out: left_out.collect(),
        }
    }
}

fn surface<'a>(rules: &'a Rules, run: &'a Run) -> &'a str {
    let platform = run
        .meta
        .platform
        .as_deref()
        .filter(|name| !name.is_empty())
        .unwrap_or(NO_SURFACE);
    rules.aliases.get(platform).map_or(platform, String::as_str)
}

fn columns(rules: &Rules, standings: &[(&str, Standing)]) -> Vec<Column> {
    let placed: BTreeSet<&str> = rules
        .columns
        .iter()
        .flat_map(|column| &column.checks)
        .map(String::as_str)
        .collect();
    let results = standings.iter().flat_map(|(_, standing)| &standing.results);
    let unplaced = results.filter(|(probe, _)| !placed.contains(probe.check()));
    if rules.columns.is_empty() {
        let checks: BTreeSet<_> = unplaced.map(|(probe, _)| probe.check()).collect();
        return checks
            .into_iter()
            .map(|check| Column {
                title: check.into(),
                checks: [check.into()].into(),
            })
            .collect();
    }
    let is_needed = unplaced.clone().any(|(_, cell)| cell.is_failure());
    let other = Column {
        title: OTHER_CHECKS.into(),
        checks: unplaced.map(|(probe, _)| probe.check().into()).collect(),
    };
    rules
        .columns
        .iter()
        .cloned()
        .chain(is_needed.then_some(other))
        .collect()
}

fn newest_gates(mut gates: Vec<GateSummary>) -> Vec<GateSummary> {
    gates.sort_by(|a, b| {
        (&a.targets, &b.created, a.digest).cmp(&(&b.targets, &a.created, b.digest))
    });
    // Images with no GPU target have nothing but their digests to tell them apart.
    gates
        .dedup_by(|a, b| a.targets == b.targets && (!a.targets.is_empty() || a.digest == b.digest));
    gates
}
