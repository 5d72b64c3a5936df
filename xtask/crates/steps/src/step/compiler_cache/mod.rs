//! The compiler cache of `command` steps: an object is compiled once for the same command and files.
//!
//! The step's compilers are started through dunnage itself, which is [`launch`] under another name.
//! ccache would not do for a release. It misses a new header that hides an old one, and what nvcc
//! preprocesses for it lacks the code that is only for the host.
//!
//! This file is the side that runs outside the sandbox.

mod arguments;
mod call;
mod depfile;
mod entry;
mod journal;
mod launcher;
mod layout;
mod reads;

use std::collections::BTreeSet;
use std::env;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_store::{Context, Digest, Result, disk, progress};

pub(crate) use entry::Entries;
use journal::Tally;
pub use launcher::{LAUNCHER, launch};
use layout::Layout;

use super::sandbox::Sandbox;
use super::{BEHAVIOUR, Step, WorkFolder, targets};
use crate::{BuildContext, shared_cache};

/// The wrappers start their compiler through the program in this variable, if there is one.
const VARIABLE: &str = "COMPILER_CACHE";
/// CMake may find a compiler that has no wrapper, such as ROCm's.
const CMAKE_LANGUAGES: [&str; 4] = ["C", "CXX", "CUDA", "HIP"];

/// The entries that the run of a step with this key used or made.
const ENTRIES_MEMO: &str = "compiled-entries";
/// How many objects the last whole run of a step asked for.
const COUNT_MEMO: &str = "compiled-count";

pub(super) struct CompilerCache<'a> {
    context: BuildContext<'a>,
    step: &'a Step,
    layout: Layout,
    /// dunnage's own program.
    pub program: PathBuf,
}

impl<'a> CompilerCache<'a> {
    /// Takes what the shared caches hold for the step, and puts the launcher into its folder.
    pub fn open(work: &WorkFolder<'a>) -> Result<Self> {
        let host_paths = work.step.host_paths.iter();
        let cache = Self {
            context: work.context,
            step: work.step,
            layout: Layout {
                work: work.path("").components().collect(),
                toolchain: work.toolchain.clone(),
                host_paths: host_paths.map(|it| it.real.clone()).collect(),
                entries: folder_of(work.context, work.step),
            },
            program: env::current_exe().or_failed("cannot find dunnage's own program")?,
        };
        disk::make_folder(cache.folder())?;
        shared_cache::get_objects(
            cache.context,
            shared_key(cache.context, cache.step),
            &cache.entries(),
        )?;

        cache.layout.write()?;
        let launcher = cache.layout.launcher();
        symlink(&cache.program, &launcher).or_failed(launcher.display())?;
        Ok(cache)
    }

    /// The only place outside its own folder that the step may write.
    pub fn folder(&self) -> &Path {
        &self.layout.entries
    }

    /// Sends the compilers of `command` through the cache. The recipe's `env` has the last word.
    pub fn serve(&self, command: &mut Command) {
        if self.step.env.contains_key(VARIABLE) {
            return;
        }
        command.env(VARIABLE, self.layout.launcher());
        for language in CMAKE_LANGUAGES {
            let variable = format!("CMAKE_{language}_COMPILER_LAUNCHER");
            if !self.step.env.contains_key(&variable) {
                command.env(variable, self.layout.launcher());
            }
        }
    }

    /// Tells how many objects the step has asked for so far.
    pub fn counter(&self) -> impl Fn() -> usize + Send + use<> {
        let journal = self.layout.journal();
        move || journal::count(&journal)
    }

    /// How many it asked for when it last ran to its end.
    pub fn last_count(&self) -> Option<usize> {
        let store = self.context.store();
        store.recall(COUNT_MEMO, shared_key(self.context, self.step))
    }

    /// Reports the hits, and records the entries for [`share`].
    pub fn close(self, has_succeeded: bool) -> Result<()> {
        let tally = Tally::read(&self.layout.journal())?;
        if tally.total() == 0 {
            return Ok(());
        }
        progress::note(format!("{}: {tally}", self.step.label));
        for name in &tally.entries {
            self.entries().mark_used(name);
        }

        let store = self.context.store();
        if has_succeeded {
            store.remember(
                COUNT_MEMO,
                shared_key(self.context, self.step),
                &tally.total(),
                &[],
            )?;
        }
        store.remember(ENTRIES_MEMO, self.step.key(), &tally.entries, &[])
    }

    fn entries(&self) -> Entries {
        Entries::in_folder(self.folder())
    }
}

/// Sends the objects of the step's last run to the shared caches. A run that failed did not come to
/// all of them, so what is there already stays too.
pub(super) fn share(context: BuildContext, step: &Step, has_succeeded: bool) -> Result<()> {
    if context.cache_to.is_empty() {
        return Ok(());
    }
    let recalled = context.store().recall(ENTRIES_MEMO, step.key());
    let Some(mut names): Option<BTreeSet<String>> = recalled else {
        return Ok(());
    };
    if !has_succeeded {
        names.extend(shared_cache::list_objects(
            context,
            shared_key(context, step),
        )?);
    }
    let entries = Entries::in_folder(&folder_of(context, step));
    shared_cache::put_objects(
        context,
        shared_key(context, step),
        &entries,
        &names,
        &step.label,
    )
}

/// Drops every object of the step, since one may have come from a compiler that changed under it.
pub(super) fn forget(context: BuildContext, step: &Step) -> Result<()> {
    disk::remove_folder(&folder_of(context, step))
}

/// All that decides an object and that the launcher does not look at. Steps with the same scope
/// share their objects, across projects. What was compiled unconfined never reaches a confined run.
fn scope(context: BuildContext, step: &Step) -> Digest {
    let toolchain: Vec<_> = step.toolchain.iter().map(|pin| pin.content).collect();
    let host_paths = step.digest_of_inputs(|name| name.starts_with("(host path "));
    let is_confined = Sandbox::of_step(step, context).limits_files;
    Digest::of_value(&(BEHAVIOUR, &step.label, toolchain, host_paths, is_confined))
}

fn folder_of(context: BuildContext, step: &Step) -> PathBuf {
    context
        .store()
        .objects_folder(&step.label, scope(context, step))
}

/// Machines that build for different targets must not replace each other's objects.
fn shared_key(context: BuildContext, step: &Step) -> Digest {
    Digest::of_value(&(
        "objects",
        scope(context, step),
        step.keyed.get(targets::INPUT),
    ))
}
