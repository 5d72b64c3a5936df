//! `[command.NAME]`

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use dunnage_inspect::Arch;
use dunnage_recipe::CommandTable;
use dunnage_store::{Context, Digest, Result, Tree, disk};
use serde::{Deserialize, Serialize};

use super::plan::Derived;
use super::{
    Action, Cache, Mode, WorkFolder, cmake, compiler_cache, launcher, own_program, targets,
};
use crate::Package;

const LAST_RUN_MEMO: &str = "script-cache";

/// Some tools compare times in whole seconds.
const COARSEST_TICK: Duration = Duration::from_secs(1);

struct Script {
    table: CommandTable,
    arches: Vec<Arch>,
}

/// What a script was run with. Its `$CACHE` may hold something made from any of this.
#[derive(Serialize, Deserialize)]
struct RunState {
    settings: Digest,
    files: BTreeSet<String>,
}

pub(super) fn derive(table: &CommandTable, arches: &[Arch]) -> Derived {
    let script = Script {
        table: table.clone(),
        arches: arches.into(),
    };
    Derived::new(Tree::new(), script).with_setting("targets", targets::list(arches))
}

impl Action for Script {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let mut shell = work.command("/bin/sh");
        shell
            .args(["-euc", &self.table.run])
            .env("JOBS", rayon::current_num_threads().to_string());
        if work.step.keyed.contains_key(targets::INPUT) {
            shell.envs(targets::variables(&self.arches));
        }
        let program = own_program::copy(work.context.store())?;
        cmake::write_wrapper(work)?;
        launcher::serve(work, &mut shell, &program)?;
        if self.table.cache {
            prepare_caches(work)?;
            shell
                .env("CACHE", work.path("cache"))
                .env("CCACHE_DIR", work.path("ccache"));
        }

        if work.mode == Mode::FromNothing {
            // With no cache at all, `--repro` also tests what the first build took from one.
            work.show_progress(|| None, || work.run_in_sandbox_with(&shell, &[program]))?;
        } else {
            compiler_cache::run(work, shell, program)?;
        }
        Ok(Vec::new())
    }

    fn may_pass_on(&self) -> bool {
        true
    }

    fn cache(&self) -> Cache {
        if self.table.cache {
            Cache::OfProject
        } else {
            Cache::None
        }
    }
}

/// ccache goes by content, so only a release empties its folder. `$CACHE` may hold a build folder
/// that goes by times, and is kept only where dating the inputs anew will bring that up to date.
fn prepare_caches(work: &WorkFolder) -> Result<()> {
    let store = work.context.store();
    let key = Digest::of(work.path("cache").as_os_str().as_encoded_bytes());
    let state = RunState::of(work)?;
    let last = store.recall::<RunState>(LAST_RUN_MEMO, key);
    let only_edited = last.is_some_and(|last| state.only_edits_or_adds_to(&last));

    if work.mode == Mode::Release {
        work.empty("ccache")?;
    }
    if work.mode == Mode::Release || !only_edited {
        work.empty("cache")?;
    }
    store.remember(LAST_RUN_MEMO, key, &state, &[])?;
    date_inputs_after_cache(work)?;

    if !work.is_empty("cache")? || !work.is_empty("ccache")? {
        work.note_warm_cache();
    }
    Ok(())
}

impl RunState {
    fn of(work: &WorkFolder) -> Result<Self> {
        let mut files = BTreeSet::new();
        for folder in ["src", "deps"] {
            for (name, _) in disk::walk(&work.path(folder), &|_| true)? {
                files.insert(format!("{folder}{name}"));
            }
        }
        let is_setting = |name: &str| !work.step.is_file(name) && !name.starts_with("(step ");
        Ok(Self {
            settings: work.step.digest_of_inputs(is_setting),
            files,
        })
    }

    /// Otherwise the cache may hold what was made from a file that is gone, or with other settings.
    fn only_edits_or_adds_to(&self, last: &Self) -> bool {
        self.settings == last.settings && self.files.is_superset(&last.files)
    }
}

/// Makes every input newer than all in `$CACHE`. With nothing there, they keep their fixed time.
fn date_inputs_after_cache(work: &WorkFolder) -> Result<()> {
    let cached = disk::walk(&work.path("cache"), &|_| true)?;
    let Some(newest) = cached.files().map(|(_, file)| file.stat.modified).max() else {
        return Ok(());
    };
    let newest = SystemTime::UNIX_EPOCH + Duration::from_nanos(newest.max(0) as u64);

    let Ok(age) = file_systems_time(work)?.duration_since(newest) else {
        // The clock has gone back, so no time in the cache means anything.
        return work.empty("cache");
    };
    thread::sleep(COARSEST_TICK.saturating_sub(age));
    let now = file_systems_time(work)?;
    work.date_inputs(now.max(newest + COARSEST_TICK))
}

/// The clock that dates what a script writes. On a network it is not this machine's.
fn file_systems_time(work: &WorkFolder) -> Result<SystemTime> {
    let file = disk::temporary_in(&work.path("tmp"))?;
    let time = fs::metadata(file.path()).and_then(|metadata| metadata.modified());
    time.or_failed(file.path().display())
}
