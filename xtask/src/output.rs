//! Results go to stdout, as text or as one JSON document. All else goes to stderr.

use std::io::Write;
use std::process::ExitCode;

use dunnage_store::{Fault, Result, progress, text};
use serde::Serialize;
use serde_json::{Value, json};

/// What a verb has to say.
pub struct Outcome {
    text: String,
    json: Value,
    passed: bool,
}

impl Outcome {
    pub fn new(text: impl Into<String>, json: impl Serialize) -> Self {
        Self {
            text: text.into(),
            json: json!(json),
            passed: true,
        }
    }

    /// Exits with status 1 unless `passed`.
    pub fn passed_if(self, passed: bool) -> Self {
        Self { passed, ..self }
    }
}

pub fn finish(outcome: Result<Outcome>, as_json: bool) -> ExitCode {
    let (printed, status) = match outcome {
        Ok(Outcome { text, json, passed }) => (
            if as_json {
                format!("{json:#}")
            } else {
                text::printable_lines(&text)
            },
            if passed {
                0
            } else {
                Fault::Refused.exit_status()
            },
        ),
        Err(error) => {
            progress::note(format!("error: {}", error.message));
            error
                .hint
                .iter()
                .for_each(|hint| progress::note(format!("hint: {hint}")));
            let json = json!({"error": error.message, "hint": error.hint, "status": error.fault.exit_status()});
            (
                if as_json {
                    format!("{json:#}")
                } else {
                    String::new()
                },
                error.fault.exit_status(),
            )
        }
    };
    let mut stdout = std::io::BufWriter::new(std::io::stdout());
    match printed
        .lines()
        .try_for_each(|line| writeln!(stdout, "{line}"))
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            progress::note(format!("error: cannot print the result: {error}"));
            ExitCode::from(Fault::Environment.exit_status())
        }
        _ => ExitCode::from(status),
    }
}
