//! Explains a command that failed, from what it printed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use dunnage_store::{disk, path};

use super::WorkFolder;

const LINES_SHOWN: usize = 25;
/// Of those, this many show the first error where the end does not.
const LINES_AT_ERROR: usize = 17;
const GAP: &str = "[…]";
const BYTES_SEARCHED: u64 = 256 << 10;

/// How compilers and linkers say that something has failed, as opposed to a warning.
const ERROR: &[&str] = &["error:", "error[", "cmake error", "undefined reference"];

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

/// How they say that they were refused a file.
const DENIED: &[&str] = &["permission denied"];

/// How CMake says that it would clone a repository.
const NO_GIT: &[&str] = &["could not find git for clone"];

/// How they say that they cannot reach a server.
const NO_NETWORK: &[&str] = &[
    "connect: permission denied",
    "could not resolve",
    "couldn't connect",
    "couldn't resolve",
    "dial tcp",
    "failed to connect",
    "failed to establish a new connection",
    "failed to lookup address",
    "failure in name resolution",
    "name or service not known",
    "network is unreachable",
    "unable to resolve host",
    "urlopen error",
];

/// The first error and the end of what a command printed, which begins `start` bytes into the log.
/// In a parallel build, any number of warnings can come between the two.
pub(super) fn read_output(log: &Path, start: u64) -> io::Result<String> {
    let end = read_end(log, start)?;
    let mut file = File::open(log)?;
    file.seek(SeekFrom::Start(start))?;
    let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
    let at_error: Vec<_> = lines
        .map(|line| String::from_utf8_lossy(&line).into_owned())
        .skip_while(|line| !is_error(line))
        .take(LINES_AT_ERROR)
        .collect();

    let at_error = at_error.join("\n");
    if end.contains(&at_error) {
        return Ok(end);
    }
    Ok(format!("{at_error}\n{end}"))
}

/// The end of the log, and nothing before `start`.
pub(super) fn read_end(log: &Path, start: u64) -> io::Result<String> {
    let mut file = File::open(log)?;
    let near_end = file.metadata()?.len().saturating_sub(BYTES_SEARCHED);
    file.seek(SeekFrom::Start(near_end.max(start)))?;

    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Source that a warning quotes stands after a bar, and may hold any word.
fn is_error(line: &str) -> bool {
    let message = line.split(" | ").next().unwrap_or(line);
    says_any(message, ERROR) && !message.contains("error::")
}

/// When a trial compile fails, CMake quotes the compiler's error far below its own, indented.
fn first_error(lines: &[&str]) -> Option<usize> {
    let first = lines.iter().position(|line| is_error(line))?;
    if !lines[first].starts_with("CMake Error") {
        return Some(first);
    }
    let is_indented = |line: &&&str| line.is_empty() || line.starts_with(' ');
    let mut quoted = lines[first + 1..].iter().take_while(is_indented);
    let below = quoted.position(|line| is_error(line));
    Some(below.map_or(first, |below| first + 1 + below))
}

/// The first error in `output` and its last lines, set off for an error message.
pub(super) fn quote(output: &str) -> String {
    let lines: Vec<_> = output.lines().collect();
    let end = lines.len().saturating_sub(LINES_SHOWN);
    let shown = match first_error(&lines).filter(|error| *error < end) {
        Some(error) => {
            let at_error = &lines[error..][..LINES_AT_ERROR];
            [at_error, &[GAP], &lines[end + LINES_AT_ERROR..]].concat()
        }
        None => lines[end..].to_vec(),
    };
    shown.iter().map(|line| format!("\n  | {line}")).collect()
}

/// What a command in the sandbox lacked. It could read all that is `granted`.
pub(super) fn sandbox_hint(work: &WorkFolder, output: &str, granted: &[PathBuf]) -> Option<String> {
    let wanted_network = says_any(output, NO_NETWORK);
    if output.contains("FetchContent") && (wanted_network || says_any(output, NO_GIT)) {
        let hint = "a step has no network: give a `source` step the name that \
            FetchContent_Declare has, and name that in `uses`";
        return Some(hint.into());
    }
    if wanted_network {
        let hint = "a step has no network: fetch what it needs with a `source` or `conda` step, \
            and name that in `uses`";
        return Some(hint.into());
    }
    if let Some(file) = denied_file(output, granted) {
        if let Ok(name) = work.project.name_of(file)
            && !file.starts_with(work.context.store().root())
        {
            return Some(not_an_input(&name));
        }
        let file = file.display();
        return Some(format!(
            "the step was denied `{file}`, which is outside its own folders: to read it, name it \
             or its folder in `host_paths`; to run it, name it in `host_tools`; to write, use $TMPDIR"
        ));
    }
    if let Some(hint) = missing_package_hint(output) {
        return Some(hint);
    }
    missing_input_hint(work, output).or_else(|| {
        let hint = "a step has no network, writes only its own folders, and reads only its \
            `inputs`, `uses`, `toolchain`, `host_tools` and `host_paths`";
        says_any(output, DENIED).then(|| hint.into())
    })
}

/// CMake also says this of optional packages, in lines that begin with dashes.
fn missing_package_hint(output: &str) -> Option<String> {
    let mut lines = output.lines().map(str::trim_start);
    let rest = lines.find_map(|line| line.strip_prefix("Could NOT find "))?;
    let name = rest.split([' ', ':', ',']).next()?;
    Some(format!(
        "a step has only its own tools and libraries: add the package that has {name} to `toolchain`"
    ))
}

pub(super) fn missing_input_hint(work: &WorkFolder, output: &str) -> Option<String> {
    undeclared_file(work, output).map(|name| not_an_input(&name))
}

fn not_an_input(name: &str) -> String {
    let name = &name[1..];
    format!("`{name}` is in the project, but is not an input of this step: add it to `inputs`")
}

/// The first path in a refusal that the step was not granted.
fn denied_file<'a>(output: &'a str, granted: &[PathBuf]) -> Option<&'a Path> {
    let granted: Vec<_> = granted
        .iter()
        .filter_map(|at| at.canonicalize().ok())
        .collect();
    let is_granted = |file: &Path| {
        let real = file.canonicalize().unwrap_or(file.into());
        granted.iter().any(|folder| real.starts_with(folder))
    };
    let words = words_near(output, DENIED).into_iter().map(Path::new);
    words
        .filter(|word| word.is_absolute())
        .find(|file| !is_granted(file))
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
        Some(name.to_owned())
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
