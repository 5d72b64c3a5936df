//! `image` and `payload`.

use std::path::PathBuf;
use std::{panic, thread};

use dunnage_assemble::stamp::Stamp;
use dunnage_assemble::{
    self as assemble, ArchiveFile, BuildRequest, Built, Delivery, Install, InstallScope, Mode,
    Update,
};
use dunnage_inspect::Report;
use dunnage_oci::Reference;
use dunnage_recipe::Project;
use dunnage_steps::{BuildContext, Builders, Reuse, Reused};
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
    pub builders: Option<&'a Builders>,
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

pub struct PublishedIndex {
    pub digest: Digest,
    /// Its name in the store comes first.
    pub names: Vec<String>,
    /// Each with what is new since the last build for its platform.
    pub images: Vec<(Built, Option<Update>)>,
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

/// Gives each build a thread. These mostly wait for builders, so they are not from rayon's pool.
fn all_at_once<B: Sync, T: Send>(builds: &[B], run: impl Fn(&B) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = builds.iter().map(|it| scope.spawn(|| run(it))).collect();
        let join = |thread: thread::ScopedJoinHandle<T>| {
            thread.join().unwrap_or_else(|it| panic::resume_unwind(it))
        };
        threads.into_iter().map(join).collect()
    })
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
        machine.store().despite_damage(|| {
            let built = self.run_and_sign(machine, &destinations, keys)?;
            if !built.report.passed() {
                return Ok(Err(built.report.into()));
            }
            let names = naming.publish(machine, &built.opened, &destinations)?;
            let update = self.note_update(machine, &built)?;
            Ok(Ok(Published {
                built,
                names,
                update,
            }))
        })
    }

    /// Makes one index of `builds` that differ only in their platform. Nothing is tagged or sent
    /// until every image has passed its check.
    pub fn index(
        builds: &[Self],
        machine: &Machine,
        to: &[String],
        keys: &Keys,
    ) -> Result<Checked<PublishedIndex>> {
        let naming = builds[0].naming()?;
        let destinations = naming.destinations(machine, to)?;
        // A fault in the last platform's recipe or pins must not cost the first one's build.
        for build in &builds[1..] {
            let platform = build.request.recipe.platform_or_default();
            assemble::native_inputs(machine.build_context(), build.request, Mode::Usual)
                .map_err(|error| error.within(platform))?;
        }

        machine.store().despite_damage(|| {
            let run = |build: &Self| {
                let platform = build.request.recipe.platform_or_default();
                progress::note(format!("building for {platform}"));
                let built = build.run_and_sign(machine, &destinations, keys);
                built.map_err(|error| error.within(platform))
            };
            let outcomes: &mut dyn Iterator<Item = Result<Built>> = match builds[0].builders {
                Some(_) => &mut all_at_once(builds, run).into_iter(),
                None => &mut builds.iter().map(run),
            };
            let mut all = Vec::new();
            for outcome in outcomes {
                let built = outcome?;
                if !built.report.passed() {
                    return Ok(Err(built.report.into()));
                }
                all.push(built);
            }

            let opened = all.iter().map(|built| built.opened.clone()).collect();
            let (digest, names) = naming.publish_index(machine, opened, keys, &destinations)?;
            let mut images = Vec::new();
            for (build, built) in builds.iter().zip(all) {
                let update = build.note_update(machine, &built)?;
                images.push((built, update));
            }
            Ok(Ok(PublishedIndex {
                digest,
                names,
                images,
            }))
        })
    }

    /// An image that fails its check is not signed.
    fn run_and_sign(
        &self,
        machine: &Machine,
        destinations: &[Reference],
        keys: &Keys,
    ) -> Result<Built> {
        let mut delivery = self.delivery();
        let outputs = destinations.iter().filter_map(Reference::on_disk);
        delivery.outputs.extend(outputs.map(PathBuf::from));
        delivery.signing_key = keys.private_file.as_ref();

        let built = self.run(machine, &delivery)?;
        if built.report.passed() {
            keys.sign_build(machine.local(), &built.opened)?;
        }
        Ok(built)
    }

    fn note_update(&self, machine: &Machine, built: &Built) -> Result<Option<Update>> {
        let update = Update::record(machine.store(), self.request, &built.opened.image)?;
        if let Some(update) = &update {
            progress::note(update.to_string());
        }
        Ok(update)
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
            let context = BuildContext {
                builders: self.builders,
                ..context
            };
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
