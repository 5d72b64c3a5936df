//! Keeps the store's path out of the binaries that CMake installs.
//!
//! CMake gives a binary a run path of absolute folders, and blanks it when it installs the binary.
//! The blank keeps the length of the store's path, and a build ID keeps its hash. So the linker gets
//! a placeholder that is the same in every store, and the real run path is then written over it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use dunnage_store::{Context, Result};
use memchr::{memchr, memmem};
use object::{Object, ObjectSection, ReadCache};
use tempfile::NamedTempFile;

use super::words_of;
use crate::step::own_program;

const RUN_PATH_OPTION: &str = "-Wl,-rpath,";
/// The room that the placeholder has for each folder.
const FOLDER_BYTES: usize = 512;

/// A link whose run path CMake will replace.
pub(super) struct Link<'a> {
    arguments: &'a [OsString],
    output: &'a OsStr,
    /// Which argument gave the run path.
    index: usize,
    /// What goes in that argument's place.
    words: Vec<String>,
    run_path: RunPath,
}

struct RunPath {
    real: String,
    placeholder: String,
}

impl<'a> Link<'a> {
    pub fn read(arguments: &'a [OsString]) -> Option<Self> {
        let output = arguments.iter().skip_while(|it| *it != "-o").nth(1)?;
        arguments.iter().enumerate().find_map(|(index, argument)| {
            let mut words = words_of(argument.to_str()?)?;
            let run_path = RunPath::hide(&mut words)?;
            Some(Self {
                arguments,
                output,
                index,
                words,
                run_path,
            })
        })
    }

    pub fn run(mut self, mut compiler: Command) -> Result<ExitCode> {
        // GNU ld also searches the run path, for the libraries that libraries need.
        let folders = self.run_path.real.trim_end_matches(':');
        self.words.push(format!("-Wl,-rpath-link,{folders}"));

        // Words that came in a response file may be too many for a command line. Others stay on it,
        // since an old hipcc copies response files to /tmp, which a step cannot write.
        let response = NamedTempFile::new().or_failed("a temporary file")?;
        if self.arguments[self.index]
            .as_encoded_bytes()
            .starts_with(b"@")
        {
            let words = self.words.iter().map(String::as_str);
            let text = shlex::try_join(words).or_failed("a link")?;
            fs::write(&response, text).or_failed(response.path().display())?;
            self.words = vec![format!("@{}", response.path().display())];
        }
        let mut arguments = self.arguments.to_vec();
        let words = self.words.iter().map(OsString::from);
        arguments.splice(self.index..=self.index, words);

        let status = compiler.args(arguments).status();
        let status = status.or_failed(compiler.get_program().display())?;
        if status.success() && Path::new(self.output).is_file() {
            self.run_path.restore_in(self.output)?;
        }
        Ok(own_program::exit_code(status))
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
