//! `[conda.NAME]`. Prefix placeholders are left as they are, or the digest would follow the build folder.

use dunnage_store::{Context, Result, Tree, disk};

use super::plan::Derived;
use super::{Action, Workshop};
use crate::evidence::Package;
use crate::pins::Pin;

struct Unpack(Vec<Pin>);

pub(super) fn derive(packages: Vec<Pin>) -> Derived {
    Derived::new(Tree::new(), Unpack(packages))
}

impl Action for Unpack {
    fn run(&self, workshop: &Workshop) -> Result<Vec<Package>> {
        let (prefix, mut packages) = (workshop.path("out"), Vec::new());
        for pin in &self.0 {
            pin.unpack(workshop.site, &prefix)?;
            packages.push(pin.describe(&prefix)?);
            let licenses = prefix.join("info/licenses");
            if licenses.exists() {
                std::fs::rename(&licenses, workshop.path("licenses").join(&pin.name))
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
