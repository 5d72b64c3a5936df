//! The host's system, processor, page size and kernel.

use crate::check::floors::used_binaries;
use crate::check::{Checker, Finding, Floor, HOST, MachineFloors, UNNAMED};
use crate::{Host, Release};

/// The kind of a file that asks too much. It can be accepted, since a program may pick by machine.
pub(in crate::check) const FLOOR: &str = "host-floor";

pub(super) fn check(checker: &mut Checker, host: &Host) {
    let os = match &checker.system.options.os {
        Some(stated) => stated,
        None if checker.report.macos_floor.is_some() => "darwin",
        None => "linux",
    };
    let machine = checker.machine;
    if let Some((host_os, host_machine)) = host.os_and_architecture()
        && !machine.is_empty()
        && (os, machine) != (host_os, host_machine)
    {
        let message = format!("is for {os}/{machine}, and the host is {host_os}/{host_machine}");
        checker.add(Finding::failure(HOST, UNNAMED, "", message));
        return;
    }

    // With no file, these are the floors of the image's platform.
    check_floors(checker, host, &MachineFloors::of(checker, &[]));
    for binary in used_binaries(checker) {
        check_floors(checker, host, &MachineFloors::of(checker, &[binary]));
    }
}

fn check_floors(checker: &mut Checker, host: &Host, floors: &MachineFloors) {
    let mut refuse = |floor: &Floor, needs: String, has: String| {
        let message = format!("needs {needs}, and the host has {has}");
        let finding = match floor.set_by.starts_with('/') {
            true => Finding::failure(HOST, FLOOR, &floor.set_by, message),
            false => Finding::failure(HOST, UNNAMED, "", message),
        };
        checker.add(finding.about(&floor.version));
    };

    // The names of the levels sort as the levels do.
    if let (Some(floor), Some(level)) = (&floors.cpu_level, host.cpu_level)
        && floor.version > level.to_string()
    {
        let needs = format!("a processor of level {}", floor.version);
        refuse(floor, needs, level.to_string());
    }
    if let (Some(floor), Some(size)) = (&floors.largest_page, host.page_size)
        && floor.version.parse().is_ok_and(|most: u64| size > most)
    {
        let needs = format!("pages of at most {} bytes", floor.version);
        refuse(floor, needs, format!("pages of {size}"));
    }
    if let (Some(floor), Some(kernel)) = (&floors.kernel, &host.kernel)
        && let Ok(oldest) = floor.version.parse::<Release>()
        && kernel.numbers() < oldest.numbers()
    {
        refuse(floor, format!("Linux {oldest}"), kernel.to_string());
    }
}
