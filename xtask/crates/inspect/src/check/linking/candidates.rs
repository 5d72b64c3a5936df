//! Which binaries are worth a trial load, and in which order.

use std::collections::HashSet;

use dunnage_store::path;

use crate::check::unloadable::Attempts;
use crate::check::{Checker, DRIVER, Finding, LIBRARIES, SYMBOLS, files};
use crate::facts::Flaw;
use crate::loader::Binary;

/// Those that no loader of the image would take are reported, and left out.
pub(super) fn in_order<'a>(
    checker: &mut Checker<'a>,
    attempts: &mut Attempts<'a>,
) -> Vec<Binary<'a>> {
    let system = checker.system;
    let mut binaries = Vec::new();
    for binary in system.binaries() {
        checker.ran.extend([LIBRARIES, SYMBOLS, DRIVER]);
        // Packages often carry files for other systems, which nothing is meant to load.
        if let Some(why) = why_foreign(checker, binary) {
            attempts.note_foreign(binary, &why);
            let finding = Finding::failure(LIBRARIES, "other-system", binary.path, why);
            checker.add(finding.fails_if(checker.must_load(binary.path)));
        } else if let Some(flaw) = system.objection_to(binary.elf) {
            attempts.note_failure(binary, format!("it {flaw}"));
            let finding =
                Finding::failure(LIBRARIES, "refused-file", binary.path, flaw.to_string())
                    .about(flaw.kind());
            checker.add(finding.fails_if(is_meant_to_load(checker, binary, flaw)));
        } else {
            binaries.push(binary);
        }
    }
    sort_for_trial(checker, &mut binaries);
    binaries
}

/// Whether a flaw in a file fails the image even if nothing is known to need that file.
fn is_meant_to_load(checker: &Checker, binary: Binary, flaw: Flaw) -> bool {
    // Firmware and boot loaders are ELF too, and follow rules of their own.
    let is_for_linux = !binary.elf.needed.is_empty() || binary.elf.soname.is_some();
    let is_broken = flaw.stops_any_loader() && is_for_linux;
    checker.must_load(binary.path) || (is_broken && files::may_be_loaded(checker, binary.path))
}

/// Why nothing in this image could load a file, if that is so.
fn why_foreign<'a>(checker: &Checker<'a>, Binary { path, elf }: Binary<'a>) -> Option<String> {
    let system = checker.system;
    let libc = system.loader_for(elf).libc;
    let has_loader = system.has_loader(elf, libc);

    // An image may hold a second architecture with its own loader, but cannot start in it.
    let is_entrypoint = checker.started.contains(&path);
    if elf.machine != checker.machine && (!has_loader || is_entrypoint) {
        let runs_without_loader =
            elf.machine == "386" && checker.machine == "amd64" && elf.needed.is_empty();
        if runs_without_loader {
            return None;
        }
        let machine = &elf.machine;
        return Some(format!(
            "is for {machine}, and the image is for {}",
            checker.machine
        ));
    }

    if !elf.is_program && !has_loader && system.has_loader(elf, libc.other()) {
        return Some(format!("is for {libc}, and the image has {}", libc.other()));
    }
    None
}

/// Programs go first. What others need goes last, as it is best judged where they load it. Among
/// the rest, the entrypoint and then the payload lead, so that chains begin with them.
fn sort_for_trial(checker: &Checker, binaries: &mut [Binary]) {
    let needed: HashSet<&str> = binaries
        .iter()
        .flat_map(|binary| &binary.elf.needed)
        .map(|name| path::file_name(name))
        .collect();
    binaries.sort_by_cached_key(|&Binary { path, elf }| {
        let name = elf.soname.as_deref().unwrap_or(path::file_name(path));
        let is_library = !elf.is_program;
        let is_needed = needed.contains(name);
        let is_entrypoint = checker.started.contains(&path);
        let is_in_base = !checker.is_payload(path);
        (is_library, is_needed, !is_entrypoint, is_in_base)
    });
}
