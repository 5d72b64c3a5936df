//! Notes which of a payload's files stay together when it is divided into layers.

use std::collections::HashMap;

use dunnage_recipe::Layering;
use dunnage_steps::Package;
use dunnage_store::{Result, bad_input};

use super::{Placed, Rule};
use crate::layering::{Group, Groups};

/// Whether the files that `rule` takes from a step go into the layers of their `packages`.
pub(super) fn follows_packages(rule: &Rule, names_a_file: bool, packages: &[Package]) -> bool {
    let knows_owners = packages.iter().any(|package| !package.paths.is_empty());
    knows_owners && !names_a_file && rule.files.layer.is_none()
}

pub(super) fn by_package<F>(groups: &mut Groups, placed: &[Placed<F>], packages: &[Package]) {
    let mut owners: HashMap<&str, Vec<Group>> = HashMap::new();
    for package in packages {
        let group = Group::of(package);
        for name in &package.paths {
            owners.entry(name).or_default().push(group.clone());
        }
    }

    for item in placed.iter().filter(|item| !item.entry.is_folder()) {
        let of_item = owners.remove(&*item.from).unwrap_or(vec![Group::Unowned]);
        groups.entry(item.to.clone()).or_insert(of_item);
    }
}

/// Gives the file a layer of its own, if the rule asks for that.
pub(super) fn set_apart<F>(groups: &mut Groups, rule: &Rule, placed: &[Placed<F>]) -> Result<()> {
    if rule.files.layer != Some(Layering::Uncompressed) {
        return Ok(());
    }
    let mut taken = placed.iter().filter(|item| !item.entry.is_folder());
    match (taken.next(), taken.next()) {
        (Some(only), None) if only.entry.as_file().is_some() => {
            groups.insert(only.to.clone(), vec![Group::Uncompressed(only.to.clone())]);
            Ok(())
        }
        _ => Err(bad_input!("an uncompressed layer holds exactly one file")
            .hint("write a rule for each file")),
    }
}
