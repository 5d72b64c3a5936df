//! What a step makes.

use std::fs;
use std::path::Path;

use dunnage_store::{Context, Kind, Result, Tree, bad_input, disk, path};

use super::WorkFolder;
use crate::Package;
use crate::files::merge;
use crate::step::Output;

/// How the names of licence files begin.
const LICENSE_NAMES: [&str; 6] = [
    "LICENSE",
    "LICENCE",
    "COPYING",
    "COPYRIGHT",
    "NOTICE",
    "EULA",
];

impl WorkFolder<'_> {
    /// Puts a file that a tool made into the output.
    pub fn deliver(&self, file: &Path, name: &str) -> Result<()> {
        let delivered = disk::host_path(&self.path("out"), name);
        disk::make_folder(delivered.parent().unwrap_or(self.folder))?;
        fs::copy(file, &delivered).or_failed(file.display())?;
        Ok(())
    }

    /// Puts packages' files that are in the store already into the output.
    pub fn deliver_stored(&self, files: Tree) {
        self.stored.replace(files);
    }

    /// Keeps the licence files that lie directly in `folder`, as those of `package`.
    pub fn keep_licenses(&self, package: &str, folder: &Path) -> Result<()> {
        let is_license = |name: &str| {
            let name = path::file_name(name).to_uppercase();
            LICENSE_NAMES.iter().any(|start| name.starts_with(start))
        };
        for (name, file) in disk::walk(folder, &is_license)?.files() {
            let kept = disk::host_path(&self.path("licenses").join(package), name);
            disk::replace_with(&kept, |copy| file.copy_to(copy))?;
        }
        Ok(())
    }

    pub(super) fn collect_output(&self, mut packages: Vec<Package>) -> Result<Output> {
        let made = self.move_into_store("out")?;
        let mut passed_on = self.passed_on(&made)?;
        let mut tree = self.stored.take();
        passed_on.extend(self.vendors_among(&tree, &packages));
        merge(&mut tree, made);

        let mut licenses = self.move_into_store("licenses")?;
        if tree.is_empty() {
            let error = bad_input!("it made nothing");
            return Err(error.hint("a command's output is what it writes to $OUT"));
        }

        let mut exposure = self.exposure.take();
        // Whatever a step used may have been linked into any of its files.
        for (_, output) in self.used {
            packages.extend(output.packages.iter().map(Package::without_files));
            merge(&mut licenses, output.licenses.clone());
            exposure.add(&output.exposure);
        }
        Ok(Output {
            passed_on,
            tree,
            packages,
            licenses,
            exposure,
        })
    }

    fn move_into_store(&self, folder: &str) -> Result<Tree> {
        let store = self.context.store();
        let found = disk::walk(&self.path(folder), &|_| true)?.normalized();
        for (name, entry) in found.iter() {
            if let Kind::Link(target) = &entry.kind
                && Path::new(target).starts_with(store.root())
            {
                let error = bad_input!("{name} is a link into the build folder");
                return Err(error.hint("make it relative, or a copy"));
            }
        }
        found.par_try_map(|_, file| store.adopt(file))
    }
}
