//! What the tests of every crate share: finding peers, and running them.

mod cosign;
#[cfg(feature = "images")]
pub mod images;
pub mod registry;
mod relay;

use std::io::Write;
use std::process::Command;

/// Whether a test can go on. Without what it needs it says so and skips, but under `CI=true` it
/// fails.
pub fn require(what: &str, available: bool) -> bool {
    if !available {
        assert!(
            std::env::var("CI").as_deref() != Ok("true"),
            "this test needs {what}"
        );
        // Written past the harness, which hides what a passing test prints.
        let line = format!("skipped: needs {what}\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    available
}

/// [`require`] for a program on `PATH`.
pub fn have(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    require(
        program,
        std::env::split_paths(&path).any(|folder| folder.join(program).is_file()),
    )
}

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?}: {}\n{stdout}\n{stderr}",
        output.status
    );
    stdout
}
