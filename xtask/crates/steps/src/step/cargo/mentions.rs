//! The paths that Rust code names. Each is returned as a name in the project, and need not exist.

use dunnage_store::path;

use crate::files::Selector;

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

/// What the strings of a build script may name, in the package that lies in `folder`.
pub(super) fn in_strings(code: &str, folder: &str) -> Vec<Selector> {
    let mut selectors = Vec::new();
    for line in code
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
    {
        // Every piece between two quotes is tried, since an escaped quote would upset a count.
        let pieces: Vec<_> = line.split('"').collect();
        for piece in pieces.get(1..pieces.len() - 1).unwrap_or_default() {
            selectors.extend(selector_in(piece, folder));
        }
    }
    selectors
}

/// Of a format string such as `{root}/shaders/{name}.glsl`, it takes the folder `shaders`.
fn selector_in(string: &str, folder: &str) -> Option<Selector> {
    let is_placeholder = |name: &&str| name.contains('{');
    let names = path::names(string).skip_while(is_placeholder);
    let fixed: Vec<_> = names.take_while(|name| !is_placeholder(name)).collect();
    let relative = fixed.join("/");
    if !relative.contains(char::is_alphanumeric) {
        return None;
    }
    let name = name_in(folder, &relative)?;
    let holds_package = path::strip(folder, &name).is_some();
    if holds_package {
        return None;
    }
    if relative.contains('*') {
        return Selector::parse(&name).ok();
    }
    Some(Selector::exactly(name))
}

/// Whether a build script lists the folder of its package.
pub(super) fn lists_own_folder(code: &str) -> bool {
    code.split("read_dir(").skip(1).any(|rest| {
        let call = rest.split([';', '\n']).next().unwrap_or(rest);
        let names_package = call.contains("CARGO_MANIFEST_DIR") || call.contains("current_dir()");
        let goes_deeper = call.contains("join(") || call.contains('/');
        call.starts_with(r#"".""#) || call.starts_with(r#""./""#) || (names_package && !goes_deeper)
    })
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
