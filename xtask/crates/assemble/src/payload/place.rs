//! What one `[[files]]` rule takes from a tree, and where it goes.

use std::collections::BTreeSet;

use dunnage_inspect::{CheckOptions, Facts, Target, closure, serves_other_targets_only};
use dunnage_store::{Entry, Kind, Result, Tree, bad_input, path};

use dunnage_recipe::Files;
use dunnage_steps::files::{Patterns, Selector};

pub struct Placed<F> {
    /// Its path in the project or in the step's output.
    pub from: String,
    pub to: String,
    pub entry: Entry<F>,
}

/// What the rule takes, and the files that it left out as data for other GPUs.
pub(super) fn place<F: Clone + Sync>(
    rule: &Files,
    selector: &Selector,
    tree: &Tree<F>,
    targets: &[Target],
    scan: impl Fn(&str, &F) -> Result<Facts> + Sync,
) -> Result<(Vec<Placed<F>>, Vec<F>)> {
    let (to, excluded) = (
        path::normalize(&rule.to)?,
        Patterns::new(rule.exclude.iter().map(String::as_str))?,
    );
    let missing = || {
        bad_input!("there is no `{}`", rule.from.as_deref().unwrap_or_default())
            .hint(what_is_near(tree, &selector.fixed))
    };
    let real = tree
        .locate(&selector.fixed)
        .filter(|real| real == "/" || tree.get(real).is_some())
        .ok_or_else(missing)?;
    let mut placed = match tree.get(&real).filter(|entry| !entry.is_folder()) {
        Some(_) if rule.closure => {
            with_closure(tree, &selector.fixed, &to, &tree.par_try_map(scan)?)?
        }
        None if rule.closure => {
            return Err(bad_input!(
                "`closure` needs `from` to name one library or program"
            ));
        }
        Some(file) => {
            let to = if rule.to.ends_with('/') {
                path::join(&to, path::file_name(&selector.fixed))
            } else {
                to.clone()
            };
            vec![Placed {
                from: real,
                to,
                entry: file.clone(),
            }]
        }
        None => {
            let inside = tree
                .inside(&real)
                .filter_map(|(from, entry)| Some((from, path::strip(from, &real)?, entry)));
            let wanted = inside.filter(|(_, inner, _)| {
                selector
                    .pattern
                    .as_ref()
                    .is_none_or(|pattern| pattern.matches(inner))
            });
            wanted
                .map(|(from, inner, entry)| Placed {
                    from: from.into(),
                    to: path::join(&to, inner),
                    entry: entry.clone(),
                })
                .collect()
        }
    };
    placed.retain(|item| {
        !path::strip(&item.to, &to)
            .is_some_and(|inner| !inner.is_empty() && excluded.matches(inner))
    });
    if placed.is_empty() {
        return Err(bad_input!(
            "`{}` holds nothing to take",
            rule.from.as_deref().unwrap_or_default()
        ));
    }
    let pruned = placed.extract_if(.., |item| {
        rule.prune && serves_other_targets_only(&item.from, targets)
    });
    let pruned = pruned
        .filter_map(|item| item.entry.as_file().cloned())
        .collect();
    for item in placed
        .iter_mut()
        .filter(|item| item.entry.as_file().is_some())
    {
        item.entry.mode = rule.mode.unwrap_or(item.entry.mode);
    }
    Ok((placed, pruned))
}

fn what_is_near<F>(tree: &Tree<F>, name: &str) -> String {
    let folder = path::ancestors(name)
        .find(|folder| tree.get(folder).is_some())
        .unwrap_or("/");
    let names = tree
        .inside(folder)
        .map(|(name, _)| name)
        .filter(|name| path::parent(name) == folder);
    format!(
        "{folder} holds: {}",
        names
            .take(20)
            .map(path::file_name)
            .collect::<Vec<_>>()
            .join(", ")
    )
}

/// What lies beside or below the library keeps its place relative to it. What lies elsewhere joins it.
fn with_closure<F: Clone>(
    tree: &Tree<F>,
    library: &str,
    to: &str,
    facts: &Tree<Facts>,
) -> Result<Vec<Placed<F>>> {
    let home = tree.locate(path::parent(library)).unwrap_or_default();
    let destination = |from: &str| {
        path::join(
            to,
            path::strip(from, &home).unwrap_or(path::file_name(from)),
        )
    };
    let needed: BTreeSet<String> = closure(facts, library, &CheckOptions::default())?;
    let mut placed = Vec::new();
    for (from, entry) in needed
        .iter()
        .filter_map(|from| Some((from, tree.get(from)?)))
    {
        let (to, mut entry) = (destination(from), entry.clone());
        if let Kind::Link(target) = &mut entry.kind {
            let Some((real, found)) = tree.resolve(from) else {
                continue;
            };
            let stays_whole = path::strip(from, &home).is_some()
                && !target.starts_with('/')
                && !target.contains("..");
            if !stays_whole && found.is_folder() || destination(real) == to {
                continue;
            }
            if !stays_whole {
                let real = destination(real);
                *target = path::strip(&real, path::parent(&to))
                    .map_or(real.clone(), |below| below[1..].into());
            }
        }
        placed.push(Placed {
            from: from.clone(),
            to,
            entry,
        });
    }
    Ok(placed)
}
