//! Short runs of other programs, for what they print.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use dunnage_recipe::urls;
use dunnage_store::{Context, Result, failed};

/// What a command prints, given `input`. If it fails, the error holds what it complained of.
pub fn output_with(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    let program = Path::new(command.get_program()).file_name();
    let program = program.unwrap_or_default().display().to_string();
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .or_failed(format_args!("cannot run {program}"))?;

    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A program that stops reading says why in its status.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output().or_failed(&program)
    })?;
    if output.status.success() {
        return Ok(output.stdout);
    }

    let complaint = if output.stderr.is_empty() {
        &output.stdout
    } else {
        &output.stderr
    };
    let complaint = urls::redact(&String::from_utf8_lossy(complaint));
    Err(failed!("{program} failed: {}", complaint.trim()))
}

/// What a command prints, as text without the last line break.
pub fn output(command: &mut Command) -> Result<String> {
    let printed = output_with(command, b"")?;
    Ok(String::from_utf8_lossy(&printed).trim_end().to_owned())
}

/// git in `folder`. When a git hook runs dunnage, its variables name another repository.
pub fn git(folder: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(folder)
        .env("LC_ALL", "C")
        .env("GIT_TERMINAL_PROMPT", "0");
    git.env_remove("GIT_DIR")
        .env_remove("GIT_WORK_TREE")
        .env_remove("GIT_INDEX_FILE");
    git
}
