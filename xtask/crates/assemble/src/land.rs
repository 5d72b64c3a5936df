//! Fits a payload onto the layers below it.

use std::collections::BTreeSet;

use dunnage_store::{Entry, Result, Tree, bad_input, path};

use crate::layering::Groups;
use crate::payload::{Gathered, PayloadFile};

/// Moves each entry to where the links `below` lead, and gives each folder the mode and owner that
/// it has there. So adding `/bin/x` keeps the link `/bin`, and adding `/tmp/x` keeps 1777 on `/tmp`.
pub(crate) fn land<F>(below: &Tree<F>, gathered: Gathered) -> Result<Tree<PayloadFile>> {
    if below.is_empty() {
        return Ok(gathered.tree);
    }

    let mut landed = Tree::new();
    let mut keeps_own_mode = BTreeSet::new();
    let mut keeps_own_owner = BTreeSet::new();
    for (name, entry) in gathered.tree {
        let at = destination(below, &name, &entry)?;
        let is_taken = landed.get(&at).is_some();
        if is_taken && !entry.is_folder() {
            return Err(bad_input!(
                "two rules claim {at}, one of them through a link"
            ));
        }

        let has_own_mode = gathered.folders_with_modes.contains(&name);
        if has_own_mode {
            keeps_own_mode.insert(at.clone());
        }
        let has_own_owner = gathered.folders_with_owners.contains(&name);
        if has_own_owner {
            keeps_own_owner.insert(at.clone());
        }
        if at != "/" && (has_own_mode || has_own_owner || !is_taken) {
            landed.insert(at, entry);
        }
    }

    let inherit = |(name, mut entry): (String, Entry<PayloadFile>)| {
        if let Some(lower) = below.get(&name)
            && lower.is_folder()
            && !keeps_own_mode.contains(&name)
        {
            entry.mode = lower.mode;
            entry.xattrs = lower.xattrs.clone();
            if !keeps_own_owner.contains(&name) {
                entry.owner = lower.owner;
            }
        }
        (name, entry)
    };
    Ok(landed.into_iter().map(inherit).collect())
}

/// `groups`, by the paths at which their files land.
pub(crate) fn land_groups<F>(below: &Tree<F>, groups: Groups) -> Groups {
    let landed = groups.into_iter().filter_map(|(name, groups)| {
        let folder = below.locate(path::parent(&name))?;
        Some((path::join(&folder, path::file_name(&name)), groups))
    });
    landed.collect()
}

/// A folder follows a link at its own name. A file or a link replaces it.
fn destination<F>(below: &Tree<F>, name: &str, entry: &Entry<PayloadFile>) -> Result<String> {
    let locate = |folder: &str| {
        let real = below.locate(folder);
        real.ok_or_else(|| bad_input!("{folder} is a loop of links in the base"))
    };
    let at = if entry.is_folder() {
        locate(name)?
    } else {
        path::join(&locate(path::parent(name))?, path::file_name(name))
    };

    match below.get(&at) {
        Some(lower) if lower.is_folder() != entry.is_folder() => {
            let error = bad_input!("{at} is a folder in one layer and a file in another");
            Err(error.hint("to put a file into a folder, end `to` with /"))
        }
        _ => Ok(at),
    }
}
