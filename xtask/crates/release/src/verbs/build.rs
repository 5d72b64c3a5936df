//! `image` and `payload`.

use std::path::PathBuf;

use dunnage_assemble::stamp::Stamp;
use dunnage_assemble::{
    self as assemble, ArchiveFile, BuildRequest, Built, Delivery, Install, InstallScope, Mode,
    Update,
};
use dunnage_inspect::Report;
use dunnage_oci::Reference;
use dunnage_recipe::Project;
use dunnage_steps::{Reuse, Reused};
use dunnage_store::{Content, Digest, Result, progress};

use super::SharedCaches;
use super::copy::Naming;
use crate::gate::acceptance_lines;
use crate::{Keys, Machine, Trust, description};

pub struct Build<'a> {
    pub request: BuildRequest<'a>,
    pub release: bool,
    /// Build again from nothing, and compare.
    pub reproduce: bool,
    pub caches: SharedCaches<'a>,
}

/// What was made, or the report of an image that failed its check and was left where it was.
pub type Checked<T> = std::result::Result<T, Box<Report>>;

pub struct Published {
    pub built: Built,
    /// Its name in the store comes first.
    pub names: Vec<String>,
    /// What is new since the last build of that name, if there was one.
    pub update: Option<Update>,
}

pub struct Archived {
    pub image: Digest,
    pub file: PathBuf,
    pub archive: Content,
    pub files: usize,
}

/// What `--release` asks of the tree, in every verb. The mode holds each input to it as well.
pub(super) fn mode_for(release: bool, project: &Project, stamp: &Stamp) -> Result<Mode> {
    if !release {
        return Ok(Mode::Usual);
    }
    stamp.require_release(project.root())?;
    Ok(Mode::Release)
}

/// A release says what it did not make itself.
pub(super) fn note_reuse(reused: &[Reused]) {
    for (from, cache) in [(Reuse::LocalCache, "local"), (Reuse::SharedCache, "shared")] {
        let taken = reused.iter().filter(|reused| reused.from == from);
        let taken: Vec<_> = taken.map(|reused| reused.what.as_str()).collect();
        let list = match &taken[..] {
            [] => "nothing".into(),
            some => some.join(", "),
        };
        progress::note(format!("taken from the {cache} cache: {list}"));
    }
}

impl Build<'_> {
    pub fn image(
        &self,
        machine: &Machine,
        to: &[String],
        keys: &Keys,
    ) -> Result<Checked<Published>> {
        let naming = self.naming()?;
        let destinations = naming.destinations(machine, to)?;
        let mut delivery = self.delivery();
        let outputs = destinations.iter().filter_map(Reference::on_disk);
        delivery.outputs.extend(outputs.map(PathBuf::from));
        delivery.signing_key = keys.private_file.as_ref();

        machine.store().despite_damage(|| {
            let built = self.run(machine, &delivery)?;
            if !built.report.passed() {
                return Ok(Err(built.report.into()));
            }
            keys.sign_build(machine.local(), &built.opened)?;
            let names = naming.publish(machine, &built.opened, &destinations)?;
            let update = Update::record(machine.store(), self.request, &built.opened.image)?;
            if let Some(update) = &update {
                progress::note(update.to_string());
            }
            Ok(Ok(Published {
                built,
                names,
                update,
            }))
        })
    }

    pub fn archive(&self, machine: &Machine, out: &str) -> Result<Checked<Archived>> {
        let file = PathBuf::from(self.naming()?.expand(out));
        let archive_file = ArchiveFile::at(&file)?;
        let scope = InstallScope::of_recipe(&self.request.recipe.image)?;
        let mut delivery = self.delivery();
        delivery.outputs.extend(archive_file.files());
        delivery.install = Some(&scope);

        let store = machine.store();
        store.despite_damage(|| {
            let built = self.run(machine, &delivery)?;
            if !built.report.passed() {
                return Ok(Err(built.report.into()));
            }
            let description = description(&built.opened, &Trust::Anyone)?;
            let install = Install::of(&built.opened, description.as_ref(), &scope, store)?;
            install.require_nothing_lost()?;
            Ok(Ok(Archived {
                image: built.opened.image.digest(),
                archive: archive_file.write(&install, store)?,
                file: file.clone(),
                files: install.tree.files().count(),
            }))
        })
    }

    fn naming(&self) -> Result<Naming<'_>> {
        Ok(Naming {
            name: self.request.name()?,
            version: &self.request.stamp.version,
            targets: self.request.targets,
        })
    }

    /// What is the same for an image and an archive.
    fn delivery(&self) -> Delivery<'_> {
        Delivery {
            outputs: self.caches.written_on_disk().map(PathBuf::from).collect(),
            platform: self.request.recipe.platform.as_ref(),
            ..Delivery::default()
        }
    }

    fn run(&self, machine: &Machine, delivery: &Delivery) -> Result<Built> {
        let request = self.request;
        let mode = mode_for(self.release, request.project, request.stamp)?;

        self.caches.with_context(machine, |context| {
            let built = assemble::build(context, request, mode, delivery)?;
            // The report of a failure has them too.
            if built.report.passed() {
                for line in acceptance_lines(&built.report.accepted, &built.report.unmatched) {
                    progress::note(line);
                }
            }
            if self.release || self.reproduce {
                note_reuse(&built.reused);
            }
            if self.reproduce && built.report.passed() {
                assemble::reproduce(context, request, &built)?;
                progress::note("a second build from nothing has the same digest");
            }
            Ok(built)
        })
    }
}
