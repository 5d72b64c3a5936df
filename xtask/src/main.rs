//! The command line. Each verb has a file in `commands/` that parses, calls and prints.

mod commands;
mod context;
mod options;
mod output;

use std::process::ExitCode;

use clap::Parser;
use dunnage_steps::step::run_as_launcher;

use commands::Verb;
use context::{Context, Global};

/// An image of many files is mostly small strings, made on one thread and freed on another.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Builds GPU inference images that come out bit-identical, checks that they will load, and proves
/// that a re-release carries the payload that was tested.
#[derive(Parser)]
#[command(name = "dunnage", version, after_help = REFERENCES)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    global: Global,
}

const REFERENCES: &str = "\
References: NAME:TAG (the local store), oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE,
  docker-daemon:NAME:TAG, docker://HOST/NAME:TAG or @sha256:…
Exit status: 0 passed; 1 a check, proof or comparison failed; 2 bad usage or input;
  3 the environment failed";

fn main() -> ExitCode {
    if let Some(code) = run_as_launcher() {
        return code;
    }

    let Cli { verb, global } = Cli::parse();
    let as_json = global.json;
    output::finish(verb.run(&Context::new(global)), as_json)
}
