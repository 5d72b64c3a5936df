//! Keeps the store's path out of the binaries that CMake installs.
//!
//! CMake gives a binary a run path of absolute folders, and blanks it when it installs the binary.
//! The blank keeps the length of the store's path, and a build ID keeps its hash. So the linker gets
//! a placeholder that is the same in every store, and the real run path is then written over it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use dunnage_store::{Context, Result, failed};
use memchr::{memchr, memmem};
use object::{Object, ObjectSection, ReadCache};
use tempfile::NamedTempFile;

use super::{WorkFolder, own_program};

pub(super) const LAUNCHER: &str = "link-launcher";
/// The wrappers start their compiler through the program in this variable, if there is one.
const VARIABLE: &str = "LINK_LAUNCHER";

const RUN_PATH_OPTION: &str = "-Wl,-rpath,";
/// The room that the placeholder has for each folder.
const FOLDER_BYTES: usize = 512;

struct RunPath {
    real: String,
    placeholder: String,
}

/// Sends the wrappers of `command` through [`launch`]. `program` is the copy of dunnage.
pub(super) fn serve(work: &WorkFolder, command: &mut Command, program: &Path) -> Result<()> {
    let launcher = work.path("bin").join(LAUNCHER);
    command.env(VARIABLE, &launcher);
    own_program::add_launcher(program, &launcher)
}

/// Runs inside the sandbox, for each call of a wrapper.
pub(super) fn launch(compiler: &OsStr, arguments: &[OsString]) -> Result<ExitCode> {
    let mut command = Command::new(compiler);
    let output = arguments.iter().skip_while(|it| *it != "-o").nth(1);
    let hidden = arguments.iter().enumerate().find_map(|(index, argument)| {
        let mut words = words_of(argument.to_str()?)?;
        let run_path = RunPath::hide(&mut words)?;
        Some((index, words, run_path))
    });
    let (Some(output), Some((index, mut words, run_path))) = (output, hidden) else {
        let error = command.args(arguments).exec();
        return Err(failed!("{}: {error}", compiler.display()));
    };

    // GNU ld also searches the run path, for the libraries that libraries need.
    let folders = run_path.real.trim_end_matches(':');
    words.push(format!("-Wl,-rpath-link,{folders}"));

    // Words that came in a response file may be too many for a command line.
    let response = NamedTempFile::new().or_failed("a temporary file")?;
    let text = shlex::try_join(words.iter().map(String::as_str)).or_failed("a link")?;
    fs::write(&response, text).or_failed(response.path().display())?;
    let mut arguments = arguments.to_vec();
    arguments[index] = format!("@{}", response.path().display()).into();

    let status = command
        .args(arguments)
        .status()
        .or_failed(compiler.display())?;
    if status.success() && Path::new(output).is_file() {
        run_path.restore_in(output)?;
    }
    Ok(own_program::exit_code(status))
}

/// The argument itself, or the words of the response file that it names.
fn words_of(argument: &str) -> Option<Vec<String>> {
    match argument.strip_prefix('@') {
        Some(file) => shlex::split(&fs::read_to_string(file).ok()?),
        None => Some(vec![argument.into()]),
    }
}

impl RunPath {
    /// Puts the placeholder among the words of a link.
    fn hide(words: &mut [String]) -> Option<Self> {
        words.iter_mut().find_map(|word| {
            let run_path = Self::of(word)?;
            *word = format!("{RUN_PATH_OPTION}{}", run_path.placeholder);
            Some(run_path)
        })
    }

    /// CMake ends a run path with a colon if it will replace it.
    fn of(option: &str) -> Option<Self> {
        let real = option.strip_prefix(RUN_PATH_OPTION)?;
        let folders = real.split(':').filter(|it| !it.is_empty()).count();
        let placeholder = "X".repeat(folders * FOLDER_BYTES) + ":";
        let is_replaced = real.ends_with(':') && folders > 0;
        (is_replaced && real.len() <= placeholder.len()).then(|| Self {
            real: real.into(),
            placeholder,
        })
    }

    fn restore_in(&self, binary: &OsStr) -> Result<()> {
        let name = binary.display();
        let file = File::options().read(true).write(true).open(binary);
        let file = file.or_failed(&name)?;
        let contents = ReadCache::new(&file);
        // A static program has no run path, and nor has what a mere compile writes.
        let elf = object::File::parse(&contents).ok();
        let Some(section) = elf.as_ref().and_then(|it| it.section_by_name(".dynstr")) else {
            return Ok(());
        };
        let strings = section.data().or_failed(&name)?;
        let Some(start) = memmem::find(strings, self.placeholder.as_bytes()) else {
            return Ok(());
        };

        // The linker may have joined the folders of other options on.
        let rest = &strings[start + self.placeholder.len()..];
        let joined = &rest[..memchr(0, rest).unwrap_or(rest.len())];
        let mut restored = [self.real.as_bytes(), joined].concat();
        restored.resize(self.placeholder.len() + joined.len(), 0);

        let (section_start, _) = section.file_range().unwrap_or_default();
        file.write_all_at(&restored, section_start + start as u64)
            .or_failed(&name)
    }
}
