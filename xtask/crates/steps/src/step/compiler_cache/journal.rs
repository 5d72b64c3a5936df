//! What became of each compile of a run. Every launcher appends one line.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use dunnage_store::{Result, disk};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) enum Outcome {
    /// With the name of its entry.
    Hit(String),
    Miss(String),
    /// With the reason.
    Uncached(String),
}

/// A report that is lost is no reason to fail a compile.
pub(super) fn append(journal: &Path, outcome: &Outcome) {
    let mut line = serde_json::to_vec(outcome).unwrap_or_default();
    line.push(b'\n');
    let file = File::options().create(true).append(true).open(journal);
    let _ = file.and_then(|mut file| file.write_all(&line));
}

pub(super) fn count(journal: &Path) -> usize {
    let lines = fs::read(journal).unwrap_or_default();
    memchr::memchr_iter(b'\n', &lines).count()
}

#[derive(Default)]
pub(super) struct Tally {
    /// The name of the entry of each.
    pub hits: Vec<String>,
    misses: Vec<String>,
    /// How many there were for each reason.
    uncached: BTreeMap<String, usize>,
}

impl Tally {
    pub fn read(journal: &Path) -> Result<Self> {
        let lines = disk::read_if_present(journal)?.unwrap_or_default();
        let mut tally = Self::default();
        for line in lines.split(|byte| *byte == b'\n') {
            match serde_json::from_slice(line) {
                Ok(Outcome::Hit(entry)) => tally.hits.push(entry),
                Ok(Outcome::Miss(entry)) => tally.misses.push(entry),
                Ok(Outcome::Uncached(reason)) => *tally.uncached.entry(reason).or_default() += 1,
                Err(_) => {}
            }
        }
        Ok(tally)
    }

    /// Those that the run used or made.
    pub fn entries(&self) -> BTreeSet<String> {
        self.hits.iter().chain(&self.misses).cloned().collect()
    }

    /// Whether a compiler was told to compile for the machine that it ran on.
    pub fn saw_native(&self) -> bool {
        let mut reasons = self.uncached.keys();
        reasons.any(|it| it.ends_with("asks for `native`"))
    }

    pub fn total(&self) -> usize {
        self.hits.len() + self.misses.len() + self.uncached.values().sum::<usize>()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (hits, total) = (self.hits.len(), self.total());
        write!(f, "{hits} of {total} objects from the compiler cache")?;
        let commonest = self.uncached.iter().max_by_key(|(_, count)| **count);
        if let Some((reason, _)) = commonest {
            let count = total - hits - self.misses.len();
            write!(f, "; {count} cannot be cached, for example as {reason}")?;
        }
        Ok(())
    }
}
