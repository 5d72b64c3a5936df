//! Gives a builder what the sandbox would grant a command.

use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_store::{Digest, Result, progress};

use super::{CACHES, WorkFolder};
use crate::step::builder::{Builder, Job};
use crate::step::host_tools::children;
use crate::step::{Cache, diagnose, ends_with_any};

/// It is not among a step's utilities, and tells the builder's number of cores.
const NPROC: &str = "/usr/bin/nproc";

/// The one project that a step's caches were filled by. It is null if there were several.
const FILLED_BY_MEMO: &str = "caches-filled-by";

impl WorkFolder<'_> {
    pub(super) fn run_on_builder(
        &self,
        builder: &Builder,
        command: &Command,
        pinned: &[PathBuf],
        writable: &[PathBuf],
    ) -> Result<()> {
        let store = self.context.store();
        let mut tools = self.host_tools.readable(store, self.project.root())?;
        tools.push(NPROC.into());

        let toolchain = Digest::of_value(&self.toolchain_files);
        let mut mounted = vec![(self.toolchain.as_path(), toolchain)];
        let mut of_host = Vec::new();
        for host_path in &self.step.host_paths {
            of_host.extend(host_path.ways_in());
            if host_path.real.is_dir() {
                mounted.push((&host_path.real, host_path.fingerprint()));
            }
        }

        // Sources and build folders stay behind. They can be large, and nothing here reads them.
        let parts = ["out", "licenses"].into_iter().chain(CACHES);
        let mut returned: Vec<_> = parts.map(|part| self.path(part)).collect();
        returned.extend_from_slice(writable);

        let job = Job {
            command,
            mounted,
            copied: vec![tools, pinned.into(), of_host],
            visible: marks_of_distribution(),
            own: self.folder,
            caches: writable,
            inputs: self.path("src"),
            returned,
            scratch: self.path("tmp"),
        };
        let granted = job.paths();
        let transcript = self.transcript(builder);
        self.run_logged(
            command,
            |log| Ok(job.run(builder, store, log, &transcript)?),
            |output| diagnose::sandbox_hint(self, output, &granted),
        )
    }

    /// Projects share Cargo's and Go's caches. A builder must not be sent what another one put there.
    pub(super) fn keep_other_projects_off_builder(&self) -> Result<()> {
        let store = self.context.store();
        let key = Digest::of(self.folder.as_os_str().as_encoded_bytes());
        let project = Digest::of(self.project.root().as_os_str().as_encoded_bytes());
        let filled_by: Option<Option<Digest>> = store.recall(FILLED_BY_MEMO, key);
        let is_shared = self.step.action.cache() == Cache::OfCompiler;
        if !is_shared || filled_by == Some(Some(project)) {
            return Ok(());
        }

        if self.builder.is_some() && !self.is_empty("cache")? {
            let label = &self.step.label;
            progress::note(format!(
                "{label}: starts cold, as its cache may hold another project's code"
            ));
            self.empty("cache")?;
        }
        let only_project = self.is_empty("cache")?.then_some(project);
        store.remember(FILLED_BY_MEMO, key, &only_project, &[])
    }

    /// The log of what buildx itself printed. It outlasts the step's move to another builder.
    pub(super) fn transcript(&self, builder: &Builder) -> PathBuf {
        let name = self.log.file_name().unwrap_or_default().display();
        self.log
            .with_file_name(format!("buildx.{}.{name}", builder.name))
    }
}

/// The sandbox cannot hide that a file exists, and tools act on these. Where there is a
/// `/etc/debian_version`, CMake installs libraries in another folder and with another mode.
fn marks_of_distribution() -> Vec<PathBuf> {
    let is_mark = |name: &str| ends_with_any(name, &["-release", "_version"]);
    children(Path::new("/etc"), is_mark)
}
