//! The programs of the host that a step may run, and the files that they need in order to run.
//!
//! Those files are named one by one. To open all of `/usr/lib` would let a step link or copy a
//! library of the host that is none of its inputs.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_store::disk::Stat;
use dunnage_store::{Context, Digest, Result, Store, failed};

use super::sandbox::{LAUNCHERS, SYSTEM_PATH};

/// What scripts take for granted. None of them is a compiler, so none shapes a binary.
const UTILITIES: &str = "[ awk basename bash cat chmod cmp comm cp cut date dd diff dirname echo \
    egrep env expr false fgrep find grep gzip head id install ln ls mkdir mktemp mv od printf pwd \
    readlink realpath rm rmdir sed seq sh sha256sum sleep sort stat tail tar tee test touch tr \
    true uname uniq wc xargs";

/// How the names of glibc's files and GCC's run-time libraries begin. A toolchain's programs take
/// these from the host, and so do the programs that a step builds and then runs.
const C_RUNTIME: &str = "gconv libanl.so. libc.so. libdl.so. libgcc_s.so. libm.so. libmvec.so. \
    libnss_ libpthread.so. libresolv.so. librt.so. libstdc++.so. libutil.so.";

/// Where an installation keeps what its programs need. Headers are not among these.
const INSTALLATION_PARTS: [&str; 6] = ["bin", "lib", "lib64", "libexec", "share", "pyvenv.cfg"];

const LOADER_CACHE: &str = "/etc/ld.so.cache";
const LIBRARIES_MEMO: &str = "host-libraries";
/// The kernel reads no more of a script's first line.
const MAX_SHEBANG: u64 = 256;

pub(super) struct HostTools {
    utilities: Vec<PathBuf>,
    /// Those that the recipe names in `host_tools`.
    declared: Vec<PathBuf>,
}

impl HostTools {
    pub fn find(declared: &[String]) -> Result<Self> {
        let users_path = env::var_os("PATH").unwrap_or_default();
        let find_declared = |name: &String| {
            find_program(name, &users_path).ok_or_else(|| {
                failed!("the host has no `{name}`").hint("install it, or pin it in `toolchain`")
            })
        };
        Ok(Self {
            utilities: system_programs(UTILITIES.split_whitespace()),
            declared: declared.iter().map(find_declared).collect::<Result<_>>()?,
        })
    }

    /// Fills `bin` with a link to each.
    pub fn link_into(&self, bin: &Path) -> Result<()> {
        for tool in self.utilities.iter().chain(&self.declared) {
            let link = bin.join(tool.file_name().unwrap_or_default());
            if !link.exists() {
                symlink(tool, &link).or_failed(link.display())?;
            }
        }
        Ok(())
    }

    /// The tools, and the files and folders that they need.
    pub fn readable(&self, store: &Store, project: &Path) -> Result<Vec<PathBuf>> {
        let mut declared = self.declared.clone();
        declared.extend(self.declared.iter().filter_map(|tool| interpreter_of(tool)));
        let programs = [&self.utilities[..], &system_programs(LAUNCHERS), &declared].concat();
        let libraries = libraries_of(&programs, store)?;

        let mut readable = vec![LOADER_CACHE.into()];
        let libc = libraries.iter().find(|file| file.ends_with("libc.so.6"));
        let system_libraries = libc.and_then(|libc| libc.parent());
        if let Some(folder) = system_libraries {
            // Nothing says which libraries a declared tool's plug-ins and helpers will load.
            let is_needed =
                |name: &str| is_c_runtime(name) || (!declared.is_empty() && name.contains(".so."));
            readable.extend(children(folder, is_needed));
        }

        let mut private = vec![store.root().to_owned(), project.to_owned()];
        private.extend(env::home_dir());
        for tool in declared {
            for tool in [tool.canonicalize().or_failed(tool.display())?, tool] {
                readable.extend(support_files(&tool, system_libraries, &private));
            }
        }
        readable.extend(programs);
        readable.extend(libraries);
        Ok(readable)
    }
}

fn find_program(name: &str, search_path: &OsStr) -> Option<PathBuf> {
    let mut candidates = env::split_paths(search_path).map(|folder| folder.join(name));
    std::path::absolute(candidates.find(|program| program.is_file())?).ok()
}

/// Those of `names` that the system has.
fn system_programs<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<PathBuf> {
    let find = |name| find_program(name, SYSTEM_PATH.as_ref());
    names.into_iter().filter_map(find).collect()
}

/// The program that a script's `#!` line names. `env` is a utility, and finds only declared tools.
fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let start = BufReader::new(File::open(script).ok()?.take(MAX_SHEBANG));
    let line = start.lines().next()?.ok()?;
    let interpreter = Path::new(line.strip_prefix("#!")?.split_whitespace().next()?);
    let is_utility = UTILITIES
        .split_whitespace()
        .any(|name| interpreter.ends_with(name));
    (interpreter.is_file() && !is_utility).then(|| interpreter.into())
}

/// The loader and the shared libraries that `programs` start with.
fn libraries_of(programs: &[PathBuf], store: &Store) -> Result<BTreeSet<PathBuf>> {
    let stat = |file: &Path| {
        fs::metadata(file)
            .ok()
            .map(|metadata| Stat::from(&metadata))
    };
    let stats: Vec<_> = programs.iter().map(|program| stat(program)).collect();
    let key = Digest::of_value(&(stats, stat(LOADER_CACHE.as_ref())));
    if let Some(libraries) = store.recall(LIBRARIES_MEMO, key) {
        return Ok(libraries);
    }

    // Its status is no use, as it also fails for a script or a static program.
    let mut ldd = Command::new("ldd");
    ldd.env_clear().env("PATH", SYSTEM_PATH).args(programs);
    let printed = ldd.output().or_failed("cannot run ldd")?.stdout;
    let printed = String::from_utf8_lossy(&printed);
    let libraries = printed.lines().filter_map(library_in).collect();
    store.remember(LIBRARIES_MEMO, key, &libraries, &[])?;
    Ok(libraries)
}

/// The path in a line of `ldd`, which is `NAME => PATH (ADDRESS)` or `PATH (ADDRESS)`.
fn library_in(line: &str) -> Option<PathBuf> {
    let (names, _address) = line.trim().rsplit_once(" (0x")?;
    let library = Path::new(names.rsplit(" => ").next()?);
    library.is_absolute().then(|| library.into())
}

fn is_c_runtime(name: &str) -> bool {
    C_RUNTIME
        .split_whitespace()
        .any(|start| name.starts_with(start))
}

/// The modules, data and helpers of a declared tool. No folder that holds one of `private` counts
/// as its installation.
fn support_files(
    tool: &Path,
    system_libraries: Option<&Path>,
    private: &[PathBuf],
) -> Vec<PathBuf> {
    let Some(prefix) = tool.ancestors().nth(2) else {
        return Vec::new();
    };
    let holds_other_things = prefix == Path::new("/usr")
        || prefix == Path::new("/usr/local")
        || prefix.ends_with(".local")
        || private.iter().any(|folder| folder.starts_with(prefix));

    if holds_other_things {
        let name = tool.file_name().unwrap_or_default().to_string_lossy();
        let is_its_own = |other: &str| family(other) == family(&name) && !family(other).is_empty();
        let mut folders = ["lib", "lib64", "libexec", "share"]
            .map(|part| prefix.join(part))
            .to_vec();
        folders.push("/etc".into());
        folders.extend(system_libraries.map(Path::to_owned));
        return folders
            .iter()
            .flat_map(|folder| children(folder, is_its_own))
            .collect();
    }
    // A version manager's shim can start any version under its root.
    if tool.starts_with(prefix.join("shims")) {
        return vec![prefix.into()];
    }
    INSTALLATION_PARTS.map(|part| prefix.join(part)).into()
}

/// What a tool's name has in common with those of its folders: `python3` has `python3.11`, and
/// `git` has `git-core`.
fn family(name: &str) -> &str {
    let name = name
        .trim_start_matches("x86_64-linux-gnu")
        .trim_start_matches('-');
    if name.starts_with("g++") || name.starts_with("gfortran") {
        return "gcc";
    }
    name.split(|c: char| !c.is_ascii_alphabetic())
        .next()
        .unwrap_or(name)
}

pub(super) fn children(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let wanted = all.filter(|child| is_wanted(&child.file_name().to_string_lossy()));
    wanted.map(|child| child.path()).collect()
}
