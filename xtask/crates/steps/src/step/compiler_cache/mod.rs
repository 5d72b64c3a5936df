//! The compiler cache of `command` steps: an object is compiled once for the same command and files.
//!
//! The step's compilers are started through dunnage itself, which is [`launch`] under another name.
//! ccache would not do for a release. Its direct mode misses a new header that hides an old one, and
//! its other mode runs the preprocessor for every hit.
//!
//! This file and [`objects`] are the side that runs outside the sandbox.

mod arguments;
mod call;
mod depfile;
mod directives;
mod entry;
mod journal;
mod launcher;
mod layout;
mod nvcc;
mod objects;
mod reads;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use dunnage_store::disk;
use dunnage_store::{Context, Digest, Result, bad_input, progress};

pub(super) use arguments::sources;
pub(super) use call::{find_program, name_without_version};
pub(crate) use entry::Entries;
use journal::Tally;
pub(super) use launcher::{LAUNCHER, launch};
use layout::Layout;
pub(super) use objects::Objects;

use super::time_left::{self, Count};
use super::{Step, WorkFolder, own_program};
use crate::BuildContext;

/// A compiler is started through the program in this variable, if there is one.
const VARIABLE: &str = "COMPILER_CACHE";

/// How many objects the last whole run of a step asked for.
const COUNT_MEMO: &str = "objects-count";
const CHECKPOINT_EVERY: Duration = Duration::from_secs(3 * 60);

struct CompilerCache<'a> {
    context: BuildContext<'a>,
    step: &'a Step,
    objects: Objects<'a>,
    layout: Layout,
    /// The entries in the checkpoints of earlier runs.
    inherited: BTreeSet<String>,
}

/// What one run has sent to the shared caches so far.
#[derive(Default)]
struct Checkpoints {
    count: u32,
    sent: BTreeSet<String>,
}

/// Inside the sandbox: what to start a compiler through, unless the step has no cache.
pub(super) fn launcher_of_process() -> Option<OsString> {
    env::var_os(VARIABLE).filter(|launcher| !launcher.is_empty())
}

/// Runs a [`WorkFolder::command`] in the sandbox, with its compilers going through the cache.
/// `program` is the copy of dunnage.
pub(super) fn run(work: &WorkFolder, mut command: Command, program: PathBuf) -> Result<()> {
    let store = work.context.store();
    let cache = CompilerCache::open(work)?;
    own_program::add_launcher(&program, &cache.layout.launcher())?;
    if !work.step.env.contains_key(VARIABLE) {
        command.env(VARIABLE, cache.layout.launcher());
    }

    // A plain makefile prints no count, but will compile about as much as it did last time.
    let last_count = store.recall(COUNT_MEMO, cache.objects.shared_key(None));
    let count = || {
        let total = last_count?;
        let done = journal::count(&cache.layout.journal());
        (done <= total).then_some(Count { done, total })
    };

    let mut checkpoints = Checkpoints::default();
    let outcome = time_left::repeat_during(
        CHECKPOINT_EVERY,
        || cache.share_news(&mut checkpoints),
        || {
            let folder = [cache.objects.folder()];
            work.show_progress(count, || {
                work.run_in_sandbox_writing(&command, &[program], &folder)
            })
        },
    );
    if outcome.is_err() {
        cache.share_news(&mut checkpoints);
    }
    let closed = cache.close(outcome.is_ok());
    outcome.and(closed)?;

    if work.builder.is_some() && Tally::read(&cache.layout.journal())?.saw_native() {
        let error =
            bad_input!("it compiles for `native`, which would be whichever builder is free");
        return Err(error.hint("name the processor, as in -march=x86-64-v3"));
    }
    Ok(())
}

fn digests_of_files(folder: &Path) -> Result<BTreeMap<PathBuf, Digest>> {
    let mut digests = BTreeMap::new();
    for (_, file) in disk::walk(folder, &|_| true)?.files() {
        let bytes = fs::read(&file.path).or_failed(file.path.display())?;
        digests.insert(file.path.clone(), Digest::of(bytes));
    }
    Ok(digests)
}

impl<'a> CompilerCache<'a> {
    fn open(work: &WorkFolder<'a>) -> Result<Self> {
        let objects = Objects::of(work.context, work.project, work.step);
        objects.begin_run()?;
        disk::make_folder(&objects.folder())?;
        let inherited = objects.fetch()?;

        let host_paths = work.step.host_paths.iter();
        let layout = Layout {
            work: work.path("").components().collect(),
            toolchain: work.toolchain.clone(),
            host_paths: host_paths.map(|it| it.real.clone()).collect(),
            entries: objects.folder(),
            wrappers: digests_of_files(&work.path("bin"))?,
        };
        layout.write()?;
        Ok(Self {
            context: work.context,
            step: work.step,
            objects,
            layout,
            inherited,
        })
    }

    /// Shares the entries that this run has not shared yet. A failure is no reason to stop it.
    fn share_news(&self, checkpoints: &mut Checkpoints) {
        let tally = Tally::read(&self.layout.journal()).unwrap_or_default();
        let mut news = &tally.entries() - &checkpoints.sent;
        if news.is_empty() || !self.has_same_host_paths() {
            return;
        }
        if checkpoints.count == 0 {
            news.extend(self.inherited.iter().cloned());
        }
        match self.objects.share_checkpoint(checkpoints.count, &news) {
            Ok(()) => {
                checkpoints.count += 1;
                checkpoints.sent.extend(news);
            }
            Err(error) => progress::note(format!("note: objects were not shared: {error}")),
        }
    }

    /// Otherwise an object may come from another compiler than its scope says.
    fn has_same_host_paths(&self) -> bool {
        self.step.host_paths.iter().all(|it| it.is_unchanged())
    }

    /// Reports the hits, and records them.
    fn close(&self, has_succeeded: bool) -> Result<()> {
        if self.has_same_host_paths() {
            self.objects.end_run()?;
        }
        let tally = Tally::read(&self.layout.journal())?;
        if tally.total() == 0 {
            return Ok(());
        }
        progress::note(format!("{}: {tally}", self.step.label));
        let entries = self.objects.entries();
        for name in &tally.hits {
            entries.mark_used(name);
        }
        if !has_succeeded {
            return Ok(());
        }

        let key = self.objects.shared_key(None);
        let store = self.context.store();
        store.remember(COUNT_MEMO, key, &tally.total(), &[])?;
        self.objects.record_whole_run(&tally)
    }
}
