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
mod shared_engine;
mod statistics;
mod text_stream;
mod tokenizer;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use flags::Flags;

fn main() -> ExitCode {
    let flags = Flags::from_command_line();
    start_logging(flags.log_level());
    run(flags).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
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
