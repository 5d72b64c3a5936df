//! Which of the files with GPU code no trial could load.

use std::collections::{HashMap, HashSet};

use super::{Checker, SYMBOLS, Severity};
use crate::facts::Elf;
use crate::gpu::Unloadable;
use crate::loader::{self, Binary, Loaded, Process};

/// A library may fail in one process and load in another, which is enough.
#[derive(Default)]
pub(super) struct Attempts<'a> {
    loaded: HashSet<&'a str>,
    failed: HashMap<&'a str, Unloadable>,
}

impl<'a> Attempts<'a> {
    pub fn note_process(&mut self, process: &Process<'a>) {
        for (index, object) in process.objects.iter().enumerate() {
            let binary = Binary {
                path: object.path,
                elf: object.elf,
            };
            if !has_gpu_code(binary.elf) {
                continue;
            }
            match first_absent_need(process, index) {
                Some(name) => self.note_failure(binary, format!("it lacks {name}")),
                None => {
                    self.loaded.insert(binary.path);
                }
            }
        }
    }

    pub fn note_failure(&mut self, binary: Binary<'a>, why: String) {
        // Python loads each extension of a package on its own, and only on request.
        let is_optional = loader::python_packages(binary.path).is_some();
        self.failed.entry(binary.path).or_insert(Unloadable {
            why,
            is_optional,
            is_for_this_host: false,
        });
    }

    /// For a file that was never meant for this image's processor or C library.
    pub fn note_foreign(&mut self, binary: Binary<'a>, why: &str) {
        let why = format!("it {why}");
        self.failed.insert(
            binary.path,
            Unloadable {
                why,
                is_optional: true,
                is_for_this_host: false,
            },
        );
    }

    /// For a plugin that has all its libraries, and that `dlopen` refuses.
    pub fn note_never_opened(&mut self, plugin: Binary<'a>, why: String) {
        self.loaded.remove(plugin.path);
        self.note_failure(plugin, why);
    }

    pub fn finish(mut self, checker: &mut Checker<'a>) {
        for finding in checker.findings.values() {
            if finding.check == SYMBOLS
                && finding.severity == Severity::Failure
                && let Some(binary) = checker.system.open_binary(&finding.path)
            {
                self.note_never_opened(binary, format!("it {}", finding.message));
            }
        }
        self.failed.retain(|path, _| !self.loaded.contains(path));
        checker.unloadable = self.failed;
    }
}

/// rocBLAS and hipBLASLt may keep all their kernels as data.
fn has_gpu_code(elf: &Elf) -> bool {
    let name = elf.soname.as_deref().unwrap_or_default();
    elf.gpu.is_some() || name.starts_with("librocblas") || name.starts_with("libhipblaslt")
}

/// The first library that an object needs, itself or through others, and that was not loaded.
fn first_absent_need<'a>(process: &Process<'a>, index: usize) -> Option<&'a str> {
    let mut reached = vec![index];
    let mut next = 0;
    while let Some(&object) = reached.get(next) {
        for name in &process.objects[object].elf.needed {
            match process.names.get(name.as_str()) {
                Some(Loaded::Failed) => return Some(name),
                Some(Loaded::Object(need)) if !reached.contains(need) => reached.push(*need),
                _ => {}
            }
        }
        next += 1;
    }
    None
}
