//! The paths that Rust code names. Each is returned as a name in the project, and need not exist.

use dunnage_store::path;

/// How a build script tells Cargo what it reads.
pub(super) const WATCH: &str = "rerun-if-changed=";

const INCLUDE_MACROS: [&str; 3] = ["include_str!(", "include_bytes!(", "include!("];

/// What `include_str!("…")` and its kin name, in a file that lies in `folder`.
pub(super) fn included(code: &str, folder: &str) -> Vec<String> {
    let mut names = Vec::new();
    for call in INCLUDE_MACROS {
        for argument in code.split(call).skip(1) {
            if let Some(literal) = argument.trim_start().strip_prefix('"') {
                names.extend(name_in(folder, up_to_quote(literal)));
            }
        }
    }
    names
}

/// What `rerun-if-changed` names, in the package that lies in `folder`.
pub(super) fn watched(code: &str, folder: &str) -> Vec<String> {
    let literals = code.split(WATCH).skip(1).map(up_to_quote);
    literals
        .filter_map(|literal| name_in(folder, literal))
        .collect()
}

fn up_to_quote(code: &str) -> &str {
    code.split_once('"').map_or(code, |(literal, _)| literal)
}

/// There is none for `folder` itself, for git's own files, or for a path outside the project.
fn name_in(folder: &str, relative: &str) -> Option<String> {
    path::names(relative).next()?;
    let name = path::normalize(&path::join(folder, relative)).ok()?;
    (!name.contains("/.git")).then_some(name)
}
