//! `cargo ci`: installs what the tests need, then runs every formatter, linter and test of the repository.

mod peers;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A folder of the repository, and a shell command to run in it.
const CHECKS: [(&str, &str); 10] = [
    (".", "cargo fmt --all --check"),
    ("runtime", "cargo fmt --all --check"),
    (
        ".",
        r#"unformatted=$(gofmt -l runtime/front examples); echo "$unformatted"; test -z "$unformatted""#,
    ),
    ("runtime/front", "go vet ./..."),
    (
        ".",
        "cargo clippy --locked --workspace --all-targets -- -D warnings",
    ),
    (
        "runtime",
        "cargo clippy --locked --workspace --all-targets -- -D warnings",
    ),
    (".", "cargo test --locked --workspace --no-fail-fast"),
    ("runtime", "cargo test --locked --workspace --no-fail-fast"),
    ("runtime/front", "go test ./..."),
    (".", "actionlint"),
];

fn run(command: &mut Command) -> Result {
    match command
        .status()
        .map_err(|error| format!("cannot run {}: {error}", command.get_program().display()))?
    {
        status if status.success() => Ok(()),
        status => Err(format!(
            "{} {:?} failed with {status}",
            command.get_program().display(),
            command.get_args().collect::<Vec<_>>()
        )
        .into()),
    }
}

fn check_everything(root: &Path) -> Result {
    let peers = peers::install(root)?;
    // `cargo ci -- COMMAND` runs one command among the peers instead.
    let given: Vec<_> = std::env::args_os()
        .skip(1)
        .skip_while(|word| word == "--")
        .collect();
    if let [program, arguments @ ..] = &given[..] {
        return run(peers.command(program).args(arguments));
    }
    let mut failures = Vec::new();
    for (folder, check) in CHECKS {
        let started = Instant::now();
        eprintln!("\n== {folder}: {check}");
        if run(peers
            .command("sh")
            .args(["-c", check])
            .current_dir(root.join(folder)))
        .is_err()
        {
            failures.push(format!("\n  {folder}: {check}"));
        }
        eprintln!("== {} s", started.elapsed().as_secs());
    }
    if failures.is_empty() {
        Ok(())
    } else {
        Err(format!("these failed:{}", failures.concat()).into())
    }
}

fn main() -> ExitCode {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(3)
        .expect("this crate is in xtask/dev");
    match check_everything(root) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
