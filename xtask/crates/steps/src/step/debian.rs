//! `[debian.NAME]`

use dunnage_recipe::DebianTable;
use dunnage_store::{Digest, Result, Tree, path};

use super::plan::Derived;
use super::{Action, Planner, WorkFolder};
use crate::Package;
use crate::debian::{Installation, Request};

pub(super) fn derive(planner: &Planner, name: &str, table: &DebianTable) -> Result<Derived> {
    let request = Request::new(planner.recipe, name, table, planner.pins)?;
    let pinned = request.pinned_in(planner.pins)?;
    let installation = Installation {
        repositories: table.all_repositories(),
        base: request.base.clone(),
        pinned: pinned.clone(),
        users: planner.recipe.image.users.clone(),
    };

    let users = Digest::of_value(&planner.recipe.image.written.get("users"));
    let mut derived = Derived::new(Tree::new(), installation)
        .with_setting("packages and base", pinned.request.hex())
        .with_setting("users", users.hex());
    for pin in pinned.packages.values() {
        derived = derived.with_setting(path::file_name(&pin.file), &pin.sha256);
    }
    Ok(derived)
}

impl Action for Installation {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let (tree, packages) = self.install(work.context, work.project)?;
        work.deliver_stored(tree);
        Ok(packages)
    }

    fn compiles(&self) -> bool {
        false
    }
}
