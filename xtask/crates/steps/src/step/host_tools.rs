//! The programs of the host that a step may run.

use std::env;
use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use dunnage_store::{Context, Result, failed};

/// What scripts take for granted. None of them is a compiler, so none shapes a binary.
const UTILITIES: &str = "[ awk basename bash cat chmod cmp comm cp cut date dd diff dirname echo \
    egrep env expr false fgrep find grep gzip head id install ln ls mkdir mktemp mv od printf pwd \
    readlink realpath rm rmdir sed seq sh sha256sum sleep sort stat tail tar tee test touch tr \
    true uname uniq wc xargs";

pub(super) struct HostTools {
    utilities: Vec<PathBuf>,
    /// Those that the recipe names in `host_tools`.
    declared: Vec<PathBuf>,
}

impl HostTools {
    pub fn find(declared: &[String]) -> Result<Self> {
        let utilities = UTILITIES
            .split_whitespace()
            .filter_map(|name| find_program(name, "/usr/bin:/bin".as_ref()))
            .collect();

        let users_path = env::var_os("PATH").unwrap_or_default();
        let find_declared = |name: &String| {
            find_program(name, &users_path).ok_or_else(|| {
                failed!("the host has no `{name}`").hint("install it, or pin it in `toolchain`")
            })
        };
        Ok(Self {
            utilities,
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
}

fn find_program(name: &str, search_path: &OsStr) -> Option<PathBuf> {
    env::split_paths(search_path)
        .map(|folder| folder.join(name))
        .find(|program| program.is_file())
}
