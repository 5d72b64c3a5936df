//! Stands before each compiler of a `command` step, and keeps the store's path out of what it makes:
//! `compiler-launcher COMPILER ARGUMENT…`.
//!
//! The wrappers cannot do this alone, since a step may bring a compiler of its own, such as ROCm's.
//! It works apart from the compiler cache, so that turning the cache off changes no object.

mod options;
mod run_path;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use dunnage_store::{Result, failed};

use super::compiler_cache::{self, find_program, name_without_version};
use super::{WorkFolder, own_program, wrappers};

pub(super) const LAUNCHER: &str = "compiler-launcher";
/// The wrappers start their compiler through the program in this variable, if there is one.
pub(super) const VARIABLE: &str = "COMPILER_LAUNCHER";
/// Does for any nvcc what the wrapper does for the toolchain's.
const NVCC_LAUNCHER: &str = "nvcc-launcher";

const CMAKE_LANGUAGES: [&str; 4] = ["C", "CXX", "CUDA", "HIP"];

/// The compilers whose options are known.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Family {
    Gcc,
    Clang,
    Hipcc,
    Nvcc,
}

/// Sends the compilers of `command` through [`launch`]. `program` is the copy of dunnage. The
/// recipe's `env` has the last word.
pub(super) fn serve(work: &WorkFolder, command: &mut Command, program: &Path) -> Result<()> {
    if work.step.env.contains_key(VARIABLE) {
        return Ok(());
    }
    let launcher = work.path("bin").join(LAUNCHER);
    command.env(VARIABLE, &launcher);
    for language in CMAKE_LANGUAGES {
        let variable = format!("CMAKE_{language}_COMPILER_LAUNCHER");
        if !work.step.env.contains_key(&variable) {
            command.env(variable, &launcher);
        }
    }
    let for_nvcc = launcher.with_file_name(NVCC_LAUNCHER);
    wrappers::write_script(&for_nvcc, &wrappers::nvcc_launcher())?;
    own_program::add_launcher(program, &launcher)
}

/// Runs inside the sandbox, once for each compile and each link.
pub(super) fn launch(launcher: &Path, name: &OsStr, arguments: &[OsString]) -> Result<ExitCode> {
    let compiler = find_program(name.as_ref());
    // A wrapper comes back here with the real compiler.
    let is_wrapper = compiler.parent() == launcher.parent();
    let family = Family::of(&compiler).filter(|_| !is_wrapper);

    let mut command = match (family, compiler_cache::launcher_of_process()) {
        (Some(Family::Nvcc), _) => through(launcher.with_file_name(NVCC_LAUNCHER), &compiler),
        (_, Some(cache)) => through(cache, &compiler),
        (_, None) => Command::new(&compiler),
    };
    if let Some(family) = family.filter(|it| *it != Family::Nvcc) {
        command.args(options::to_add(family, arguments));
        if let Some(link) = run_path::Link::read(arguments) {
            return link.run(command);
        }
    }
    let error = command.args(arguments).exec();
    Err(failed!("{}: {error}", compiler.display()))
}

fn through(launcher: impl AsRef<OsStr>, compiler: &Path) -> Command {
    let mut command = Command::new(launcher);
    command.arg(compiler);
    command
}

/// The argument itself, or the words of the response file that it names.
fn words_of(argument: &str) -> Option<Vec<String>> {
    match argument.strip_prefix('@') {
        Some(file) => shlex::split(&fs::read_to_string(file).ok()?),
        None => Some(vec![argument.into()]),
    }
}

impl Family {
    /// A name may have a target before it, as `aarch64-linux-gnu-g++-13` has.
    fn of(compiler: &Path) -> Option<Self> {
        match name_without_version(compiler).rsplit('-').next()? {
            "cc" | "c++" | "gcc" | "g++" => Some(Self::Gcc),
            "clang" | "clang++" | "amdclang" | "amdclang++" => Some(Self::Clang),
            "hipcc" => Some(Self::Hipcc),
            "nvcc" => Some(Self::Nvcc),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compiler_is_known_by_its_whole_name() {
        for (name, family) in [
            ("/usr/bin/aarch64-linux-gnu-g++-13", Some(Family::Gcc)),
            ("/opt/rocm-6.4.1/llvm/bin/clang++", Some(Family::Clang)),
            ("clang-21", Some(Family::Clang)),
            ("amdclang++", Some(Family::Clang)),
            ("hipcc", Some(Family::Hipcc)),
            ("nvcc", Some(Family::Nvcc)),
            ("nvc++", None),
            ("pgcc", None),
            ("gcc-ar", None),
            ("ccache", None),
        ] {
            assert_eq!(Family::of(name.as_ref()), family, "{name}");
        }
    }
}
