//! `cargo ci`: installs what the tests need, then runs every formatter, linter and test of the
//! repository. `cargo ci COMMAND` runs one command among the peers instead, and
//! `cargo ci --engine NAME COMMAND` also starts a container engine for it.

mod engines;
mod log;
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
/// This test fills a second cache with toolchains. It runs first and alone, to keep the peak of disk
/// use down.
const SECOND_CACHE_TEST: &str = "cargo test --locked --workspace --test cli another_path_umask";
const OTHER_TESTS: &str =
    "cargo test --locked --workspace --no-fail-fast -- --skip another_path_umask";
/// gofmt lists the files that it would change, and succeeds all the same.
const GOFMT: &str = r#"unformatted=$(gofmt -l runtime/front examples); echo "$unformatted"; test -z "$unformatted""#;
/// The example's packages are not installed here.
const MYPY: &str = "mypy --strict --ignore-missing-imports --cache-dir target/mypy \
                    examples/python-service/src runtime/tools xtask/crates";

/// A folder of the repository, and a shell command to run in it.
const CHECKS: &[(&str, &str)] = &[
    (".", RUSTFMT),
    ("runtime", RUSTFMT),
    (".", GOFMT),
    ("runtime/front", "go vet ./..."),
    (".", "ruff check --no-cache"),
    (".", MYPY),
    (".", CLIPPY),
    ("runtime", CLIPPY),
    (".", SECOND_CACHE_TEST),
    (".", OTHER_TESTS),
    ("runtime", RUST_TESTS),
    ("runtime/front", "go test ./..."),
    (".", "actionlint"),
];

/// These copy toolchains to their engines, so they too run before the store is full, but after
/// [`SECOND_CACHE_TEST`] has fetched those. They count what a builder is sent, so they run one at a time.
const ON_BUILDERS: (&str, &str) = ("docker+builders", "--ignored --test-threads=1 builders::");

/// An engine, and the tests that run on it too. Podman's socket has no BuildKit.
const ON_OTHER_ENGINES: &[(&str, &str)] = &[
    (
        "docker",
        "engines:: compose:: deploying:: docker buildkit builder_image",
    ),
    ("podman", "engines::"),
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
        Some(option) if option == "--engine" => {
            let (Some(engine), Some(program)) = (words.next(), words.next()) else {
                return Err(
                    "usage: cargo ci --engine podman|{docker|SUITE}[+builders] COMMAND".into(),
                );
            };
            engines::run_beside(
                &engine.to_string_lossy(),
                peers.command(program).args(words),
                &peers,
            )
        }
        Some(program) => run(peers.command(program).args(words)),
        None => run_every_check(root, &peers),
    }
}

/// Goes on after a failure, so that one run shows them all. The error repeats what each failed test
/// printed, since a reader looks at the end of a log.
fn run_every_check(root: &Path, peers: &Peers) -> Result {
    let mut failures = String::new();
    let mut checks: Vec<_> = CHECKS
        .iter()
        .map(|(folder, check)| (*folder, check.to_string()))
        .collect();
    if engines::are_possible() {
        let this = std::env::current_exe()?;
        let on_engine = |&(engine, tests): &(&str, &str)| {
            let test = format!("{RUST_TESTS} --test cli -- {tests}");
            (
                ".",
                format!("'{}' --engine {engine} {test}", this.display()),
            )
        };
        let before_store_is_full = CHECKS.iter().take_while(|(_, it)| *it != OTHER_TESTS);
        checks.insert(before_store_is_full.count(), on_engine(&ON_BUILDERS));
        checks.extend(ON_OTHER_ENGINES.iter().map(on_engine));
    } else {
        eprintln!("other container engines are not tried: that needs root, on Debian");
    }

    for (folder, check) in &checks {
        eprintln!("\n== {folder}: {check}");
        let started = Instant::now();
        let mut shell = peers.command("sh");
        shell.args(["-c", check]).current_dir(root.join(folder));
        if let Err(error) = log::run_and_keep_failures(&mut shell) {
            failures += &format!("\n\n== {folder}: {check}\n{error}");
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
