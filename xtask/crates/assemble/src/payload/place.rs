//! What one `[[files]]` rule takes from a tree, and where it goes.

use dunnage_inspect::Facts;
use dunnage_recipe::Files;
use dunnage_steps::files::{Patterns, Selector};
use dunnage_store::{Entry, Result, Tree, bad_input, path};

use super::closure::with_closure;
use super::secrets;

/// How many names a hint lists.
const NEIGHBOURS_SHOWN: usize = 20;

pub struct Placed<F> {
    /// Its path in the project or in the step's output.
    pub from: String,
    pub to: String,
    pub entry: Entry<F>,
}

/// What `from` selects in a step's output. The default is all of it.
pub(super) fn selector_in_output(rule: &Files) -> Result<Selector> {
    let selector = Selector::parse(rule.from.as_deref().unwrap_or("/"))?;
    if secrets::is_in_git(&selector.fixed) {
        return Err(secrets::git_never_ships(&selector.fixed));
    }
    if rule.closure && (selector.pattern.is_some() || selector.fixed == "/") {
        return Err(closure_needs_a_file());
    }
    Ok(selector)
}

fn closure_needs_a_file() -> dunnage_store::Error {
    bad_input!("`closure` needs `from` to name one library or program")
}

pub(super) fn place<F: Clone + Sync>(
    rule: &Files,
    selector: &Selector,
    tree: &Tree<F>,
    scan: impl Fn(&str, &F) -> Result<Facts> + Sync,
) -> Result<Vec<Placed<F>>> {
    let from = rule.from.as_deref().unwrap_or_default();
    let to = path::normalize(&rule.to)?;
    let exists = |real: &String| real == "/" || tree.get(real).is_some();
    let Some(real) = tree.locate(&selector.fixed).filter(exists) else {
        return Err(bad_input!("there is no `{from}`").hint(what_is_near(tree, &selector.fixed)));
    };

    let mut placed = match tree.get(&real).filter(|entry| !entry.is_folder()) {
        Some(_) if rule.closure => {
            with_closure(tree, &selector.fixed, &to, &tree.par_try_map(scan)?)?
        }
        Some(file) => {
            let to = match rule.to.ends_with('/') {
                true => path::join(&to, path::file_name(&selector.fixed)),
                false => to.clone(),
            };
            vec![Placed {
                from: real,
                to,
                entry: file.clone(),
            }]
        }
        None if rule.closure => return Err(closure_needs_a_file()),
        None => inside_folder(tree, &real, selector.pattern.as_ref(), &to),
    };

    let excluded = Patterns::new(rule.exclude.iter().map(String::as_str))?;
    placed.retain(|item| match path::strip(&item.to, &to) {
        None | Some("") => true,
        Some(inner) => !excluded.matches(inner),
    });
    if placed.is_empty() {
        return Err(bad_input!("`{from}` holds nothing to take"));
    }

    if let Some(mode) = rule.mode {
        for item in &mut placed {
            if item.entry.as_file().is_some() {
                item.entry.mode = mode;
            }
        }
    }
    Ok(placed)
}

fn inside_folder<F: Clone>(
    tree: &Tree<F>,
    folder: &str,
    pattern: Option<&Patterns>,
    to: &str,
) -> Vec<Placed<F>> {
    let mut placed = Vec::new();
    for (from, entry) in tree.inside(folder) {
        let inner = path::strip(from, folder).unwrap_or(from);
        if pattern.is_none_or(|pattern| pattern.matches(inner)) {
            placed.push(Placed {
                from: from.into(),
                to: path::join(to, inner),
                entry: entry.clone(),
            });
        }
    }
    placed
}

/// Lists the nearest folder above `name` that exists.
fn what_is_near<F>(tree: &Tree<F>, name: &str) -> String {
    let folder = path::ancestors(name)
        .find(|folder| tree.get(folder).is_some())
        .unwrap_or("/");
    let children: Vec<_> = tree
        .inside(folder)
        .filter(|(name, _)| path::parent(name) == folder)
        .map(|(name, _)| path::file_name(name))
        .take(NEIGHBOURS_SHOWN)
        .collect();
    format!("{folder} holds: {}", children.join(", "))
}
