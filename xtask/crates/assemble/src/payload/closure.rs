//! `closure = true`: a library with its links and the libraries that it needs.

use dunnage_inspect::{CheckOptions, Facts, closure};
use dunnage_store::{Kind, Result, Tree, path};

use super::Placed;

/// What lies beside or below the library keeps its place relative to it. What lies elsewhere joins
/// it in the folder `to`.
pub(super) fn with_closure<F: Clone>(
    tree: &Tree<F>,
    library: &str,
    to: &str,
    facts: &Tree<Facts>,
) -> Result<Vec<Placed<F>>> {
    let home = tree.locate(path::parent(library)).unwrap_or_default();
    let destination_of = |from: &str| {
        let inner = path::strip(from, &home).unwrap_or(path::file_name(from));
        path::join(to, inner)
    };

    let mut placed = Vec::new();
    for from in closure(facts, library, &CheckOptions::default())? {
        let Some(mut entry) = tree.get(&from).cloned() else {
            continue;
        };
        let to = destination_of(&from);

        if let Kind::Link(target) = &mut entry.kind {
            let Some((real, found)) = tree.resolve(&from) else {
                continue;
            };
            let real_to = destination_of(real);
            let leads_downwards = !target.starts_with('/') && !target.contains("..");
            let still_works = leads_downwards && path::strip(&from, &home).is_some();

            let is_replaced_by_its_file = real_to == to;
            let is_needless_detour = found.is_folder() && !still_works;
            if is_replaced_by_its_file || is_needless_detour {
                continue;
            }
            if !still_works {
                *target = target_for(&to, &real_to);
            }
        }
        placed.push(Placed { from, to, entry });
    }
    Ok(placed)
}

/// How a `link` names `file`: by a relative path if it lies beside or below the link.
fn target_for(link: &str, file: &str) -> String {
    match path::strip(file, path::parent(link)) {
        Some(below) => below.trim_start_matches('/').into(),
        None => file.into(),
    }
}
