//! `[conda.NAME]`. Prefix placeholders stay in the output, since only the rule that takes it knows
//! where it goes.

use std::fs;

use dunnage_recipe::pins::Pin;
use dunnage_store::{Context, Result, Tree, disk};

use super::plan::Derived;
use super::{Action, WorkFolder};
use crate::Package;
use crate::conda_install::Installer;

struct Install(Vec<Pin>);

pub(super) fn derive(packages: Vec<Pin>) -> Derived {
    Derived::new(Tree::new(), Install(packages))
}

impl Action for Install {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let prefix = work.path("out");
        let installer = Installer::new(work.context, &prefix, &self.0)?;
        let mut packages: Vec<Package> = Vec::new();
        for pin in &self.0 {
            let package = installer.install(pin)?;
            installer.date_bytecode(&package)?;
            // Its files have replaced any of the same name.
            for earlier in &mut packages {
                for name in &package.paths {
                    earlier.placeholders.remove(name);
                }
            }
            packages.push(package);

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
