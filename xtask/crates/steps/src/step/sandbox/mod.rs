//! Starts a step's command so that it inherits nothing, reads only what it may, and ends with
//! dunnage.
//!
//! Landlock limits the files, and needs no privilege. The network is cut by a namespace, by
//! Landlock, or by both.

#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod linux;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{LazyLock, Once};

use dunnage_store::progress;
use serde::Serialize;

use super::Step;
use crate::BuildContext;

pub(super) const SYSTEM_PATH: &str = "/usr/bin:/bin";

/// The programs that a command is started through.
pub(super) const LAUNCHERS: [&str; 3] = ["/bin/sh", "/usr/bin/env", "unshare"];

/// Kills the process group when its input closes. That happens however dunnage ends, even by
/// SIGKILL.
const WATCHDOG: &str =
    r#"exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & umask 022; exec "$@" 3<&-"#;

/// In a namespace of its own, even a process that leaves the group ends with the command.
const OWN_PROCESSES: [&str; 4] = ["unshare", "--pid", "--fork", "--kill-child"];

/// Mounts an empty folder over the project `$1`. The store `$2` may be inside it, and is mounted
/// again from the working directory.
const HIDE_PROJECT: &str = r#"cd "$2" && mount -t tmpfs hidden "$1" && mkdir -p "$2" &&
mount --no-canonicalize --rbind . "$2" && cd "$3" && shift 3 && exec "$@""#;

/// What any program may ask about its process, its user and the machine.
const ALWAYS_READABLE: [&str; 9] = [
    "/dev/random",
    "/dev/urandom",
    "/etc/group",
    "/etc/nsswitch.conf",
    "/etc/passwd",
    "/proc",
    "/sys/devices/system",
    "/sys/fs/cgroup",
    "/sys/kernel/mm",
];
const ALWAYS_WRITABLE: [&str; 3] = ["/dev/full", "/dev/null", "/dev/zero"];

/// What this host can keep a step from.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Sandbox {
    pub limits_files: bool,
    pub cuts_network: bool,
    has_namespaces: bool,
}

/// What a command may touch. A folder stands for all that is in it.
pub(super) struct Grants<'a> {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Where files cannot be limited, the project at least is hidden, and the store is not.
    pub project: &'a Path,
    pub store: &'a Path,
}

impl Sandbox {
    /// A builder's container holds only what the step is granted.
    const OF_BUILDER: Self = Self {
        limits_files: true,
        cuts_network: true,
        has_namespaces: true,
    };

    pub fn of_host() -> Self {
        static SANDBOX: LazyLock<Sandbox> = LazyLock::new(Sandbox::try_out);
        *SANDBOX
    }

    /// What will confine `step` in this build.
    pub fn of_step(step: &Step, context: BuildContext) -> Self {
        if context.builders.is_some() && step.action.runs_on_builder() {
            return Self::OF_BUILDER;
        }
        Self::of_host()
    }

    fn try_out() -> Self {
        let limits_files = linux::can_limit_files();
        let mut trial = clean_shell();
        trial.args(["-c", r#""$@""#, "trial"]).args(OWN_PROCESSES);
        if limits_files {
            trial.arg("true");
        } else {
            trial.args(["--mount", "mount", "-t", "tmpfs", "trial", "/dev"]);
        }
        linux::enter_namespaces(&mut trial);

        let has_namespaces = trial.output().is_ok_and(|output| output.status.success());
        Self {
            limits_files,
            cuts_network: has_namespaces || (limits_files && linux::can_deny_tcp()),
            has_namespaces,
        }
    }

    /// Runs `command` with only the variables that were set on it.
    pub fn run(self, command: &Command, mut grants: Grants, log: &File) -> io::Result<ExitStatus> {
        self.note_what_is_lacking();
        let mut shell = clean_shell();
        let mut launcher = Vec::new();
        if self.has_namespaces {
            linux::enter_namespaces(&mut shell);
            launcher.extend(OWN_PROCESSES.map(OsString::from));
        }
        if self.limits_files {
            grants.readable.extend(ALWAYS_READABLE.map(PathBuf::from));
            grants.writable.extend(ALWAYS_WRITABLE.map(PathBuf::from));
            linux::restrict(&mut shell, &grants)?;
        } else if self.has_namespaces {
            let folder = command.get_current_dir().unwrap_or(grants.store);
            let hide = ["--mount", "/bin/sh", "-c", HIDE_PROJECT, "sandbox"];
            launcher.extend(hide.map(OsString::from));
            launcher.extend([grants.project, grants.store, folder].map(OsString::from));
        }
        launcher.extend(with_only_variables_of(command));
        watch(shell, &launcher, command, log)
    }

    fn note_what_is_lacking(self) {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            if !self.limits_files {
                progress::note(
                    "note: steps run unconfined here, and can read files that are not their \
                     inputs (confining them needs Landlock, from Linux 5.19)",
                );
            }
            if !self.cuts_network {
                progress::note(
                    "note: steps can reach the network here (cutting it needs user namespaces, \
                     or Landlock from Linux 6.7)",
                );
            }
        });
    }
}

/// Runs `command` as the user would, for the parts of a step that fetch.
pub(super) fn run_on_host(command: &Command, log: &File) -> io::Result<ExitStatus> {
    let mut shell = Command::new("/bin/sh");
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    watch(shell, &[], command, log)
}

fn clean_shell() -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.env_clear().env("PATH", SYSTEM_PATH);
    shell
}

/// The words that start a program with the variables of `command`, and no others.
pub(super) fn with_only_variables_of(command: &Command) -> Vec<OsString> {
    let mut words = vec!["/usr/bin/env".into(), "-i".into()];
    for (name, value) in command.get_envs() {
        if let Some(value) = value {
            words.push([name, value].join("=".as_ref()));
        }
    }
    // `env` would take a program with `=` in its path for one more variable.
    words.extend(["/bin/sh", "-c", r#"exec "$@""#, "sh"].map(OsString::from));
    words
}

/// Has `shell` run `command` through the words of `launcher`, beside the [`WATCHDOG`].
fn watch(
    mut shell: Command,
    launcher: &[OsString],
    command: &Command,
    log: &File,
) -> io::Result<ExitStatus> {
    let mut child = shell
        .args(["-c", WATCHDOG, "watchdog"])
        .args(launcher)
        .arg(command.get_program())
        .args(command.get_args())
        .current_dir(command.get_current_dir().unwrap_or(Path::new("/")))
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .spawn()?;

    // `wait` would close the watchdog's input.
    let _input = child.stdin.take();
    child.wait()
}
