//! What can be told from files one at a time: damage, broken links and copies.

use std::collections::BTreeMap;

use dunnage_store::{Kind, path};

use super::{Checker, Finding, GPU, LIBRARIES, LINKS, Normal};
use crate::facts::{Format, Trouble};
use crate::loader::{self, Binary, System};
use crate::lookup;

const GPU_CODE_SUFFIXES: [&str; 4] = [".cubin", ".hsaco", ".co", ".metallib"];

/// What a container runtime provides, and what slim images leave out on purpose.
const MAY_BE_ABSENT: [&str; 12] = [
    "/dev",
    "/proc",
    "/run",
    "/sys",
    "/tmp",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/machine-id",
    "/usr/share/doc",
    "/usr/share/info",
    "/usr/share/locale",
    "/usr/share/man",
];

/// Reports each file that is in a known format but could not be read.
pub(super) fn check_damage(checker: &mut Checker) {
    for (path, facts) in checker.system.tree.files() {
        if let Some(Format::Unreadable(trouble)) = facts.format() {
            checker.add(unreadable(checker, path, trouble));
        }
        if let Some(gpu) = facts.gpu()
            && let Some(trouble) = &gpu.trouble
        {
            checker.add(Finding::troubled(GPU, path, trouble));
        }
    }
}

fn unreadable(checker: &Checker, path: &str, trouble: &Trouble) -> Finding {
    if GPU_CODE_SUFFIXES
        .iter()
        .any(|suffix| path.ends_with(suffix))
    {
        return Finding::troubled(GPU, path, trouble);
    }

    match trouble {
        Trouble::Damaged(_) if !may_be_loaded(checker, path) => {
            Finding::warning(LIBRARIES, "damaged-file", path, trouble.to_string())
        }
        _ => Finding::troubled(LIBRARIES, path, trouble),
    }
}

/// Compilers and debuggers ship damaged files to test themselves on, which nothing loads.
pub(super) fn may_be_loaded(checker: &Checker, path: &str) -> bool {
    let name = path::file_name(path);
    checker.must_load(path)
        || lookup::is_executable(checker.system.tree, path)
        || name.contains(".so")
        || name.contains(".dylib")
}

/// Reports each file that has the name of a library or of GPU code, and is neither.
pub(super) fn check_lookalikes(checker: &mut Checker) {
    for (path, facts) in checker.system.tree.files() {
        let (kind, message) = match facts.format() {
            Some(Format::LfsPointer) if is_named_like_code(path) => (
                "lfs-pointer",
                "is a Git LFS pointer, and not the file that it stands for",
            ),
            // Files of debugging information have the names of their libraries.
            None if has_versioned_name(path) && !path.contains("debug/") => (
                "not-a-library",
                "has the name of a shared library, but is none",
            ),
            _ => continue,
        };
        let finding = Finding::failure(LIBRARIES, kind, path, message);
        checker.add(finding.fails_if(checker.must_load(path)));
    }
}

fn is_named_like_code(path: &str) -> bool {
    let mut suffixes = GPU_CODE_SUFFIXES.iter().chain(&[".so", ".dylib"]);
    has_versioned_name(path) || suffixes.any(|suffix| path.ends_with(suffix))
}

/// Such as `libz.so.1.3`. Without a version, it may be a script for the linker.
fn has_versioned_name(path: &str) -> bool {
    let unversioned = path.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    unversioned.len() < path.len()
        && unversioned.ends_with(".so")
        && path::file_name(path).starts_with("lib")
}

/// Reports each link that leads nowhere.
pub(super) fn check_links(checker: &mut Checker) {
    let system = checker.system;
    checker.ran.insert(LINKS);
    for (link, entry) in system.tree.iter() {
        let Kind::Link(target) = &entry.kind else {
            continue;
        };
        let message = match system.tree.locate(link) {
            None => "is a loop of links".into(),
            Some(end) if is_there_or_excused(system, &end) => continue,
            Some(_) => format!("is a link to {target}, which is not in the image"),
        };
        // A volume may supply a file, but hardly a library that is asked for by its version.
        let is_library = path::file_name(link).contains(".so.") || link.ends_with(".dylib");
        checker.add(
            Finding::failure(LINKS, "broken-link", link, message)
                .about(target)
                .fails_if(is_library),
        );
    }
}

fn is_there_or_excused(system: &System, real_path: &str) -> bool {
    let is_inside = |folder: &&str| path::strip(real_path, folder).is_some();
    real_path == "/"
        || system.tree.get(real_path).is_some()
        || MAY_BE_ABSENT.iter().any(is_inside)
        || system.host_supplies(path::file_name(real_path))
}

/// Reports two files with one SONAME in one folder. They were a file and a link to it, until a copy
/// followed the link.
pub(super) fn check_copies(checker: &mut Checker) {
    let mut seen = BTreeMap::new();
    for Binary { path, elf } in checker.system.binaries() {
        let Some(soname) = elf.soname.as_deref() else {
            continue;
        };
        // Plugins that were built from one template can share a SONAME that is none of their names.
        let is_named_after_soname = soname.split('.').next() == Some(lookup::stem(path));
        if !is_named_after_soname {
            continue;
        }
        if let Some((other, size)) = seen.insert((path::parent(path), soname), (path, elf.size)) {
            let message = format!("has the same SONAME, {soname}, as {other}");
            let hint = "copy libraries with their links: \
                        a program that opens both gets two of everything";
            let is_copy_in_wheel = size == elf.size
                && loader::python_packages(path).is_some()
                && !checker.must_load(path);
            let finding = Finding::warning(LIBRARIES, "same-soname", path, message)
                .about(other)
                .hint(hint);
            checker.add(finding.normal_if(is_copy_in_wheel, Normal::CopyInWheel));
        }
    }
}
