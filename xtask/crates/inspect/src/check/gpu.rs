//! Which folder will serve each target.

use std::collections::BTreeSet;

use dunnage_store::path;

use super::{Checker, Finding, GPU};
use crate::document::some_of;
use crate::gpu::{Folders, Unit};
use crate::{Coverage, Target};

type Folder<'f, 'a> = (&'a str, &'f [Unit<'a>]);

pub(super) fn check(checker: &mut Checker) {
    let folders = Folders::of(checker.system.tree, checker.system.options);
    let asked: BTreeSet<_> = checker
        .system
        .options
        .targets
        .iter()
        .copied()
        .filter(|t| *t != Target::Cpu)
        .collect();
    checker.report.gpu = folders.table(&if asked.is_empty() {
        folders.targets()
    } else {
        asked.clone()
    });
    for target in asked {
        checker.ran.insert(GPU);
        serve(checker, &folders, target);
    }
}

fn serve(checker: &mut Checker, folders: &Folders, target: Target) {
    let all = || {
        folders
            .0
            .iter()
            .map(|(folder, units)| (*folder, &units[..]))
    };
    let serving: Vec<Folder> = all()
        .filter(|(_, units)| Unit::together(units, target) > Some(Coverage::None))
        .collect();
    let mut is_unknown = false;
    for (folder, units) in all() {
        for unit in units {
            let shortfall = || Finding::failure(GPU, unit.path, unit.shortfall(target));
            let is_built = checker.system.options.built.contains(unit.path);
            match (unit.coverage(target), unit.unread_kpack()) {
                (None, Some(archive)) if matches!(target, Target::Gfx(_)) => {
                    is_unknown = true;
                    let message = format!(
                        "keeps its code in {archive}, whose name does not say whether {target} is there"
                    );
                    checker.add(Finding::not_checked(GPU, unit.path, message));
                }
                (Some(Coverage::None), _)
                    if serving
                        .iter()
                        .any(|other| stands_in(*other, (folder, units), unit)) => {}
                (Some(Coverage::None), _) => {
                    checker
                        .add(shortfall().fails_if(
                            is_built || serving.is_empty() || !unit.is_one_of_a_choice(),
                        ));
                }
                // A vendor's library chooses among its kernels by device. A plain build needs every one.
                (Some(Coverage::Partial), _) => checker.add(shortfall().fails_if(is_built)),
                (Some(Coverage::JitOnly), _) if target != Target::Metal => {
                    checker.add(shortfall().fails_if(false))
                }
                _ => {}
            }
        }
    }
    if serving.is_empty() && !is_unknown {
        let finding = unserved(checker, folders, target);
        checker.add(finding);
    }
    checker.report.served_by.insert(
        target,
        serving
            .iter()
            .map(|(folder, _)| folder.to_string())
            .collect(),
    );
}

fn unserved(checker: &Checker, folders: &Folders, target: Target) -> Finding {
    let links_metal = |(_, facts): &(&str, &crate::Facts)| {
        facts
            .needed()
            .iter()
            .any(|name| name.contains("/Metal.framework/"))
    };
    if target == Target::Metal
        && checker.system.options.built.is_empty()
        && let Some((path, _)) = checker.system.tree.files().find(links_metal)
    {
        return Finding::not_checked(
            GPU,
            path,
            "uses Metal, but its shaders are in no .metallib or .metal file",
        );
    }
    let finding = Finding::failure(GPU, "", format!("has no folder that serves {target}"));
    let others: Vec<_> = folders
        .targets()
        .into_iter()
        .filter(|other| !other.same_vendor(target))
        .collect();
    match folders
        .0
        .values()
        .flatten()
        .any(|unit| unit.coverage(target).is_some())
    {
        true => finding,
        false if others.is_empty() => finding.hint("no GPU code was found in it at all"),
        false => finding.hint(format!("its GPU code is for {}", some_of(others))),
    }
}

/// Whether a folder that serves is an alternative to the one that holds `unit`, as `cuda_v13` is to `cuda_v12`.
fn stands_in((other, other_units): Folder, (folder, units): Folder, unit: &Unit) -> bool {
    fn word(name: &str, is_part: fn(char) -> bool) -> &str {
        path::file_name(name)
            .split(|c| !is_part(c))
            .next()
            .unwrap_or_default()
    }
    let has_twin = |unit: &Unit| {
        other_units.iter().any(|twin| {
            (twin.is_one_of_a_choice() && unit.is_one_of_a_choice())
                || word(twin.path, |c| c != '.') == word(unit.path, |c| c != '.')
        })
    };
    let are_named_alike = word(other, char::is_alphabetic) == word(folder, char::is_alphabetic);
    let are_siblings = other != folder && path::parent(other) == path::parent(folder);
    (has_twin(unit) && (other != folder || unit.is_one_of_a_choice()))
        || (are_siblings && (are_named_alike || units.iter().any(has_twin)))
}
