//! Finds stubs of NVIDIA's driver, which would be loaded in place of the host's.

use dunnage_store::path;

use super::{Checker, DRIVER, Finding};
use crate::loader::{self, Binary, DRIVER_LIBRARIES, Loaded, Process, ROOT};

/// The stubs that NVIDIA ships to link against are under 100 kB, and the drivers are megabytes.
const LARGEST_STUB: u64 = 512 << 10;

/// Most programs open the driver at run time, so a stub does harm even where no file names it.
pub(super) fn check_search_path<'a>(checker: &mut Checker<'a>, opener: Binary<'a>) {
    let mut process = Process::start(checker.system, opener);
    for (driver, _) in DRIVER_LIBRARIES {
        if let Loaded::Object(index) = process.dlopen(ROOT, driver) {
            check_object(checker, &process, index);
        }
    }
}

/// Reports a library of a process if it is a stub.
pub(super) fn check_object(checker: &mut Checker, process: &Process, index: usize) {
    // A stub that is only being tried on its own has been found by no search.
    if index == ROOT {
        return;
    }
    let object = &process.objects[index];
    let opened_as = &object.opened_as;
    let has_drivers_name = loader::is_driver(path::file_name(opened_as))
        || object.elf.soname.as_deref().is_some_and(loader::is_driver);

    if has_drivers_name && object.elf.size <= LARGEST_STUB {
        let message = "is a stub of NVIDIA's driver, and hides the host's";
        let hint = format!("remove {opened_as}, or take its folder off the search path");
        let finding = Finding::failure(DRIVER, object.path, message).hint(hint);
        checker.add(finding.loaded_by(process.chain(index)));
    }
}
