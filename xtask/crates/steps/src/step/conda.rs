//! `[conda.NAME]`. Prefix placeholders are left as they are, or the output would depend on where
//! the store is.

use std::fs;

use dunnage_recipe::pins::Pin;
use dunnage_store::{Context, Result, Tree, disk};

use super::plan::Derived;
use super::{Action, WorkFolder};
use crate::{Package, conda_package};

struct Unpack(Vec<Pin>);

pub(super) fn derive(packages: Vec<Pin>) -> Derived {
    Derived::new(Tree::new(), Unpack(packages))
}

impl Action for Unpack {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let prefix = work.path("out");
        let mut packages = Vec::new();
        for pin in &self.0 {
            conda_package::unpack(pin, work.context, &prefix)?;
            packages.push(conda_package::describe(pin, &prefix)?);

            let licenses = prefix.join("info/licenses");
            if licenses.exists() {
                let kept = work.path("licenses").join(&pin.name);
                fs::rename(&licenses, kept).or_failed(&pin.file)?;
            }
        }
        disk::remove_folder(&prefix.join("info"))?;
        Ok(packages)
    }

    fn compiles(&self) -> bool {
        false
    }

    fn packages(&self) -> &[Pin] {
        &self.0
    }
}
