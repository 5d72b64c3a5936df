//! `llama-server`: the engine behind llama.cpp's server flags and HTTP contract.

mod batching;
mod bench;
mod chat;
mod constraint;
mod devices;
mod discovery;
mod flags;
mod http;
mod markup;
mod memory;
mod perplexity;
mod python_json;
mod queue;
mod sampler;
mod self_test;
mod statistics;
mod text_stream;
mod tokenizer;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use flags::Flags;

/// The verdict of `--check`, which a caller can tell from a server that lacks that flag.
const EXIT_CANNOT_LOAD: u8 = 3;

fn main() -> ExitCode {
    let flags = Flags::from_command_line();
    start_logging(flags.log_level());
    let failure = if flags.check {
        ExitCode::from(EXIT_CANNOT_LOAD)
    } else {
        ExitCode::FAILURE
    };
    run(flags).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        failure
    })
}

fn start_logging(level: log::LevelFilter) {
    env_logger::Builder::new()
        .filter_level(level)
        .format(|out, record| match record.level() {
            log::Level::Warn => writeln!(out, "warning: {}", record.args()),
            _ => writeln!(out, "{}", record.args()),
        })
        .init();
}

fn run(flags: Flags) -> Result<ExitCode> {
    if flags.self_test {
        return self_test::run(&flags);
    }

    if flags.list_devices {
        discovery::list_devices(flags.verbose);
    } else if flags.check {
        http::check(&flags)?;
    } else if flags.bench {
        bench::run(&flags)?;
    } else if let Some(text) = &flags.perplexity {
        perplexity::run(&flags, text)?;
    } else {
        if flags.verbose {
            discovery::describe_system(&engine::survey());
        }
        http::serve(flags)?;
    }
    Ok(ExitCode::SUCCESS)
}
