//! The folder in which one step runs.
//!
//! ```text
//! src/  deps/NAME/     copies of its inputs, and of the outputs that it uses
//! out/  licenses/      what it makes
//! bin/  host/  tmp/    wrappers, the host's tools, scratch space
//! cache/               the only part that lasts to the next run
//! ```

mod commands;
mod output;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use dunnage_recipe::Project;
use dunnage_store::{Context, Digest, Result, disk, failed, progress};

use super::host_tools::HostTools;
use super::{Output, Step, toolchain, wrappers};
use crate::BuildContext;

/// 1980-01-01, the earliest time that a zip can hold.
pub(super) const SOURCE_DATE_EPOCH: u64 = 315_532_800;
const FRESH_EACH_RUN: [&str; 7] = ["src", "deps", "out", "licenses", "bin", "host", "tmp"];

/// The steps that a step uses, with their outputs.
type Used<'a> = &'a [(&'a Step, &'a Output)];

pub(super) struct WorkFolder<'a> {
    pub context: BuildContext<'a>,
    pub project: &'a Project,
    pub step: &'a Step,
    /// The prefix that holds the step's toolchain.
    pub toolchain: PathBuf,
    pub from_nothing: bool,
    used: Used<'a>,
    folder: &'a Path,
    log: PathBuf,
}

impl WorkFolder<'_> {
    pub fn run(
        context: BuildContext,
        project: &Project,
        step: &Step,
        used: Used,
        from_nothing: bool,
    ) -> Result<Output> {
        let store = context.store();
        let toolchain = toolchain::install(context, &step.toolchain)?;
        let name = folder_name(project, step, &toolchain);
        let log = format!("logs/{}-{}.log", step.label, step.key().short());

        store.with_work_folder(&name, |folder, _| {
            let work = WorkFolder {
                context,
                project,
                step,
                toolchain,
                from_nothing,
                used,
                folder,
                log: store.root().join(log),
            };
            let _spinner = progress::waiting(&step.label);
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

    fn make_output(&self) -> Result<Output> {
        disk::replace(&self.log, b"")?;
        for name in FRESH_EACH_RUN.into_iter().chain(["cache"]) {
            disk::make_folder(&self.path(name))?;
        }
        wrappers::write(&self.path("bin"), &self.toolchain)?;
        HostTools::find(&self.step.host_tools)?.link_into(&self.path("host"))?;
        self.copy_inputs()?;
        self.copy_used_outputs()?;

        let packages = self.step.action.run(self)?;
        self.collect_output(packages)
    }

    fn clear(&self) -> Result<()> {
        for name in FRESH_EACH_RUN {
            disk::remove_folder(&self.path(name))?;
        }
        Ok(())
    }

    fn copy_inputs(&self) -> Result<()> {
        let mut planned = self.step.contents.files().map(|(_, content)| *content);
        disk::lay_out(&self.step.files, &self.path("src"), |file, at| {
            let copy = File::create(at)?;
            if Some(file.copy_to(&copy)?) != planned.next() {
                return Err(changed_during_build(&file.path).into());
            }
            copy.set_modified(epoch())
        })
    }

    fn copy_used_outputs(&self) -> Result<()> {
        for (step, output) in self.used {
            let folder = self.path("deps").join(&step.name);
            disk::make_folder(&folder)?;
            disk::lay_out(&output.tree, &folder, |content, at| {
                let copy = File::create(at)?;
                self.context.store().copy_blob(*content, &copy)?;
                copy.set_modified(epoch())
            })?;
        }
        Ok(())
    }

    /// Dates the inputs now, for a tool that goes by times and has seen other files at these paths.
    pub fn touch_inputs(&self) -> Result<()> {
        for folder in ["src", "deps"] {
            for (name, file) in disk::walk(&self.path(folder), &|_| true)?.files() {
                let file = File::open(&file.path).or_failed(name)?;
                file.set_modified(SystemTime::now()).or_failed(name)?;
            }
        }
        Ok(())
    }
}

/// Steps with the same label and toolchain share a folder across projects, so that they share
/// Cargo's or Go's cache. A script's own cache belongs to one project.
fn folder_name(project: &Project, step: &Step, toolchain: &Path) -> String {
    let mut owners = vec![toolchain.to_string_lossy()];
    if step.action.keeps_own_cache() {
        owners.push(project.root().to_string_lossy());
    }
    format!("{}-{}", step.label, Digest::of_value(&owners).short())
}

fn changed_during_build(at: &Path) -> dunnage_store::Error {
    failed!("{} changed during the build", at.display()).hint("run the command again")
}

fn epoch() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(SOURCE_DATE_EPOCH)
}
