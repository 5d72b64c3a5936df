//! `--builder`: a step's commands run on BuildKit, through `docker buildx`.
//!
//! The step's folder and caches stay here. For each command a builder gets the files that the
//! sandbox would grant, at the same paths, and sends back what changed. So it needs no image and no
//! network, it makes what this machine would make, and nothing is lost with it.

mod contexts;
mod job;
mod mirror;
mod pool;
mod stage;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;
use std::thread;

use dunnage_store::{Context, Error, Result, bad_input, disk, failed};

pub(super) use job::Job;
pub use pool::Builders;
pub(super) use stage::Stage;

use super::sandbox;
use crate::process;

/// The toolchains run on this alone.
const PLATFORM: &str = "linux/amd64";

/// With fewer bytes free than this, a failed build is put down to this machine's disk.
const NEARLY_FULL: u64 = 16 << 20;

/// How buildx says that the builder went away.
const LOST_CONNECTION: [&str; 4] = [
    "code = Unavailable",
    "connection reset",
    "error reading from server",
    "failed to receive status",
];

pub(super) struct Builder {
    pub name: String,
    /// Every Docker context is a builder too, but buildx uses one only from inside it.
    is_context: bool,
    /// Why it is given no more steps.
    lost: OnceLock<String>,
}

impl Builder {
    fn find(name: &str) -> Result<Self> {
        let mut context = Command::new("docker");
        context.args(["context", "inspect", "--", name]);
        let builder = Self {
            name: name.into(),
            is_context: process::output(&mut context).is_ok(),
            lost: OnceLock::new(),
        };

        // One that is known and down is not an error, since the others can do its work.
        match process::output(&mut builder.buildx("inspect")) {
            Err(error) if error.message.contains("no builder") => {
                let error = bad_input!("docker buildx has no builder `{name}`");
                Err(error.hint("`docker buildx ls` lists them"))
            }
            _ => Ok(builder),
        }
    }

    /// `docker buildx VERB` on this builder.
    fn buildx(&self, verb: &str) -> Command {
        let mut docker = Command::new("docker");
        if self.is_context {
            docker.arg(format!("--context={}", self.name));
        }
        docker
            .args(["buildx", verb])
            .arg(format!("--builder={}", self.name))
            .env("BUILDX_GIT_INFO", "0")
            .env("BUILDX_NO_DEFAULT_ATTESTATIONS", "1");
        docker
    }

    fn is_lost(&self) -> bool {
        self.lost.get().is_some()
    }

    /// What became of it, if it is lost.
    pub fn loss(&self) -> Option<String> {
        Some(format!(
            "lost the builder {}: {}",
            self.name,
            self.lost.get()?
        ))
    }

    /// Gives it no more steps.
    fn give_up(&self, reason: String) -> Error {
        failed!("{}", self.lost.get_or_init(|| reason))
    }

    /// After a Dockerfile has failed with `error`, this tells whether the builder was the cause.
    fn require_alive(&self, error: &Error, scratch: &Path) -> Result<()> {
        disk::require_space(scratch, NEARLY_FULL)?;
        // It may be up again by now, and buildx itself starts one that is a container.
        let complaint = complaint_in(&error.message);
        if is_lost_connection(&complaint) {
            return Err(self.give_up(complaint));
        }
        disk::replace(&scratch.join("Dockerfile"), b"FROM scratch\nCOPY . /\n")?;
        let mut trial = self.buildx("build");
        trial.args(["--quiet", "--output=type=cacheonly"]);
        match process::output(trial.arg(scratch)) {
            Ok(_) => Ok(()),
            Err(error) => Err(self.give_up(complaint_in(&error.message))),
        }
    }

    /// Runs a build that can fail only by the builder's fault. What its `RUN` prints goes to `log`
    /// as it comes, and the rest of what buildx prints goes to the file `transcript`.
    fn build(&self, build: &Command, scratch: &Path, log: &File, transcript: &Path) -> Result<()> {
        let own = File::options().create(true).append(true).open(transcript);
        let own = own.or_failed(transcript.display())?;
        let status = run_sorting_lines(build, log, &own).or_failed("cannot run docker")?;
        if status.success() {
            return Ok(());
        }
        // Another builder would fare no better if the fault is on this machine.
        disk::require_space(scratch, NEARLY_FULL)?;
        let printed = fs::read(transcript).or_failed(transcript.display())?;
        let complaint = complaint_in(&String::from_utf8_lossy(&printed));
        let reason = format!("{complaint}\n  full log: {}", transcript.display());
        if complaint.contains(&*scratch.to_string_lossy()) {
            return Err(failed!("{reason}"));
        }
        Err(self.give_up(reason))
    }
}

fn run_sorting_lines(build: &Command, mut log: &File, mut own: &File) -> io::Result<ExitStatus> {
    let (reader, writer) = io::pipe()?;
    thread::scope(|scope| {
        scope.spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                // The build matters more than this view of it.
                let _ = match printed_by_run(&line) {
                    Some(text) => writeln!(log, "{text}"),
                    None => writeln!(own, "{line}"),
                };
            }
        });
        sandbox::run_on_host(build, &File::from(OwnedFd::from(writer)))
    })
}

/// The text in a line of buildx's plain progress, if that is `#STEP SECONDS TEXT`.
fn printed_by_run(line: &str) -> Option<&str> {
    let (_step, rest) = line.strip_prefix('#')?.split_once(' ')?;
    let (seconds, text) = rest.split_once(' ')?;
    seconds.parse::<f64>().is_ok().then_some(text)
}

/// The complaint about a `RUN` that failed quotes its command, which may hold any words.
fn is_lost_connection(complaint: &str) -> bool {
    let is_about_run = complaint.contains("did not complete successfully: exit code");
    !is_about_run && LOST_CONNECTION.iter().any(|it| complaint.contains(it))
}

/// Why `run.sh` found the builder unfit, or buildx's last error, or else the last thing that was printed.
fn complaint_in(printed: &str) -> String {
    let unfit = printed.rsplit_once(" unfit: ");
    let complaint = match unfit.or_else(|| printed.rsplit_once("ERROR: ")) {
        Some((_, error)) => error.lines().next(),
        None => printed.trim_end().lines().last(),
    };
    complaint.unwrap_or("docker said nothing").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_connection_is_told_from_a_command_that_speaks_of_one() {
        let is_lost = |printed| is_lost_connection(&complaint_in(printed));
        assert!(is_lost(
            "  | ERROR: failed to receive status: rpc error: code = Unavailable desc = EOF"
        ));
        assert!(!is_lost(
            "  | 0.2 curl: connection reset\n  | ERROR: failed to solve: \
             process \"/bin/sh -c echo connection reset\" did not complete successfully: exit code: 1"
        ));
    }
}
