//! Shows how far a long command has come, and how long the rest will take.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use dunnage_store::progress::{self, ProgressBar};

use super::diagnose;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Where there is no terminal, a line is printed this often.
const NOTE_EVERY: Duration = Duration::from_secs(30);
/// A pace that was measured over less than this says little.
const SHORTEST_SPAN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Count {
    pub done: usize,
    pub total: usize,
}

/// Runs `command`, and meanwhile shows the last count in its `log`, or else what `otherwise` gives.
pub(super) fn show_during<T>(
    label: &str,
    spinner: &ProgressBar,
    log: &Path,
    otherwise: impl Fn() -> Option<Count> + Send,
    command: impl FnOnce() -> T,
) -> T {
    let started = Instant::now();
    let mut pace = Pace::default();
    let mut next_note = NOTE_EVERY;
    let look = move || {
        let elapsed = started.elapsed();
        let output = diagnose::read_end(log, 0).unwrap_or_default();
        let count = last_count(&output).or_else(&otherwise);
        let state = count.map_or("still running".into(), |it| pace.describe(elapsed, it));

        spinner.set_message(format!("{label}: {state}"));
        if spinner.is_hidden() && elapsed >= next_note {
            progress::note(format!("{label}: {state} ({} so far)", roughly(elapsed)));
            next_note = elapsed + NOTE_EVERY;
        }
    };
    repeat_during(LOOK_EVERY, look, command)
}

/// Runs `command`, and meanwhile does `chore` on another thread after each `interval`.
pub(super) fn repeat_during<T>(
    interval: Duration,
    mut chore: impl FnMut() + Send,
    command: impl FnOnce() -> T,
) -> T {
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                chore();
            }
        });
        let _running = running;
        command()
    })
}

/// Ninja begins its lines with `[12/140]`, and CMake's makefiles with `[ 42%]`.
fn last_count(output: &str) -> Option<Count> {
    output.lines().rev().find_map(|line| {
        let (inside, _) = line.strip_prefix('[')?.split_once(']')?;
        let (done, total) = match inside.strip_suffix('%') {
            Some(percent) => (percent, "100"),
            None => inside.split_once('/')?,
        };
        let count = Count {
            done: done.trim().parse().ok()?,
            total: total.parse().ok()?,
        };
        (count.done <= count.total).then_some(count)
    })
}

/// How much was done at each look, since the count began.
#[derive(Default)]
struct Pace {
    samples: Vec<(Duration, usize)>,
}

impl Pace {
    fn describe(&mut self, now: Duration, count: Count) -> String {
        // A script may run one build after another.
        if self.samples.last().is_some_and(|(_, it)| *it > count.done) {
            self.samples.clear();
        }
        self.samples.push((now, count.done));

        let Count { done, total } = count;
        match self.time_for(total.saturating_sub(done)) {
            Some(left) => format!("{done} of {total}, about {} left", roughly(left)),
            None => format!("{done} of {total}"),
        }
    }

    /// The first third does not count: it holds the cache's hits, which say nothing of the rest.
    fn time_for(&self, left: usize) -> Option<Duration> {
        let (then, done_then) = self.samples[self.samples.len() / 3];
        let (now, done) = *self.samples.last()?;
        let span = now - then;
        let is_known = span >= SHORTEST_SPAN && done > done_then && left > 0;
        is_known.then(|| span.mul_f64(left as f64 / (done - done_then) as f64))
    }
}

fn roughly(time: Duration) -> String {
    let seconds = time.as_secs();
    let minutes = seconds.saturating_add(30) / 60;
    match seconds {
        0..90 => format!("{seconds} s"),
        90..5400 => format!("{minutes} min"),
        _ => format!("{} h {} min", minutes / 60, minutes % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_count_of_ninja_or_make_is_found() {
        let count = |done, total| Some(Count { done, total });
        let ninja = "[1/9] Building a.o\n[2/9] Building b.o\nb.c:1: warning\n[x/y] z\n[7/3]\n";
        assert_eq!(last_count(ninja), count(2, 9));
        assert_eq!(last_count("[  5%] Building C object"), count(5, 100));
        assert_eq!(last_count("-- Configuring done"), None);
    }

    #[test]
    fn a_burst_of_hits_does_not_shorten_the_estimate() {
        let mut pace = Pace::default();
        let mut describe = |second: usize, done| {
            pace.describe(
                Duration::from_secs(second as u64),
                Count { done, total: 8000 },
            )
        };
        assert_eq!(describe(0, 0), "0 of 8000");
        for second in 1..60 {
            describe(second, 500 + second);
        }
        assert_eq!(describe(60, 560), "560 of 8000, about 2 h 4 min left");
        assert_eq!(describe(61, 1), "1 of 8000");
    }
}
