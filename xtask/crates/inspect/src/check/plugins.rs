//! What can be told of a library that no program needs, from where it lies and what it lacks.

use dunnage_store::path;

use super::{Checker, Finding, LIBRARIES, Normal};
use crate::loader::{self, Binary, Conditions, Process};
use crate::lookup;

/// The libraries of InfiniBand and its like, and of launchers such as MPI. They come with a
/// cluster, and a plugin for one is passed over elsewhere.
const CLUSTER_LIBRARIES: [&str; 12] = [
    "libefa",
    "libfabric",
    "libgdrapi",
    "libibverbs",
    "libmlx5",
    "libmpi",
    "liboshmem",
    "libpmix",
    "librdmacm",
    "libucp",
    "libucs",
    "libuct",
];

const DPKG_DATABASE: &str = "/var/lib/dpkg";

/// Softens the failure of a vendor's plugin to find `library`, where the image may well do without
/// that plugin.
pub(super) fn weigh_absent_need(
    checker: &Checker,
    plugin: Binary,
    library: &str,
    failure: Finding,
) -> Finding {
    let system = checker.system;
    let is_plain = plugin.elf.gpu.is_none()
        && system
            .libraries_named(library, &plugin.elf.machine)
            .next()
            .is_none();

    // Python's packages carry extensions for libraries that few people have, and load them only on
    // request. But the one that is requested may be the whole point of the package.
    if loader::python_packages(plugin.path).is_some() {
        let is_normal = is_plain
            && CLUSTER_LIBRARIES.contains(&lookup::stem(library))
            && !is_python_module(plugin);
        return failure
            .fails_if(false)
            .normal_if(is_normal, Normal::OptionalPlugin);
    }

    // Debian only recommends or suggests what such a plugin needs.
    if is_plain && is_debians_plugin(checker, plugin.path) {
        return failure
            .fails_if(false)
            .normal_if(true, Normal::OptionalPlugin);
    }
    failure
}

/// A program `PREFIX/bin/NAME` that keeps plugins in `PREFIX/lib/NAME` often tells the loader of
/// that folder itself. If this would help a vendor's plugin that fails `alone`, here is the load
/// with that help, and a warning that says what was assumed.
pub(super) fn with_launcher<'a>(
    checker: &Checker<'a>,
    alone: &Process<'a>,
) -> Option<(Process<'a>, Finding)> {
    let system = checker.system;
    let plugin = alone.root();
    let is_declared = !system.options.library_path.is_empty();
    if alone.failures.is_empty() || is_declared || checker.must_load(plugin.path) {
        return None;
    }
    let (top, program) = path::ancestors(plugin.path)
        .find_map(|folder| Some((folder, program_that_owns(checker, folder)?)))?;

    let folders = path::ancestors(plugin.path).take_while(|folder| folder.len() >= top.len());
    let conditions = Conditions {
        assumed_path: folders.map(String::from).collect(),
        ..Conditions::default()
    };
    let launched = Process::start_under(system, plugin, conditions);
    let still_fails = |name| launched.failures.iter().any(|it| it.name == name);
    if alone.failures.iter().all(|it| still_fails(it.name)) {
        return None;
    }

    let message = format!("has plugins that load only if {program} sets LD_LIBRARY_PATH for them");
    let folders = launched.conditions.assumed_path.join(" --library-path ");
    let warning = Finding::warning(
        LIBRARIES,
        "assumed-launcher",
        path::parent(plugin.path),
        message,
    )
    .hint(format!("if it does, say so with --library-path {folders}"))
    .loaded_by(vec![plugin.path.into()]);
    Some((launched, warning))
}

fn program_that_owns<'a>(checker: &Checker<'a>, folder: &str) -> Option<&'a str> {
    let above = path::parent(folder);
    if !matches!(path::file_name(above), "lib" | "lib64") {
        return None;
    }
    let programs = path::join(path::parent(above), "bin");
    let program = checker
        .system
        .open(&path::join(&programs, path::file_name(folder)))?;
    Some(program.path)
}

fn is_python_module(plugin: Binary) -> bool {
    let mut exports = plugin.elf.exports.iter();
    exports.any(|symbol| symbol.name.starts_with("PyInit_"))
}

/// Such as `/usr/lib/x86_64-linux-gnu/tc/q_atm.so`. Only packages install to such folders.
fn is_debians_plugin(checker: &Checker, plugin: &str) -> bool {
    let system = checker.system;
    let is_multiarch_folder = |folder: &str| {
        path::parent(folder) == "/usr/lib" && path::file_name(folder).contains("-linux-gnu")
    };
    let is_added = system
        .options
        .payload
        .as_ref()
        .is_some_and(|it| it.contains(plugin));
    system.tree.get(DPKG_DATABASE).is_some()
        && !is_added
        && path::ancestors(path::parent(plugin)).any(is_multiarch_folder)
}
