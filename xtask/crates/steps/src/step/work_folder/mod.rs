//! The folder in which one step runs.
//!
//! ```text
//! src/  deps/NAME/     copies of its inputs, and of the outputs that it uses
//! out/  licenses/      what it makes
//! bin/  host/  tmp/    wrappers, the host's tools, scratch space
//! cache/  ccache/      the only parts that can last to the next run
//! ```

mod commands;
mod on_builder;
mod output;
mod passed_on;

use std::cell::RefCell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use dunnage_recipe::Project;
use dunnage_store::progress::ProgressBar;
use dunnage_store::{Context, Digest, Error, Result, Tree, disk, failed, progress};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::builder::Builder;
use super::host_tools::HostTools;
use super::sandbox::Sandbox;
use super::{
    BEHAVIOUR, Cache, Exposure, Mode, Output, Step, compiler_cache, cross, toolchain, wrappers,
};
use crate::BuildContext;

/// 1980-01-01, the earliest time that a zip can hold.
pub(super) const SOURCE_DATE_EPOCH: u64 = 315_532_800;
const FRESH_EACH_RUN: [&str; 7] = ["src", "deps", "out", "licenses", "bin", "host", "tmp"];
const CACHES: [&str; 2] = ["cache", "ccache"];

/// The steps that a step uses, with their outputs.
pub(super) type Used<'a> = &'a [(&'a Step, &'a Output)];

pub(super) struct WorkFolder<'a> {
    pub context: BuildContext<'a>,
    pub project: &'a Project,
    pub step: &'a Step,
    /// The prefix that holds the step's toolchain.
    pub toolchain: PathBuf,
    toolchain_files: Tree,
    pub mode: Mode,
    /// Where its commands run, if not on this machine.
    pub builder: Option<&'a Builder>,
    used: Used<'a>,
    folder: &'a Path,
    log: PathBuf,
    spinner: ProgressBar,
    host_tools: HostTools,
    exposure: RefCell<Exposure>,
    /// Output that is in the store already, and so never lies in `out/`.
    stored: RefCell<Tree>,
}

impl WorkFolder<'_> {
    pub fn run(
        context: BuildContext,
        project: &Project,
        step: &Step,
        used: Used,
        mode: Mode,
        builder: Option<&Builder>,
    ) -> Result<Output> {
        let store = context.store();
        let host_tools = HostTools::find(&step.host_tools)?;
        let toolchain = toolchain::install(context, &step.toolchain)?;
        let name = folder_name(context, project, step, &toolchain.path);
        let log = format!("logs/{}-{}.log", step.label, step.key().short());

        store.with_work_folder(&name, |folder, _| {
            let work = WorkFolder {
                context,
                project,
                step,
                toolchain: toolchain.path,
                toolchain_files: toolchain.tree,
                mode,
                builder,
                used,
                folder,
                log: store.root().join(log),
                spinner: progress::waiting(&step.label),
                host_tools,
                exposure: RefCell::default(),
                stored: RefCell::default(),
            };
            let outcome = work.make_output();
            work.clear()?;
            // The step's own failure is passed out inside `Ok`, so that its cache is kept.
            Ok(outcome)
        })?
    }

    pub fn path(&self, inside: &str) -> PathBuf {
        self.folder.join(inside)
    }

    /// The copy of a file of the project, by its relative or absolute name.
    pub fn input(&self, name: &str) -> PathBuf {
        disk::host_path(&self.path("src"), name)
    }

    pub fn empty(&self, folder: &str) -> Result<()> {
        disk::remove_folder(&self.path(folder))?;
        disk::make_folder(&self.path(folder))
    }

    pub fn is_empty(&self, folder: &str) -> Result<bool> {
        let mut children = fs::read_dir(self.path(folder)).or_failed(folder)?;
        Ok(children.next().is_none())
    }

    /// Records that the step could reach the network.
    pub fn note_network(&self) {
        self.exposure
            .borrow_mut()
            .networked
            .insert(self.step.label.clone());
    }

    /// Records that the step began with what an earlier run left in a cache of the recipe's own.
    pub fn note_warm_cache(&self) {
        self.exposure.borrow_mut().had_warm_cache = true;
    }

    fn make_output(&self) -> Result<Output> {
        disk::replace(&self.log, b"")?;
        if let Some(builder) = self.builder {
            disk::replace(&self.transcript(builder), b"")?;
        }
        for name in FRESH_EACH_RUN.into_iter().chain(CACHES) {
            disk::make_folder(&self.path(name))?;
        }
        self.keep_other_projects_off_builder()?;
        wrappers::write(&self.path("bin"), &self.toolchain, self.step.processor)?;
        cross::write_settings(&self.path("bin"), self.step.processor)?;
        self.host_tools.link_into(&self.path("host"))?;
        self.copy_inputs()?;
        self.copy_used_outputs()?;
        self.date_inputs(epoch())?;

        let packages = self.step.action.run(self);
        for host_path in &self.step.host_paths {
            if !host_path.is_unchanged() {
                // What the step has cached may come from either version.
                for cache in CACHES {
                    self.empty(cache)?;
                }
                compiler_cache::Objects::of(self.context, self.project, self.step).forget()?;
                return Err(changed_during_build(&host_path.real));
            }
        }
        self.collect_output(packages?)
    }

    /// Removes all but the step's caches, so that nothing else that it wrote reaches its next run.
    fn clear(&self) -> Result<()> {
        let has_cache = self.step.action.cache() != Cache::None;
        for child in fs::read_dir(self.folder).or_failed(self.folder.display())? {
            let at = child.or_failed(self.folder.display())?.path();
            if !disk::entry(&at)?.is_folder() {
                fs::remove_file(&at).or_failed(at.display())?;
            } else if !(has_cache && CACHES.iter().any(|cache| at.ends_with(cache))) {
                disk::remove_folder(&at)?;
            }
        }
        Ok(())
    }

    fn copy_inputs(&self) -> Result<()> {
        let mut planned = self.step.contents.files().map(|(_, content)| *content);
        disk::lay_out(&self.step.files, &self.path("src"), |file, at| {
            if Some(file.copy_to(File::create(at)?)?) != planned.next() {
                return Err(changed_during_build(&file.path).into());
            }
            Ok(())
        })
    }

    fn copy_used_outputs(&self) -> Result<()> {
        for (step, output) in self.used {
            let folder = self.path("deps").join(&step.name);
            disk::make_folder(&folder)?;
            disk::lay_out(&output.tree, &folder, |content, at| {
                Ok(self
                    .context
                    .store()
                    .copy_blob(*content, File::create(at)?)?)
            })?;
        }
        Ok(())
    }

    /// Gives one time to every file, folder and link among the inputs and the used outputs.
    pub fn date_inputs(&self, time: SystemTime) -> Result<()> {
        for folder in [self.path("src"), self.path("deps")] {
            for (name, _) in disk::walk(&folder, &|_| true)? {
                set_time(&disk::host_path(&folder, &name), time)?;
            }
            set_time(&folder, time)?;
        }
        Ok(())
    }
}

/// Steps with the same label, toolchain and platform share a folder across projects, so that they share
/// Cargo's or Go's cache. What an unconfined run has cached never reaches a confined one.
fn folder_name(context: BuildContext, project: &Project, step: &Step, toolchain: &Path) -> String {
    let toolchain = toolchain.to_string_lossy();
    let owner = match step.action.cache() {
        Cache::OfProject => Some(project.root().to_string_lossy()),
        Cache::None | Cache::OfCompiler => None,
    };
    let sandbox = || Sandbox::of_step(step, context);
    let sandbox = step.action.runs_in_sandbox().then(sandbox);
    let platform = step.platform_inputs();
    let digest = Digest::of_value(&(BEHAVIOUR, toolchain, platform, owner, sandbox));
    format!("{}-{}", step.label, digest.short())
}

/// A link is dated itself, and not followed.
fn set_time(at: &Path, time: SystemTime) -> Result<()> {
    let since_1970 = time
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    let time = Timespec::try_from(since_1970).or_failed(at.display())?;
    let times = Timestamps {
        last_access: time,
        last_modification: time,
    };
    rustix::fs::utimensat(CWD, at, &times, AtFlags::SYMLINK_NOFOLLOW).or_failed(at.display())
}

fn changed_during_build(at: &Path) -> Error {
    failed!("{} changed during the build", at.display()).hint("run the command again")
}

pub(super) fn epoch() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(SOURCE_DATE_EPOCH)
}
