//! Explains a command that failed.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::ExitStatus;

use dunnage_store::{Error, disk, failed, path};

use super::WorkFolder;

const LINES_SHOWN: usize = 25;
const BYTES_SEARCHED: u64 = 256 << 10;

/// How compilers, shells and build tools say that a file is not there.
const COMPLAINTS: [&str; 8] = [
    "no such file",
    "not found",
    "cannot find",
    "does not exist",
    "couldn't read",
    "no rule to make",
    "cannot open",
    "can't open",
];

/// The command's output begins `skipped` bytes into the log.
pub(super) fn failure(
    work_folder: &WorkFolder,
    line: &str,
    status: ExitStatus,
    log: &Path,
    skipped: u64,
) -> Error {
    let output = end_of(log, skipped).unwrap_or_default();
    let lines: Vec<_> = output.lines().collect();
    let shown: String = lines[lines.len().saturating_sub(LINES_SHOWN)..]
        .iter()
        .map(|line| format!("\n  | {line}"))
        .collect();
    let error = failed!(
        "failed with {status}\n  $ {}{shown}\n  full log: {}",
        line.trim_end(),
        log.display()
    );
    match undeclared_file(work_folder, &lines) {
        Some(file) => error.hint(format!(
            "`{file}` is in the project, but is not an input of this step: add it to `inputs`"
        )),
        None => error,
    }
}

fn end_of(log: &Path, skipped: u64) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(log)?, Vec::new());
    file.seek(io::SeekFrom::Start(
        file.metadata()?
            .len()
            .saturating_sub(BYTES_SEARCHED)
            .max(skipped),
    ))?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A file of the project that the step could not see, and whose path ends as a word in a complaint does.
fn undeclared_file(work_folder: &WorkFolder, lines: &[&str]) -> Option<String> {
    let complains = |pair: &&[&str]| {
        COMPLAINTS
            .iter()
            .any(|complaint| pair[0].to_lowercase().contains(complaint))
    };
    // CMake puts the name two lines below.
    let nearby = (0..lines.len())
        .map(|at| &lines[at..lines.len().min(at + 3)])
        .filter(complains)
        .flatten();
    let words = nearby
        .flat_map(|line| line.split(|c: char| c.is_whitespace() || "'\"`‘’:,()<>".contains(c)));
    let roots = [
        work_folder.source("/").display().to_string(),
        format!("{}/", work_folder.project.root().display()),
    ];
    let ending = |word: &str| {
        let inside = roots
            .iter()
            .find_map(|root| word.strip_prefix(root))
            .unwrap_or(word);
        path::normalize(inside.rsplit("../").next()?)
            .ok()
            .filter(|ending| ending.contains(['.']) || ending.matches('/').count() > 1)
    };
    let endings: Vec<String> = words.filter_map(ending).collect();
    if endings.is_empty() {
        return None;
    }
    let is_source = |name: &str| {
        !path::file_name(name).starts_with('.')
            && !["target", "node_modules"].contains(&path::file_name(name))
    };
    let project = disk::walk(work_folder.project.root(), &is_source).ok()?;
    let is_seen = |ending: &str| {
        work_folder
            .step
            .files
            .iter()
            .any(|(name, _)| name.ends_with(ending))
    };
    let unseen = endings.iter().filter(|ending| !is_seen(ending));
    unseen
        .flat_map(|ending| project.iter().find(|(name, _)| name.ends_with(ending)))
        .map(|(name, _)| name[1..].to_owned())
        .next()
}
