//! Explains a command that failed, from what it printed.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use dunnage_store::{disk, path};

use super::WorkFolder;

const LINES_SHOWN: usize = 25;
const BYTES_SEARCHED: u64 = 256 << 10;

/// How compilers, shells and build tools say that a file is not there.
const MISSING_FILE: &[&str] = &[
    "no such file",
    "not found",
    "cannot find",
    "does not exist",
    "couldn't read",
    "no rule to make",
    "cannot open",
    "can't open",
];

/// The end of what a command printed, which begins `start` bytes into the log.
pub(super) fn read_output(log: &Path, start: u64) -> io::Result<String> {
    let mut file = File::open(log)?;
    let near_end = file.metadata()?.len().saturating_sub(BYTES_SEARCHED);
    file.seek(SeekFrom::Start(near_end.max(start)))?;

    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The last lines of `output`, set off for an error message.
pub(super) fn quote(output: &str) -> String {
    let lines: Vec<_> = output.lines().collect();
    let last = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
    last.iter().map(|line| format!("\n  | {line}")).collect()
}

pub(super) fn hint(work: &WorkFolder, output: &str) -> Option<String> {
    let file = undeclared_file(work, output)?;
    Some(format!(
        "`{file}` is in the project, but is not an input of this step: add it to `inputs`"
    ))
}

fn says_any(text: &str, complaints: &[&str]) -> bool {
    let text = text.to_lowercase();
    complaints.iter().any(|complaint| text.contains(complaint))
}

/// The words of each line that holds one of `complaints`. Those of the next two lines are included,
/// because CMake puts the file's name there.
fn words_near<'a>(output: &'a str, complaints: &[&str]) -> Vec<&'a str> {
    let is_separator = |c: char| c.is_whitespace() || "'\"`‘’:,()<>".contains(c);
    let lines: Vec<_> = output.lines().collect();
    let mut words = Vec::new();
    for (number, line) in lines.iter().enumerate() {
        if says_any(line, complaints) {
            for line in lines[number..].iter().take(3) {
                words.extend(line.split(is_separator));
            }
        }
    }
    words
}

/// A file of the project that is no input, and that a complaint seems to name.
fn undeclared_file(work: &WorkFolder, output: &str) -> Option<String> {
    let is_input = |ending: &str| {
        work.step
            .files
            .iter()
            .any(|(name, _)| name.ends_with(ending))
    };
    let missing: Vec<String> = words_near(output, MISSING_FILE)
        .into_iter()
        .filter_map(|word| path_ending(work, word))
        .filter(|ending| !is_input(ending))
        .collect();
    if missing.is_empty() {
        return None;
    }

    let may_be_source = |name: &str| {
        let name = path::file_name(name);
        !name.starts_with('.') && name != "target" && name != "node_modules"
    };
    let project = disk::walk(work.project.root(), &may_be_source).ok()?;
    missing.iter().find_map(|ending| {
        let (name, _) = project.iter().find(|(name, _)| name.ends_with(ending))?;
        Some(name[1..].to_owned())
    })
}

/// If `word` looks like a path: how the name of that file in the project must end.
fn path_ending(work: &WorkFolder, word: &str) -> Option<String> {
    let word = Path::new(word);
    let relative = word
        .strip_prefix(work.path("src"))
        .or_else(|_| word.strip_prefix(work.project.root()))
        .unwrap_or(word);
    let after_climbing = relative.to_str()?.rsplit("../").next()?;
    let ending = path::normalize(after_climbing).ok()?;

    let looks_like_path = ending.contains('.') || path::parent(&ending) != "/";
    looks_like_path.then_some(ending)
}
