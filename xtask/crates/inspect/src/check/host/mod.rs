//! Will it run on that machine?

mod machine;
mod nvidia;
mod rocm;
mod verdict;

use std::collections::BTreeSet;

use dunnage_store::Tree;

pub(super) use self::machine::FLOOR;
pub(super) use self::nvidia::mark_too_new;
pub(super) use self::rocm::kernel_line;
pub use self::verdict::HostVerdict;
use super::{Checker, Finding, HOST, UNNAMED};
use crate::document::some_of;
use crate::gpu::{Folder, Folders};
use crate::loader::System;
use crate::{CheckOptions, Facts, Host, Target};

/// The host's GPUs take the place of the targets in `options`.
pub fn check_host(tree: &Tree<Facts>, options: &CheckOptions, host: &Host) -> HostVerdict {
    let mut folders = Folders::of(tree, options);
    let (used, unused) = split_gpus(&folders, options, host);
    let options = CheckOptions {
        targets: used,
        ..options.clone()
    };
    let system = System::new(tree, &options);
    let mut checker = Checker::new(&system);
    let driver = nvidia::driver_in_use(&mut checker, host);
    checker.run(&mut folders, driver.as_ref());

    checker.ran.insert(HOST);
    machine::check(&mut checker, host);
    nvidia::check(&mut checker, host, driver.as_ref());
    rocm::check(&mut checker, host);
    note_unused(&mut checker, &folders, host, &unused);
    let serving_all = check_alternatives(&mut checker, &folders);
    let too_new = checker
        .unloadable
        .iter()
        .filter(|(_, it)| it.is_for_this_host);
    let too_new = too_new.map(|(path, _)| path.to_string()).collect();
    HostVerdict::new(host, serving_all, too_new, checker.finish())
}

/// The GPUs that must be served, and those that the image does not try to use. A machine often has
/// another vendor's GPU in its processor, and an image with no GPU code runs anywhere.
fn split_gpus(
    folders: &Folders,
    options: &CheckOptions,
    host: &Host,
) -> (Vec<Target>, Vec<Target>) {
    let compiled_for = folders.targets();
    let gpus: BTreeSet<Target> = host
        .targets()
        .into_iter()
        .map(|gpu| options.as_overridden(gpu))
        .collect();
    let has_code_of_vendor = |gpu: &Target| compiled_for.iter().any(|it| it.same_vendor(*gpu));
    let (used, unused): (Vec<_>, Vec<_>) = gpus.into_iter().partition(has_code_of_vendor);

    let is_for_another_vendor = used.is_empty() && has_linux_gpu_code(folders);
    if is_for_another_vendor {
        (unused, used)
    } else {
        (used, unused)
    }
}

/// Packages for Linux often carry Metal's shader sources too, and never use them.
fn has_linux_gpu_code(folders: &Folders) -> bool {
    folders.targets().iter().any(|it| *it != Target::Metal)
}

fn note_unused(checker: &mut Checker, folders: &Folders, host: &Host, unused: &[Target]) {
    if !unused.is_empty() {
        let message = format!("has no code for the host's {}", some_of(unused));
        checker.add(Finding::warning(HOST, UNNAMED, "", message));
    }
    if host.gpus.as_ref().is_some_and(Vec::is_empty) && has_linux_gpu_code(folders) {
        let message = "has GPU code, and the host has no GPU";
        checker.add(Finding::warning(HOST, UNNAMED, "", message));
    }
}

/// Returns the folders that serve all of a vendor's GPUs. A program loads one of its alternative
/// folders, so each GPU having some folder is not enough.
fn check_alternatives(checker: &mut Checker, folders: &Folders) -> Vec<String> {
    let targets = &checker.system.options.targets;

    let mut serving_all = Vec::new();
    for gpus in targets.chunk_by(|one, next| one.same_vendor(*next)) {
        let serving_some = folders
            .iter()
            .filter(|folder| gpus.iter().any(|gpu| folder.serves(*gpu)));
        let (whole, partial): (Vec<Folder>, Vec<Folder>) =
            serving_some.partition(|folder| gpus.iter().all(|gpu| folder.serves(*gpu)));

        for folder in &partial {
            let is_alternative = |other: &&Folder| folder.is_alternative_to(**other);
            let better: Vec<_> = whole.iter().filter(is_alternative).copied().collect();
            // A library with no alternative has been reported by itself.
            if !better.is_empty() || partial.iter().any(|other| is_alternative(&other)) {
                checker.add(passed_over(*folder, gpus, &better));
            }
        }
        serving_all.extend(whole.iter().map(|folder| folder.path.to_owned()));
    }
    serving_all
}

/// The finding for a folder that serves only some of `gpus`. `whole` are its alternatives that
/// serve them all.
fn passed_over(folder: Folder, gpus: &[Target], whole: &[Folder]) -> Finding {
    let lacking = some_of(gpus.iter().filter(|gpu| !folder.serves(**gpu)));
    if whole.is_empty() {
        let message =
            format!("does not serve {lacking}, and no alternative serves all of the GPUs");
        return Finding::failure(HOST, UNNAMED, folder.path, message);
    }
    let others = some_of(whole.iter().map(|folder| folder.path));
    let message = format!("does not serve {lacking}, so all of the GPUs can use only {others}");
    Finding::warning(HOST, UNNAMED, folder.path, message)
}
