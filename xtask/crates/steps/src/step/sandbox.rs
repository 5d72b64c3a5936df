//! Starts a step's command with nothing inherited, and ends it with dunnage.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::OnceLock;

use dunnage_store::progress;

use crate::process;

/// Kills the process group when its input closes. That happens however dunnage ends, even by
/// SIGKILL.
const WATCHDOG: &str =
    r#"exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & umask 022; exec "$@" 3<&-"#;

const UNSHARE: [&str; 8] = [
    "unshare",
    "--user",
    "--map-root-user",
    "--mount",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
];

/// Mounts an empty folder over the project `$1`. The store `$2` may be inside it, and is mounted
/// again from the working directory.
const HIDE_PROJECT: &str = r#"cd "$2" && mount -t tmpfs hidden "$1" && mkdir -p "$2" &&
mount --no-canonicalize --rbind . "$2" && cd "$3" && shift 3 && exec "$@""#;

fn isolation(project: &Path, store: &Path, folder: &Path) -> Vec<OsString> {
    let script = UNSHARE
        .into_iter()
        .chain(["/bin/sh", "-c", HIDE_PROJECT, "sandbox"])
        .map(OsString::from);
    script
        .chain([project, store, folder].map(OsString::from))
        .collect()
}

fn is_available(project: &Path, store: &Path) -> bool {
    static AVAILABLE: OnceLock<bool> = OnceLock::new();
    *AVAILABLE.get_or_init(|| {
        let trial = isolation(project, store, store);
        let outcome = process::output(Command::new(&trial[0]).args(&trial[1..]).arg("true"));
        if let Err(error) = &outcome {
            progress::note(format!(
                "note: steps are not cut off from the network and the project here ({error})"
            ));
        }
        outcome.is_ok()
    })
}

/// Runs `command` with only the variables that were set on it, with no network and no sight of the project.
pub(super) fn run_isolated(
    command: &Command,
    project: &Path,
    store: &Path,
    log: &File,
) -> io::Result<ExitStatus> {
    let folder = command.get_current_dir().unwrap_or(store);
    let mut words = if is_available(project, store) {
        isolation(project, store, folder)
    } else {
        Vec::new()
    };
    words.extend(["/usr/bin/env".into(), "-i".into()]);
    words.extend(
        command
            .get_envs()
            .filter_map(|(key, value)| Some([key, "=".as_ref(), value?].into_iter().collect())),
    );
    // `env` would take a program with `=` in its path for one more variable.
    words.extend(["/bin/sh", "-c", r#"exec "$@""#, "sh"].map(OsString::from));
    watch(Command::new("/bin/sh"), &words, command, log)
}

/// Runs `command` as the user would, for the parts of a step that fetch.
pub(super) fn run_on_host(command: &Command, log: &File) -> io::Result<ExitStatus> {
    let mut shell = Command::new("/bin/sh");
    for (key, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(key, value),
            None => shell.env_remove(key),
        };
    }
    watch(shell, &[], command, log)
}

fn watch(
    mut shell: Command,
    before: &[OsString],
    command: &Command,
    log: &File,
) -> io::Result<ExitStatus> {
    shell
        .args(["-c", WATCHDOG, "watchdog"])
        .args(before)
        .arg(command.get_program())
        .args(command.get_args());
    shell
        .current_dir(command.get_current_dir().unwrap_or(Path::new("/")))
        .process_group(0);
    let mut child = shell
        .stdin(Stdio::piped())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .spawn()?;
    let _lifeline = child.stdin.take();
    child.wait()
}
