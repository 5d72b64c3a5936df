//! Results go to stdout, as text or as one JSON document. All else goes to stderr, and so do
//! the results when stdout carries a file.

use std::io::{self, Write};
use std::process::ExitCode;

use dunnage_inspect::{Detail, Report, Style};
use dunnage_store::{Error, Fault, Result, disk, progress, text};
use serde::Serialize;
use serde_json::{Value, json};

/// How a report is printed, unless that is as JSON.
#[derive(clap::Args)]
pub struct Presentation {
    /// Print Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Also print the details and tables that the short report leaves out
    #[arg(long, short)]
    verbose: bool,
}

impl Presentation {
    pub fn style(&self) -> Style {
        match self.markdown {
            true => Style::Markdown,
            false => Style::Text,
        }
    }

    pub fn detail(&self) -> Detail {
        match self.verbose {
            true => Detail::Verbose,
            false => Detail::Brief,
        }
    }
}

/// What a verb has to say.
pub struct Output {
    text: String,
    json: Value,
    exit_status: u8,
}

impl Output {
    pub fn new(text: impl Into<String>, json: impl Serialize) -> Self {
        Self {
            text: text.into(),
            json: json!(json),
            exit_status: 0,
        }
    }

    pub fn lines(lines: Vec<String>, json: impl Serialize) -> Self {
        Self::new(lines.join("\n"), json)
    }

    /// What a verb says of each image of an index, under its platform, and then of the whole. `json`
    /// gains each image's own as `images`.
    pub fn of_index(images: Vec<(String, Self)>, lines: Vec<String>, mut json: Value) -> Self {
        let mut all_lines = Vec::new();
        let mut documents = Vec::new();
        let mut exit_status = 0;
        for (platform, mut image) in images {
            all_lines.push(format!("{platform}:"));
            all_lines.extend(image.text.lines().map(|line| format!("  {line}")));
            image.json["platform"] = platform.into();
            documents.push(image.json);
            // A check that failed settles it, whatever else went wrong.
            if exit_status != Fault::Refused.exit_status() && image.exit_status != 0 {
                exit_status = image.exit_status;
            }
        }
        all_lines.extend(lines);
        json["images"] = documents.into();
        Self {
            text: all_lines.join("\n"),
            json,
            exit_status,
        }
    }

    /// Adds lines at the end, and the fields of the object `json`.
    pub fn and(mut self, lines: Vec<String>, json: Value) -> Self {
        for line in lines {
            if !self.text.is_empty() {
                self.text.push('\n');
            }
            self.text += &line;
        }
        for (key, value) in json.as_object().into_iter().flatten() {
            self.json[key] = value.clone();
        }
        self
    }

    /// Exits with status 1 unless `passed`.
    pub fn passed_if(mut self, passed: bool) -> Self {
        if !passed {
            self.exit_status = Fault::Refused.exit_status();
        }
        self
    }

    /// For an image that failed its check, and so was not `handled`: tagged, or gated.
    pub fn rejected(report: &Report, handled: &str) -> Self {
        let text = format!(
            "{}\nThe image was not {handled}.",
            report.to_text().trim_end()
        );
        Self::new(text, json!({"check": report})).passed_if(false)
    }

    /// Also says it on stderr.
    pub fn of_error(error: Error) -> Self {
        progress::note(format!("error: {}", error.message));
        if let Some(hint) = &error.hint {
            progress::note(format!("hint: {hint}"));
        }
        let exit_status = error.fault.exit_status();
        Self {
            text: String::new(),
            json: json!({"error": error.message, "hint": error.hint, "status": exit_status}),
            exit_status,
        }
    }
}

pub fn finish(result: Result<Output>, as_json: bool) -> ExitCode {
    let output = result.unwrap_or_else(Output::of_error);
    let printed = match as_json {
        true => printable_json(&format!("{:#}", output.json)),
        false => text::printable_lines(&output.text),
    };

    match print(&printed) {
        // A reader such as `head` may stop early.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            progress::note(format!("error: cannot print the result: {error}"));
            Fault::Environment.exit_status().into()
        }
        _ => output.exit_status.into(),
    }
}

/// The same document, with escapes for the characters that JSON allows and a terminal acts on.
fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        let is_active = c > '~' && !text::printable(&c.to_string()).starts_with(c);
        match is_active {
            true => safe += &format!("\\u{:04x}", u32::from(c)),
            false => safe.push(c),
        }
    }
    safe
}

fn print(text: &str) -> io::Result<()> {
    let stream: Box<dyn Write> = match disk::stdout_is_an_output() {
        true => Box::new(io::stderr()),
        false => Box::new(io::stdout()),
    };
    let mut stream = io::BufWriter::new(stream);
    for line in text.lines() {
        writeln!(stream, "{line}")?;
    }
    stream.flush()
}
