//! Why a loader refuses a file that it has found and can read.

use super::process::Object;
use super::{Libc, Process, System};
use crate::facts::{Elf, Flaw, Version};

const FIRST_WITH_FIXED_STACKS: Version = Version(2, 41);

/// glibc sets 1,664 bytes aside for the initial-exec data of all that is opened later. Rounding
/// adds a little, so only more than this is sure not to fit.
const STATIC_TLS_ROOM: u64 = 2048;

/// What each namespace of the tunable `glibc.rtld.nns` adds to that room, at most.
const STATIC_TLS_PER_NAMESPACE: u64 = 336;

/// Why `dlopen` fails for a library that would load with a program.
pub(crate) struct DlopenRefusal<'a> {
    /// The library at fault, which may be a need of the one that is opened.
    pub path: &'a str,
    /// For the names of findings.
    pub kind: &'static str,
    pub why: String,
    pub hint: &'static str,
    pub is_certain: bool,
}

impl DlopenRefusal<'_> {
    /// What to call the library at fault, in a sentence about `opened`.
    pub fn subject(&self, opened: &str) -> &str {
        if self.path == opened { "it" } else { self.path }
    }
}

impl Libc {
    /// The flaw for which this loader refuses a library.
    pub(super) fn objection_to(self, library: &Elf) -> Option<Flaw> {
        let flaw = library.flaw?;
        let is_refused =
            self == Self::Glibc || flaw.stops_any_loader() || flaw == Flaw::NoDynamicSection;
        is_refused.then_some(flaw)
    }
}

impl<'a> System<'a> {
    /// The flaw for which Linux refuses a program, or its own loader a library.
    pub fn objection_to(&self, elf: &'a Elf) -> Option<Flaw> {
        let flaw = elf.flaw?;
        // Without a dynamic section, nothing tells a library from a program that needs no loader.
        if elf.is_program || flaw == Flaw::NoDynamicSection {
            return flaw.stops_any_loader().then_some(flaw);
        }
        self.loader_for(elf).libc.objection_to(elf)
    }

    /// A number in `GLIBC_TUNABLES`.
    fn tunable(&self, name: &str) -> Option<u64> {
        let mut settings = self.options.variable("GLIBC_TUNABLES")?.rsplit(':');
        let value = settings.find_map(|it| it.strip_prefix(name)?.strip_prefix('='))?;
        match value.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => value.parse().ok(),
        }
    }
}

impl<'a> Process<'a> {
    /// Why one `dlopen` cannot add the objects `opened` to a process that has loaded `earlier`.
    pub fn dlopen_refusal(
        &self,
        earlier: &[&Object<'a>],
        opened: &[&Object<'a>],
    ) -> Option<DlopenRefusal<'a>> {
        if let Some(refusal) = self.static_tls_refusal(opened) {
            return Some(refusal);
        }
        if self.is_musl() {
            return None;
        }
        if let Some(object) = opened.iter().find(|it| it.elf.forbids_dlopen) {
            return Some(DlopenRefusal {
                path: object.path,
                kind: "nodlopen",
                why: "is marked as not to be opened".into(),
                hint: "link it without -z nodlopen",
                is_certain: true,
            });
        }
        self.stack_refusal(earlier, opened)
    }

    fn stack_refusal(
        &self,
        earlier: &[&Object<'a>],
        opened: &[&Object<'a>],
    ) -> Option<DlopenRefusal<'a>> {
        const ALWAYS_EXECUTABLE: u64 = 2;

        let object = opened.iter().find(|it| it.elf.needs_executable_stack)?;
        let release = self.system.glibc_release(self.loader)?;
        let is_executable_already = earlier.iter().any(|it| it.elf.needs_executable_stack)
            || self.system.tunable("glibc.rtld.execstack") == Some(ALWAYS_EXECUTABLE);
        if release < FIRST_WITH_FIXED_STACKS || is_executable_already {
            return None;
        }
        Some(DlopenRefusal {
            path: object.path,
            kind: "execstack",
            why: format!("needs an executable stack, which glibc {release} gives only at start"),
            hint: "link it with -z noexecstack, or run patchelf --clear-execstack on it",
            is_certain: true,
        })
    }

    fn static_tls_refusal(&self, opened: &[&Object<'a>]) -> Option<DlopenRefusal<'a>> {
        let mut size = 0u64;
        let mut certain_size = 0u64;
        for Object { elf, .. } in opened {
            size = size.saturating_add(elf.static_tls);
            if !elf.imports_tls {
                certain_size = certain_size.saturating_add(elf.static_tls);
            }
        }
        if size == 0 || size <= self.static_tls_room() {
            return None;
        }

        let largest = opened.iter().max_by_key(|it| it.elf.static_tls)?;
        let libc = self.loader.libc;
        Some(DlopenRefusal {
            path: largest.path,
            kind: "static-tls",
            why: format!(
                "has {} bytes of initial-exec thread-local data, which {libc} has no room for",
                largest.elf.static_tls
            ),
            hint: "compile it with -ftls-model=global-dynamic, or name it in LD_PRELOAD",
            is_certain: certain_size > self.static_tls_room(),
        })
    }

    fn static_tls_room(&self) -> u64 {
        if self.is_musl() {
            return 0;
        }
        let tunable = |name| self.system.tunable(name).unwrap_or(0);
        let for_namespaces = tunable("glibc.rtld.nns").saturating_mul(STATIC_TLS_PER_NAMESPACE);
        STATIC_TLS_ROOM
            .saturating_add(tunable("glibc.rtld.optional_static_tls"))
            .saturating_add(for_namespaces)
    }
}
