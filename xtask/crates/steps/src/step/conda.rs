//! `[conda.NAME]`. Prefix placeholders are left as they are, or the digest would follow the build folder.

use dunnage_store::{Context, Result, Tree, disk};

use super::plan::Derived;
use super::{Action, WorkFolder};
use crate::Package;
use dunnage_recipe::pins::Pin;

struct Unpack(Vec<Pin>);

pub(super) fn derive(packages: Vec<Pin>) -> Derived {
    Derived::new(Tree::new(), Unpack(packages))
}

impl Action for Unpack {
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>> {
        let (prefix, mut packages) = (work_folder.path("out"), Vec::new());
        for pin in &self.0 {
            crate::conda_package::unpack(pin, work_folder.context, &prefix)?;
            packages.push(crate::conda_package::describe(pin, &prefix)?);
            let licenses = prefix.join("info/licenses");
            if licenses.exists() {
                std::fs::rename(&licenses, work_folder.path("licenses").join(&pin.name))
                    .or_failed(&pin.file)?;
            }
        }
        disk::remove_folder(&prefix.join("info"))?;
        Ok(packages)
    }

    fn is_source(&self) -> bool {
        true
    }

    fn packages(&self) -> &[Pin] {
        &self.0
    }
}
