//! Which files of a step's output it only copied or unpacked, so that they are a vendor's.
//!
//! The evidence is that it was given the same bytes. Without that, a file is the step's own.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};

use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Content, Hashing, Result, Tree};

use super::WorkFolder;
use crate::step::ends_with_any;
use crate::{Package, extract};

const ARCHIVE_ENDINGS: [&str; 11] = [
    ".conda", ".deb", ".jar", ".tar", ".tar.bz2", ".tar.gz", ".tar.xz", ".tar.zst", ".tgz", ".whl",
    ".zip",
];

/// The contents of an output that have not been found elsewhere yet.
struct Unexplained {
    contents: HashSet<Content>,
    /// Only a file of one of these sizes is worth hashing.
    sizes: HashSet<u64>,
}

impl WorkFolder<'_> {
    /// The answer is cached with the output, so a warm build does none of this.
    pub(super) fn passed_on(&self, made: &Tree) -> Result<Vec<Content>> {
        if !self.step.action.may_pass_on() {
            return Ok(Vec::new());
        }
        let mut unexplained = Unexplained::of(made);
        let mut archives = Vec::new();

        for (name, content) in self.given_by_vendors_steps() {
            unexplained.contents.remove(&content);
            if ends_with_any(name, &ARCHIVE_ENDINGS) {
                archives.push(self.context.store().blob_file(content)?);
            }
        }
        for (_, content) in self
            .step
            .contents
            .files()
            .chain(self.toolchain_files.files())
        {
            unexplained.contents.remove(content);
        }

        let mut on_host = Vec::from_iter(self.step.files.files());
        for host_path in &self.step.host_paths {
            on_host.extend(host_path.tree.files());
        }
        for (_, file) in on_host {
            unexplained.compare_file(file)?;
            if ends_with_any(&file.path.to_string_lossy(), &ARCHIVE_ENDINGS) {
                archives.push(file.clone());
            }
        }
        for archive in archives {
            // What cannot be read as an archive is no evidence.
            let _ = unexplained.compare_members(&archive);
        }

        let made = made.files().map(|(_, content)| *content);
        Ok(made
            .filter(|it| !unexplained.contents.contains(it))
            .collect())
    }

    /// The `installed` files of `packages`, less those of a package that a step built.
    pub(super) fn vendors_among(&self, installed: &Tree, packages: &[Package]) -> Vec<Content> {
        let given = self.used.iter().flat_map(|(_, output)| output.tree.files());
        let mut built: HashSet<_> = given.map(|(_, content)| content.digest).collect();
        for (_, content) in self.given_by_vendors_steps() {
            built.remove(&content.digest);
        }

        let is_built = |package: &&Package| package.sha256.is_some_and(|it| built.contains(&it));
        let own = packages.iter().filter(is_built).flat_map(|it| &it.paths);
        let own: HashSet<_> = own.map(String::as_str).collect();
        let of_vendors = installed.files().filter(|(name, _)| !own.contains(name));
        of_vendors.map(|(_, content)| *content).collect()
    }

    /// The files of the steps that it uses, less what those compiled.
    fn given_by_vendors_steps(&self) -> Vec<(&str, Content)> {
        let mut given = Vec::new();
        for (step, output) in self.used {
            let passed_on: HashSet<_> = output.passed_on.iter().collect();
            for (name, content) in output.tree.files() {
                if !step.compiles() || passed_on.contains(content) {
                    given.push((name, *content));
                }
            }
        }
        given
    }
}

impl Unexplained {
    fn of(made: &Tree) -> Self {
        let contents: HashSet<_> = made.files().map(|(_, content)| *content).collect();
        let sizes = contents.iter().map(|content| content.size).collect();
        Self { contents, sizes }
    }

    fn may_hold(&self, size: u64) -> bool {
        !self.contents.is_empty() && self.sizes.contains(&size)
    }

    fn compare_file(&mut self, file: &HostFile) -> Result<()> {
        if self.may_hold(file.stat.size) {
            self.contents.remove(&file.hash()?);
        }
        Ok(())
    }

    fn compare_members(&mut self, archive: &HostFile) -> io::Result<()> {
        if self.contents.is_empty() {
            return Ok(());
        }
        extract::for_each_file(File::open(&archive.path)?, &mut |size, member| {
            if self.may_hold(size) {
                let mut hashing = Hashing::new(member.take(size));
                disk::copy(&mut hashing, io::sink())?;
                self.contents.remove(&hashing.content());
            }
            Ok(())
        })
    }
}
