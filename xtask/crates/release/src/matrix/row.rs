//! What the runs of one surface come to.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::markdown::{code, list};
use crate::runs::{CheckId, Column, Grade, Rules, Run, Time};

type Grades<'a> = BTreeMap<&'a CheckId, Grade>;

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub surface: String,
    /// One for each column.
    pub cells: Vec<Grade>,
    pub version: Option<String>,
    pub started: Option<Time>,
    /// What the cells cannot say, in Markdown.
    pub notes: Vec<String>,
}

/// A surface's newest run, with the earlier failures that it did not look into again.
#[derive(Default)]
pub(super) struct Standing<'a> {
    newest: Option<&'a Run>,
    is_cut_short: bool,
    pub grades: Grades<'a>,
    pub notes: Vec<String>,
}

impl<'a> Standing<'a> {
    pub fn of(mut runs: Vec<&'a Run>, rules: &Rules) -> Self {
        // Two that began together are copies of one file, and the longer is the later.
        runs.sort_by_key(|run| (run.meta.started_utc, run.results.len(), *run));
        let Some(newest) = runs.pop() else {
            return Self::default();
        };
        let mut standing = Self {
            newest: Some(newest),
            is_cut_short: !newest.is_finished(rules),
            grades: grades_of(newest),
            notes: Vec::new(),
        };

        let newest_name = name(newest);
        if standing.is_cut_short {
            let why = rules.why_unfinished();
            standing.notes.push(format!("{newest_name} {why}"));
        }
        let failures = standing.grades.iter().filter(|(_, it)| it.is_failure());
        if let Some(failed) = list(failures.map(|(id, grade)| describe(id, *grade))) {
            standing
                .notes
                .push(format!("{newest_name} did not pass {failed}"));
        }
        standing.note_narrowing(newest, &runs);

        let mut later = standing.grades.clone();
        for earlier in runs.into_iter().rev() {
            standing.account_for(earlier, newest, &mut later);
        }
        standing
    }

    /// Says so if the newest run has taken the place of one that measured more.
    fn note_narrowing(&mut self, newest: &Run, earlier: &[&'a Run]) {
        let lacking = |run: &'a Run| -> BTreeSet<&CheckId> {
            let measured = run.results.iter().filter(|it| it.grade().is_measured());
            let ids = measured.map(|result| &result.id);
            ids.filter(|id| !self.grades.contains_key(id)).collect()
        };
        let Some(fullest) = earlier.iter().max_by_key(|run| lacking(run).len()) else {
            return;
        };
        if let Some(checks) = list(lacking(fullest).iter().map(|id| code(&id.to_string()))) {
            let note = format!(
                "{} replaces {}, but lacks {checks}",
                name(newest),
                name(fullest)
            );
            self.notes.push(note);
        }
    }

    /// A failure on this version stands until a later run measures the same thing again, and is
    /// noted even then. `later` holds the grades of the runs after `earlier`.
    fn account_for(&mut self, earlier: &'a Run, newest: &Run, later: &mut Grades<'a>) {
        let run = name(earlier);
        if earlier.meta.started_utc.is_none() {
            self.notes.push(format!("{run} is taken to be the oldest"));
        }
        if let (Some(then), Some(now)) = (earlier.version(), newest.version())
            && then != now
        {
            return;
        }

        let mut standing = Vec::new();
        let mut put_right = Vec::new();
        for (id, grade) in grades_of(earlier) {
            match later.get(id) {
                Some(Grade::Green) if grade.is_failure() => put_right.push(describe(id, grade)),
                Some(since) if since.is_measured() => {}
                _ => {
                    later.insert(id, grade);
                    if grade.is_failure() {
                        self.grades.insert(id, grade);
                        standing.push(describe(id, grade));
                    }
                }
            }
        }

        if let Some(failed) = list(standing) {
            let note = format!("{run} did not pass {failed}, which no later run measured");
            self.notes.push(note);
        }
        if let Some(failed) = list(put_right) {
            let note = format!("{run} did not pass {failed}, which passed in a later run");
            self.notes.push(note);
        }
    }

    pub fn version(&self) -> Option<&'a str> {
        self.newest?.version()
    }

    pub fn into_row(self, surface: &str, columns: &[Column]) -> Row {
        let mut by_check = BTreeMap::new();
        for (id, grade) in &self.grades {
            weaken(&mut by_check, id.check(), *grade);
        }
        let cell = |column: &Column| {
            let grades = column
                .checks
                .iter()
                .filter_map(|it| by_check.get(it.as_str()));
            match grades.min() {
                Some(Grade::Green) if self.is_cut_short => Grade::CutShort,
                Some(weakest) => *weakest,
                None => Grade::NotRun,
            }
        };

        Row {
            surface: surface.into(),
            cells: columns.iter().map(cell).collect(),
            version: self.version().map(str::to_owned),
            started: self.newest.and_then(|run| run.meta.started_utc),
            notes: self.notes,
        }
    }
}

/// A check that a run holds twice gets the weaker grade.
fn grades_of(run: &Run) -> Grades<'_> {
    let mut grades = Grades::new();
    for result in &run.results {
        weaken(&mut grades, &result.id, result.grade());
    }
    grades
}

fn weaken<K: Ord>(grades: &mut BTreeMap<K, Grade>, key: K, grade: Grade) {
    let known = grades.entry(key).or_insert(grade);
    *known = grade.min(*known);
}

fn describe(id: &CheckId, grade: Grade) -> String {
    format!("{} ({grade})", code(&id.to_string()))
}

fn name(run: &Run) -> String {
    match run.meta.started_utc {
        Some(started) => format!("the run of {started}"),
        None => "a run with no start time".into(),
    }
}
