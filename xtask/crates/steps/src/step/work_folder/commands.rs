//! Runs a step's commands, and keeps their log.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use dunnage_store::{Context, Result, failed};

use super::{SOURCE_DATE_EPOCH, WorkFolder};
use crate::step::{diagnose, sandbox};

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
            .env("SOURCE_DATE_EPOCH", SOURCE_DATE_EPOCH.to_string());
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
        let store = self.context.store().root();
        self.run_logged(command, |log| {
            sandbox::run_isolated(command, self.project.root(), store, log)
        })
    }

    /// Runs a command with the user's environment and network.
    pub fn run_on_host(&self, command: &Command) -> Result<()> {
        self.run_logged(command, |log| sandbox::run_on_host(command, log))
    }

    fn run_logged(
        &self,
        command: &Command,
        run: impl FnOnce(&File) -> io::Result<ExitStatus>,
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
        let quoted = diagnose::quote(&output);
        let mut error = failed!("failed with {status}\n  $ {line}{quoted}\n  full log: {log_name}");
        error.hint = diagnose::hint(self, &output);
        Err(error)
    }
}

fn command_line(command: &Command) -> String {
    let mut words = vec![command.get_program().to_string_lossy()];
    words.extend(command.get_args().map(OsStr::to_string_lossy));
    words.join(" ").trim_end().into()
}
