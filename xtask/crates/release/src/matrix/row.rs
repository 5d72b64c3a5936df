//! What the runs of one surface come to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Serialize, Serializer};

use super::markdown::{code, list};
use super::rules::Column;
use super::run::Probe;
use super::{Rules, Run, Time};

/// Weakest first. A cell is the weakest of its checks, so the last two give way to any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cell {
    Fail,
    Error,
    Contended,
    NoBaseline,
    Skipped,
    /// It passed as far as it went, in a run that never ended.
    CutShort,
    Green,
    NotApplicable,
    NotRun,
}

impl Cell {
    pub fn is_failure(self) -> bool {
        self < Self::Skipped
    }

    fn is_measured(self) -> bool {
        self.is_failure() || self == Self::Green
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fail => "FAIL",
            Self::Error => "ERROR",
            Self::Contended => "contended",
            Self::NoBaseline => "no baseline",
            Self::Skipped => "skipped",
            Self::CutShort => "cut short",
            Self::Green => "green",
            Self::NotApplicable => "n/a",
            Self::NotRun => "not run",
        })
    }
}

impl Serialize for Cell {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub surface: String,
    /// One for each column.
    pub cells: Vec<Cell>,
    pub version: Option<String>,
    pub started: Option<Time>,
    /// What the cells cannot say, in Markdown.
    pub notes: Vec<String>,
}

/// A surface's newest run, with the failures that it did not look into again.
pub(super) struct Standing<'a> {
    newest: Option<&'a Run>,
    is_complete: bool,
    pub results: BTreeMap<&'a Probe, Cell>,
    pub notes: Vec<String>,
}

impl<'a> Standing<'a> {
    pub fn of(mut runs: Vec<&'a Run>, rules: &Rules) -> Self {
        // Two that began together are copies of one file, and the longer is the later.
        runs.sort_by_key(|run| (&run.meta.started_utc, run.results.len(), *run));
        let newest = runs.pop();
        let is_complete = newest.is_none_or(|run| run.is_complete(rules));
        let mut standing = Self {
            newest,
            is_complete,
            results: newest.map(weakest).unwrap_or_default(),
            notes: Vec::new(),
        };
        let Some(newest) = newest else {
            return standing;
        };
        if !is_complete {
            standing.notes.push(format!(
                "{} was cut short: it does not end with {}",
                name(newest),
                code(&rules.last_check)
            ));
        }
        if let Some(failed) = list(
            standing
                .results
                .iter()
                .filter(|(_, cell)| cell.is_failure())
                .map(described),
        ) {
            standing
                .notes
                .push(format!("{} did not pass {failed}", name(newest)));
        }
        standing.note_narrowing(newest, &runs);
        let mut later = standing.results.clone();
        runs.iter()
            .rev()
            .for_each(|earlier| standing.account_for(earlier, newest, &mut later));
        standing
    }

    /// Says so if the newest run has taken the place of one that measured more.
    fn note_narrowing(&mut self, newest: &Run, earlier: &[&'a Run]) {
        let lacking = |run: &'a Run| -> BTreeSet<_> {
            let measured = run
                .results
                .iter()
                .filter(|outcome| outcome.cell().is_measured());
            measured
                .map(|outcome| &outcome.probe)
                .filter(|probe| !self.results.contains_key(probe))
                .collect()
        };
        let fullest = earlier
            .iter()
            .map(|run| (run, lacking(run)))
            .max_by_key(|(_, lacking)| lacking.len());
        if let Some((run, lacking)) = fullest
            && let Some(lacking) = list(lacking.iter().map(|probe| code(&probe.to_string())))
        {
            self.notes.push(format!(
                "{} replaces {}, but lacks {lacking}",
                name(newest),
                name(run)
            ));
        }
    }

    /// A failure on this version stands until a later run measures the same thing again, and is noted even then.
    fn account_for(
        &mut self,
        earlier: &'a Run,
        newest: &Run,
        later: &mut BTreeMap<&'a Probe, Cell>,
    ) {
        if earlier.meta.started_utc.is_none() {
            self.notes
                .push(format!("{} is taken to be the oldest", name(earlier)));
        }
        if earlier
            .version()
            .zip(newest.version())
            .is_some_and(|(then, now)| then != now)
        {
            return;
        }
        let (mut open, mut repeated) = (Vec::new(), Vec::new());
        for (probe, cell) in weakest(earlier) {
            match later.get(probe) {
                Some(Cell::Green) if cell.is_failure() => repeated.push(described((&probe, &cell))),
                Some(since) if since.is_measured() => {}
                _ if cell.is_failure() => {
                    later.insert(probe, cell);
                    self.results.insert(probe, cell);
                    open.push(described((&probe, &cell)));
                }
                _ => drop(later.insert(probe, cell)),
            }
        }
        for (failures, since) in [
            (open, "no later run measured"),
            (repeated, "passed in a later run"),
        ] {
            self.notes.extend(
                list(failures).map(|failed| {
                    format!("{} did not pass {failed}, which {since}", name(earlier))
                }),
            );
        }
    }

    pub fn into_row(self, surface: &str, columns: &[Column]) -> Row {
        let mut by_check = BTreeMap::new();
        self.results
            .iter()
            .for_each(|(probe, cell)| weaken(&mut by_check, probe.check(), *cell));
        let cell = |column: &Column| match column
            .checks
            .iter()
            .filter_map(|check| by_check.get(check.as_str()))
            .min()
        {
            Some(Cell::Green) if !self.is_complete => Cell::CutShort,
            weakest => weakest.copied().unwrap_or(Cell::NotRun),
        };
        Row {
            surface: surface.into(),
            cells: columns.iter().map(cell).collect(),
            version: self.newest.and_then(Run::version).map(str::to_owned),
            started: self.newest.and_then(|run| run.meta.started_utc.clone()),
            notes: self.notes,
        }
    }

    pub fn version(&self) -> Option<&str> {
        self.newest?.version()
    }
}

fn weakest(run: &Run) -> BTreeMap<&Probe, Cell> {
    let mut cells = BTreeMap::new();
    run.results
        .iter()
        .for_each(|outcome| weaken(&mut cells, &outcome.probe, outcome.cell()));
    cells
}

fn weaken<K: Ord>(cells: &mut BTreeMap<K, Cell>, key: K, cell: Cell) {
    cells
        .entry(key)
        .and_modify(|known| *known = cell.min(*known))
        .or_insert(cell);
}

fn described((probe, cell): (&&Probe, &Cell)) -> String {
    format!("{} ({cell})", code(&probe.to_string()))
}

fn name(run: &Run) -> String {
    run.meta
        .started_utc
        .as_ref()
        .map_or("a run with no start time".into(), |started| {
            format!("the run of {started}")
        })
}
