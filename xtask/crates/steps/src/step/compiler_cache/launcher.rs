//! The side that runs inside the sandbox, once for each call of a compiler:
//! `compiler-cache COMPILER ARGUMENT…`.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Output};

use dunnage_store::disk::{self, Stat};
use dunnage_store::{Content, Context, Digest, Result, failed};

use super::arguments::Compile;
use super::call::{Call, find_program, name_without_version};
use super::entry::{Entries, Found, Header};
use super::journal::{self, Outcome};
use super::layout::Layout;
use super::reads::Reads;
use super::{VARIABLE, depfile};
use crate::step::ends_with_any;
use crate::step::own_program::exit_code;

pub(in crate::step) const LAUNCHER: &str = "compiler-cache";

/// Why a compile cannot be cached, in words that follow "as".
pub(super) type Reason = String;

/// Runs the compiler that the command line names, or puts what it made before in its place.
pub(in crate::step) fn launch(
    launcher: &Path,
    compiler: &OsStr,
    arguments: &[OsString],
) -> Result<ExitCode> {
    let compiler = &find_program(compiler.as_ref());
    let layout = Layout::beside(launcher)?;
    let mut plain = Command::new(compiler);
    plain.args(arguments);

    // A wrapper comes back here with the real compiler, and so does a launcher of the recipe's own.
    if is_compiler(compiler) && !layout.is_in_bin(compiler) {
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
    ends_with_any(
        name_without_version(program),
        &["cc", "c++", "g++", "clang"],
    )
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
                    return Ok(exit_code(run.output.status));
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
        if let Some(text) = &found.header.depfile {
            let file = self.compile.depfile.path(object);
            let text = self.layout.for_depfiles().local(text);
            fs::write(&file, text).or_failed(file.display())?;
        }
        Ok(Outcome::Hit(found.name))
    }

    /// Compiles, and has the compiler list all that it read. The build gets the compiler's own depfile.
    fn run(&self) -> Result<Run> {
        let Compile {
            depfile, object, ..
        } = &self.compile;
        let scratch = disk::temporary_in(&self.layout.work.join("tmp"))?;
        let metadata = scratch.as_file().metadata().or_failed("a temporary file")?;

        let object_before = stat_of(object);
        let mut compiler = self.command();
        if depfile.is_wanted {
            let _ = fs::remove_file(depfile.path(object));
        } else {
            compiler.args(["-MD", "-MF"]).arg(scratch.path());
        }
        let output = compiler.args(&self.compile.given).output();
        let output = output.or_failed(self.compiler.display())?;
        print(&output.stdout, &output.stderr);

        let mut list = scratch.path().to_owned();
        if depfile.is_whole {
            list = depfile.path(object);
        } else if depfile.is_wanted && output.status.success() {
            let mut lister = self.command();
            lister.args(["-M", "-MF"]).arg(&list);
            let listed = lister.args(&self.compile.arguments).output();
            if !listed.is_ok_and(|listed| listed.status.success()) {
                let _ = fs::remove_file(&list);
            }
        }
        Ok(Run {
            began: Stat::from(&metadata).changed,
            wrote_object: stat_of(object) != object_before,
            output,
            listed: depfile::parse(&fs::read_to_string(list).unwrap_or_default()),
        })
    }

    fn portable_depfile(&self) -> Result<Option<String>, Reason> {
        if !self.compile.depfile.is_wanted {
            return Ok(None);
        }
        let file = self.compile.depfile.path(&self.compile.object);
        let text = fs::read_to_string(file).map_err(|error| format!("its depfile: {error}"))?;
        Ok(Some(self.layout.for_depfiles().portable(&text)))
    }

    /// Returns the name of the new entry.
    fn keep(&self, key: Digest, run: &Run, entries: &Entries) -> Result<String, Reason> {
        if run.listed.is_empty() {
            return Err("the compiler did not list its files".into());
        }
        // An option that is not understood may have named another object.
        if !run.wrote_object {
            return Err(format!(
                "the compiler did not write `{}`",
                self.compile.object
            ));
        }
        let reads = Reads::of(&run.listed, self)?;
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
            depfile: self.portable_depfile()?,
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
    wrote_object: bool,
    output: Output,
    listed: Vec<String>,
}

fn stat_of(file: &str) -> Option<Stat> {
    fs::metadata(file).ok().as_ref().map(Stat::from)
}

fn print(stdout: &[u8], stderr: &[u8]) {
    let _ = io::stdout().write_all(stdout);
    let _ = io::stderr().write_all(stderr);
}
