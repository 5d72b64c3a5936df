//! The variables that compilers read.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;

use super::launcher::Reason;
use super::layout::Layout;
use crate::step::targets;

/// How the names begin that compilers and their tools read. A compile that is cached gets only these
/// and `TMPDIR`, so a version or a job's number in another cannot cause a miss.
const READ: &str = "AMD_ CCC_ CICC CLANG COMPILER_LAUNCHER COMPILER_PATH CPATH \
    CPLUS_INCLUDE_PATH CUDA C_INCLUDE_PATH DEVICE_LIB_PATH GCC_ HCC_ HIP HOME INCLUDES LANG LC_ \
    LD_ LLVM_ NV OCG_FLAGS PATH PTXAS PWD ROC SOURCE_DATE_EPOCH SYSTEM_INCLUDES TOOLCHAIN TZ WORK";

/// These rewrite the command, have it write one more file, or begin the names of its helpers.
const UNTRACKED: &str =
    "CCC_OVERRIDE_OPTIONS DEPENDENCIES_OUTPUT GCC_EXEC_PREFIX SUNPRO_DEPENDENCIES";

/// The loader puts the libraries that these name into the compiler.
const INJECTING: [&str; 2] = ["LD_AUDIT", "LD_PRELOAD"];

/// Each names places where a compiler finds its own parts.
const PLACES: &str = "COMPILER_PATH CUDA_PATH DEVICE_LIB_PATH HIP_CLANG_PATH \
    HIP_DEVICE_LIB_PATH HIP_PATH ROCM_PATH";

/// Options that nvcc and hipcc put before those of the command, and after them.
const PREPENDED: &str = "NVCC_PREPEND_FLAGS";
const APPENDED: &str = "CUDAFE_FLAGS HIPCC_COMPILE_FLAGS_APPEND INCLUDES NVCC_APPEND_FLAGS \
    OCG_FLAGS PTXAS_FLAGS SYSTEM_INCLUDES";

pub(super) struct Variables(pub BTreeMap<String, String>);

impl Variables {
    /// `None` if one is not UTF-8.
    pub fn of_process() -> Option<Self> {
        let mut variables = BTreeMap::new();
        for (name, value) in env::vars_os() {
            let name = name.into_string().ok()?;
            let mut starts = READ.split_whitespace().chain(UNTRACKED.split_whitespace());
            let is_read = starts.any(|start| name.starts_with(start));
            if is_read && !targets::VARIABLES.contains(&name.as_str()) {
                variables.insert(name, value.into_string().ok()?);
            }
        }
        Some(Self(variables))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn require_tracked(&self) -> Result<(), Reason> {
        if self.get("SOURCE_DATE_EPOCH").is_none() {
            return Err("SOURCE_DATE_EPOCH is not set".into());
        }
        let mut untracked = UNTRACKED.split_whitespace();
        match untracked.find(|name| self.get(name).is_some()) {
            Some(name) => Err(format!("{name} is set")),
            None => Ok(()),
        }
    }

    /// Which folders the compiler's libraries may come from. No list shows what it loaded.
    pub fn pins_of_libraries(&self, layout: &Layout) -> Result<Vec<String>, Reason> {
        let filled = |name: &str| self.get(name).filter(|it| !it.is_empty());
        if let Some(name) = INJECTING.iter().find(|name| filled(name).is_some()) {
            return Err(format!("{name} is set"));
        }
        let Some(list) = filled("LD_LIBRARY_PATH") else {
            return Ok(Vec::new());
        };

        let mut pins = Vec::new();
        for folder in list.split([':', ';']).map(or_working_folder) {
            let at = Path::new(folder);
            // The loader expands `$ORIGIN` and the like, so such a folder may exist after all.
            if at.exists() || folder.contains('$') {
                let pin = layout.pin_of(at);
                pins.push(pin.ok_or_else(|| format!("LD_LIBRARY_PATH leads to `{folder}`"))?);
            }
        }
        Ok(pins)
    }

    pub fn places(&self) -> Vec<String> {
        let places = self.values(PLACES).flat_map(|list| list.split(':'));
        places.map(|it| or_working_folder(it).into()).collect()
    }

    /// All the options of nvcc or hipcc, whose command has `words`.
    pub fn around(&self, words: &[String]) -> Option<Vec<String>> {
        let options = |names| -> Option<Vec<String>> {
            let lists: Option<Vec<_>> = self.values(names).map(shlex::split).collect();
            Some(lists?.concat())
        };
        Some([options(PREPENDED)?, words.into(), options(APPENDED)?].concat())
    }

    fn values(&self, names: &'static str) -> impl Iterator<Item = &str> {
        names.split_whitespace().filter_map(|name| self.get(name))
    }
}

/// In a search path, an empty entry means the working folder.
fn or_working_folder(entry: &str) -> &str {
    if entry.is_empty() { "." } else { entry }
}
