//! `cargo ci`: installs what the tests need, then runs every formatter, linter and test of the
//! repository. `cargo ci COMMAND` runs one command among the peers instead.

mod models;
mod peers;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;

use peers::Peers;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const RUSTFMT: &str = "cargo fmt --all --check";
const CLIPPY: &str = "cargo clippy --locked --workspace --all-targets -- -D warnings";
const RUST_TESTS: &str = "cargo test --locked --workspace --no-fail-fast";
/// gofmt lists the files that it would change, and succeeds all the same.
const GOFMT: &str = r#"unformatted=$(gofmt -l runtime/front examples); echo "$unformatted"; test -z "$unformatted""#;

/// A folder of the repository, and a shell command to run in it.
const CHECKS: &[(&str, &str)] = &[
    (".", RUSTFMT),
    ("runtime", RUSTFMT),
    (".", GOFMT),
    ("runtime/front", "go vet ./..."),
    (".", CLIPPY),
    ("runtime", CLIPPY),
    (".", RUST_TESTS),
    ("runtime", RUST_TESTS),
    ("runtime/front", "go test ./..."),
    (".", "actionlint"),
];

fn main() -> ExitCode {
    match install_and_check() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn install_and_check() -> Result {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(3)
        .expect("this crate is in xtask/dev");
    let peers = Peers::install(root)?;

    let mut words = std::env::args_os().skip(1).skip_while(|word| word == "--");
    match words.next() {
        Some(program) => run(peers.command(program).args(words)),
        None => run_every_check(root, &peers),
    }
}

/// Goes on after a failure, so that one run shows them all.
fn run_every_check(root: &Path, peers: &Peers) -> Result {
    let mut failures = String::new();
    for (folder, check) in CHECKS {
        eprintln!("\n== {folder}: {check}");
        let started = Instant::now();
        let mut shell = peers.command("sh");
        shell.args(["-c", check]).current_dir(root.join(folder));
        if run(&mut shell).is_err() {
            failures += &format!("\n  {folder}: {check}");
        }
        eprintln!("== {} s", started.elapsed().as_secs());
    }

    if !failures.is_empty() {
        return Err(format!("these failed:{failures}").into());
    }
    Ok(())
}

fn run(command: &mut Command) -> Result {
    let program = command.get_program().display().to_string();
    let status = command
        .status()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    if !status.success() {
        let arguments: Vec<_> = command.get_args().collect();
        return Err(format!("{program} {arguments:?} failed with {status}").into());
    }
    Ok(())
}
