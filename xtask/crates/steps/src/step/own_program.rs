//! dunnage's own program inside a step. Started under another name, it stands before a compiler.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::{env, fs};

use dunnage_store::disk::Stat;
use dunnage_store::{Context, Digest, Result, Store};

use super::{compiler_cache, launcher};

/// Does a launcher's job, if this program was started as one: `LAUNCHER COMPILER ARGUMENT…`.
pub fn run_as_launcher() -> Option<ExitCode> {
    let mut words = env::args_os();
    let started_as = PathBuf::from(words.next()?);
    let compiler = words.next().unwrap_or_default();
    let arguments: Vec<OsString> = words.collect();

    let name = started_as.file_name().and_then(OsStr::to_str)?;
    let outcome = match name {
        compiler_cache::LAUNCHER => compiler_cache::launch(&started_as, &compiler, &arguments),
        launcher::LAUNCHER => launcher::launch(&started_as, &compiler, &arguments),
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|error| {
        eprintln!("{name}: {error}");
        ExitCode::FAILURE
    }))
}

/// dunnage may be upgraded during a build of hours, so a step starts a copy that stays as it is.
pub(super) fn copy(store: &Store) -> Result<PathBuf> {
    const NAME: &str = "dunnage";
    let running = Path::new("/proc/self/exe");
    let stat = Stat::from(&fs::metadata(running).or_failed(running.display())?);
    let version = Digest::of_value(&(stat.size, stat.inode, stat.modified));
    let name = format!("launcher-{}", version.short());
    let folder = store.fixed_folder(&name, |folder| {
        fs::copy(running, folder.join(NAME)).or_failed(folder.display())?;
        Ok(())
    })?;
    Ok(folder.path.join(NAME))
}

/// `program` is the [`copy`].
pub(super) fn add_launcher(program: &Path, launcher: &Path) -> Result<()> {
    symlink(program, launcher).or_failed(launcher.display())
}

/// As a shell would report it.
pub(super) fn exit_code(status: ExitStatus) -> ExitCode {
    let by_signal = || 128 + status.signal().unwrap_or_default();
    ExitCode::from(status.code().unwrap_or_else(by_signal) as u8)
}
