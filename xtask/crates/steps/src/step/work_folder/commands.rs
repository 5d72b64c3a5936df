//! Runs a step's commands, and keeps their log.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use dunnage_recipe::urls;
use dunnage_store::{Context, Result, failed};

use super::{SOURCE_DATE_EPOCH, WorkFolder};
use crate::step::sandbox::{self, Grants, Sandbox};
use crate::step::time_left::{self, Count};
use crate::step::{cross, diagnose};

impl WorkFolder<'_> {
    /// A command that starts among the inputs, with the step's whole environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let search_path = [
            self.path("bin"),
            self.toolchain.join("bin"),
            self.path("host"),
        ];
        let search_path = search_path.map(PathBuf::into_os_string).join(":".as_ref());

        let mut command = Command::new(program);
        command
            .current_dir(self.path("src"))
            .env("PATH", search_path)
            .env("WORK", self.folder)
            .env("TOOLCHAIN", &self.toolchain)
            .env("HOME", self.path("tmp"))
            .env("TMPDIR", self.path("tmp"))
            .env("OUT", self.path("out"))
            .env("DEPS", self.path("deps"))
            .env("LC_ALL", "C")
            .env("TZ", "UTC")
            .env("CC", "cc")
            .env("CXX", "c++")
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("SOURCE_DATE_EPOCH", SOURCE_DATE_EPOCH.to_string())
            .envs(cross::variables(&self.path("bin"), self.step.processor));
        for (name, value) in &self.step.env {
            let value = value
                .replace("{deps}", &self.path("deps").to_string_lossy())
                .replace("{toolchain}", &self.toolchain.to_string_lossy());
            command.env(name, value);
        }
        command
    }

    /// Runs a [`WorkFolder::command`].
    pub fn run_in_sandbox(&self, command: &Command) -> Result<()> {
        self.run_in_sandbox_with(command, &[])
    }

    /// Runs a [`WorkFolder::command`] that may also read `pinned`, whose content the inputs fix.
    pub fn run_in_sandbox_with(&self, command: &Command, pinned: &[PathBuf]) -> Result<()> {
        self.run_in_sandbox_writing(command, pinned, &[])
    }

    /// Likewise one that may also write in `folders`.
    pub fn run_in_sandbox_writing(
        &self,
        command: &Command,
        pinned: &[PathBuf],
        folders: &[PathBuf],
    ) -> Result<()> {
        if let Some(builder) = self.builder {
            return self.run_on_builder(builder, command, pinned, folders);
        }
        let sandbox = Sandbox::of_host();
        if !sandbox.limits_files {
            self.exposure
                .borrow_mut()
                .unconfined
                .insert(self.step.label.clone());
        }
        if !sandbox.cuts_network {
            self.note_network();
        }

        let store = self.context.store();
        let mut readable = vec![self.toolchain.clone()];
        readable.extend_from_slice(pinned);
        if sandbox.limits_files {
            readable.extend(self.host_tools.readable(store, self.project.root())?);
        }
        for host_path in &self.step.host_paths {
            readable.extend(host_path.readable().cloned());
        }
        // A script opens its log again when it writes to `/dev/stdout`.
        let mut writable = vec![self.folder.to_owned(), self.log.clone()];
        writable.extend_from_slice(folders);
        let granted = [&readable[..], &writable].concat();
        let grants = Grants {
            readable,
            writable,
            project: self.project.root(),
            store: store.root(),
        };
        self.run_logged(
            command,
            |log| sandbox.run(command, grants, log),
            |output| diagnose::sandbox_hint(self, output, &granted),
        )
    }

    /// Shows how far the command that `run` starts has come: by its log, or else by `count`.
    pub fn show_progress<T>(
        &self,
        count: impl Fn() -> Option<Count> + Send,
        run: impl FnOnce() -> T,
    ) -> T {
        time_left::show_during(&self.step.label, &self.spinner, &self.log, count, run)
    }

    /// Runs a command with the user's environment and network.
    pub fn run_on_host(&self, command: &Command) -> Result<()> {
        let outcome = self.run_logged(
            command,
            |log| sandbox::run_on_host(command, log),
            |output| diagnose::missing_input_hint(self, output),
        );
        // Such a command fetches, and may have printed a URL as it was given.
        let log = fs::read(&self.log).or_failed(self.log.display())?;
        let log = urls::redact(&String::from_utf8_lossy(&log));
        fs::write(&self.log, log).or_failed(self.log.display())?;
        outcome
    }

    /// If the command fails, `explain` may find a hint in what it printed.
    pub(super) fn run_logged(
        &self,
        command: &Command,
        run: impl FnOnce(&File) -> io::Result<ExitStatus>,
        explain: impl FnOnce(&str) -> Option<String>,
    ) -> Result<()> {
        let log_name = self.log.display();
        let line = command_line(command);
        let log = File::options()
            .append(true)
            .open(&self.log)
            .or_failed(&log_name)?;
        writeln!(&log, "$ {line}").or_failed(&log_name)?;
        let output_start = log.metadata().or_failed(&log_name)?.len();

        let status = run(&log).or_failed(format_args!("cannot run {line}"))?;
        if status.success() {
            return Ok(());
        }
        let output = diagnose::read_output(&self.log, output_start).unwrap_or_default();
        let quoted = diagnose::quote(&urls::redact(&output));
        let mut error = failed!("failed with {status}\n  $ {line}{quoted}\n  full log: {log_name}");
        error.hint = explain(&output);
        Err(error)
    }
}

fn command_line(command: &Command) -> String {
    let mut words = vec![command.get_program().to_string_lossy()];
    words.extend(command.get_args().map(OsStr::to_string_lossy));
    urls::redact(words.join(" ").trim_end())
}
