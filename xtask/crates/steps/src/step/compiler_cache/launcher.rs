//! The side that runs inside the sandbox, once for each call of a compiler:
//! `compiler-cache COMPILER ARGUMENT…`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output};
use std::{env, fs};

use dunnage_store::disk::{self, Stat};
use dunnage_store::{Content, Context, Digest, Result, failed};

use super::arguments::Compile;
use super::call::Call;
use super::entry::{Entries, Found, Header};
use super::journal::{self, Outcome};
use super::layout::Layout;
use super::reads::Reads;
use super::{VARIABLE, depfile};
use crate::step::ends_with_any;

/// Under this name, dunnage's program must call [`launch`] and do nothing else.
pub const LAUNCHER: &str = "compiler-cache";

/// Why a compile cannot be cached, in words that follow "as".
pub(super) type Reason = String;

/// Runs the compiler that the command line names, or puts what it made before in its place.
pub fn launch() -> ExitCode {
    let mut words = env::args_os();
    let launcher = PathBuf::from(words.next().unwrap_or_default());
    let compiler = PathBuf::from(words.next().unwrap_or_default());
    let arguments: Vec<_> = words.collect();
    serve(&launcher, &compiler, &arguments).unwrap_or_else(|error| {
        eprintln!("{LAUNCHER}: {error}");
        ExitCode::FAILURE
    })
}

fn serve(launcher: &Path, compiler: &Path, arguments: &[OsString]) -> Result<ExitCode> {
    let layout = Layout::beside(launcher)?;
    let mut plain = Command::new(compiler);
    plain.args(arguments);

    // A wrapper comes back here with the real compiler, and so does a launcher of the recipe's own.
    if is_compiler(compiler) && !layout.is_wrapper(compiler) {
        // nvcc calls the host's compiler on files of its own.
        plain.env_remove(VARIABLE);
        if let Some(call) = Call::read(compiler, arguments, &layout) {
            match call.key() {
                Ok(key) => return call.restore_or_compile(key),
                Err(reason) => journal::append(&layout.journal(), &Outcome::Uncached(reason)),
            }
        }
    }
    Err(failed!("{}: {}", compiler.display(), plain.exec()))
}

fn is_compiler(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let name = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-' || c == '.');
    ends_with_any(name, &["cc", "c++", "g++", "clang"])
}

impl Call<'_> {
    fn restore_or_compile(&self, key: Digest) -> Result<ExitCode> {
        let entries = Entries::in_folder(&self.layout.entries);
        let still_holds = |header: &Header| {
            let only_in = header.only_in.as_ref();
            only_in.is_none_or(|folder| *folder == self.layout.work)
                && header.reads.state(self.layout) == Some(header.state)
        };
        let outcome = match entries.find(key, still_holds) {
            Some(found) => self.restore(found)?,
            None => {
                let run = self.run()?;
                if !run.output.status.success() {
                    return Ok(exit_code(&run.output));
                }
                let kept = self.keep(key, &run, &entries);
                kept.map_or_else(Outcome::Uncached, Outcome::Miss)
            }
        };
        journal::append(&self.layout.journal(), &outcome);
        Ok(ExitCode::SUCCESS)
    }

    fn restore(&self, found: Found) -> Result<Outcome> {
        let local = |text: &String| self.layout.local(text);
        let Header { stdout, stderr, .. } = &found.header;
        print(local(stdout).as_bytes(), local(stderr).as_bytes());

        let object = &self.compile.object;
        // It may be a hard link to another file.
        let _ = fs::remove_file(object);
        fs::write(object, &found.object).or_failed(object)?;
        let listed: Vec<_> = found.header.reads.listed.iter().map(local).collect();
        self.write_depfile(&listed)?;
        Ok(Outcome::Hit(found.name))
    }

    /// A command that asks for a whole depfile runs as it is. Any other is made to ask for one.
    fn run(&self) -> Result<Run> {
        let Compile {
            depfile, object, ..
        } = &self.compile;
        let scratch = disk::temporary_in(&self.layout.work.join("tmp"))?;
        let metadata = scratch.as_file().metadata().or_failed("a temporary file")?;

        let mut compiler = Command::new(self.compiler);
        let list = if depfile.is_whole {
            compiler.args(&self.compile.given);
            let _ = fs::remove_file(depfile.path(object));
            depfile.path(object)
        } else {
            compiler.args(&self.compile.arguments);
            compiler.args(["-MD", "-MT", "object", "-MF"]);
            compiler.arg(scratch.path());
            scratch.path().into()
        };
        let output = compiler.env_remove(VARIABLE).output();
        let output = output.or_failed(self.compiler.display())?;
        print(&output.stdout, &output.stderr);

        let listed = depfile::parse(&fs::read_to_string(list).unwrap_or_default());
        if output.status.success() && !depfile.is_whole {
            self.write_depfile(&listed)?;
        }
        Ok(Run {
            began: Stat::from(&metadata).changed,
            output,
            listed,
        })
    }

    fn write_depfile(&self, listed: &[String]) -> Result<()> {
        let Compile {
            depfile, object, ..
        } = &self.compile;
        if !depfile.is_wanted {
            return Ok(());
        }
        let file = depfile.path(object);
        fs::write(&file, depfile.text(object, listed)).or_failed(file.display())
    }

    /// Returns the name of the new entry.
    fn keep(&self, key: Digest, run: &Run, entries: &Entries) -> Result<String, Reason> {
        if run.listed.is_empty() {
            return Err("the compiler did not list its files".into());
        }
        let reads = Reads::of(&run.listed, &self.words_with_paths(), self.layout)?;
        let state = reads.state(self.layout);
        let state = state.filter(|_| !reads.has_changed_since(run.began, self.layout));
        let state = state.ok_or("a header changed during the compile")?;

        let object = &self.compile.object;
        let object = fs::read(object).map_err(|error| format!("`{object}`: {error}"))?;
        let portable = |bytes| self.layout.portable(&String::from_utf8_lossy(bytes));
        let header = Header {
            command: key,
            reads,
            state,
            only_in: self
                .may_hold_path(&object)
                .then(|| self.layout.work.clone()),
            object: Content::of(&object),
            stdout: portable(&run.output.stdout),
            stderr: portable(&run.output.stderr),
        };
        entries.add(&header, &object).map_err(|error| error.message)
    }
}

/// A compile that has ended.
struct Run {
    /// By the file system's clock.
    began: i64,
    output: Output,
    listed: Vec<String>,
}

fn print(stdout: &[u8], stderr: &[u8]) {
    let _ = io::stdout().write_all(stdout);
    let _ = io::stderr().write_all(stderr);
}

/// As a shell would report it.
fn exit_code(output: &Output) -> ExitCode {
    let by_signal = || 128 + output.status.signal().unwrap_or_default();
    ExitCode::from(output.status.code().unwrap_or_else(by_signal) as u8)
}
