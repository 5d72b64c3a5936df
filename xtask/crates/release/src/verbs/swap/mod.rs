//! `swap`: a new front on a gated image, with the proof that nothing else moved.

mod admitted;
mod binary;

use std::path::{Path, PathBuf};

use dunnage_assemble::stamp::{self, Stamp};
use dunnage_assemble::{BuildRequest, Delivery, Mode, expand};
use dunnage_inspect::Target;
use dunnage_oci::{ImageName, Named, Opened, Platform, Reference};
use dunnage_recipe::{Project, Recipe};
use dunnage_store::disk::HostFile;
use dunnage_store::{Digest, Error, Result, bad_input, progress, refused};

use admitted::Admitted;
pub use binary::Binary;

use super::SharedCaches;
use super::build::{Checked, mode_for};
use super::copy::{Naming, require_source_survives};
use crate::gate::{Gate, Tested};
use crate::index_verdict::suggest_gating;
use crate::swap::{Proof, Waiver};
use crate::{Gated, History, Keys, Machine, verdict};

pub struct Swap<'a> {
    /// A gated image, a swap of one, or an index of such images.
    pub gated: &'a Reference,
    /// Needed unless `binaries` are given.
    pub project: Option<&'a Project>,
    pub stamp: &'a Stamp,
    pub binaries: &'a [Binary],
    pub front: Option<&'a str>,
    pub waivers: &'a [Waiver],
    pub release: bool,
    pub keys: &'a Keys,
    pub to: &'a [String],
    pub caches: SharedCaches<'a>,
}

pub struct Swapped {
    /// Of the image or, if there are several, of their index.
    pub digest: Digest,
    /// Its name in the store comes first.
    pub names: Vec<String>,
    pub images: Vec<SwappedImage>,
}

pub struct SwappedImage {
    pub platform: Platform,
    pub digest: Digest,
    pub proof: Proof,
    /// What the gate behind it tested.
    pub tested: Tested,
}

/// An image that is fit to be swapped.
struct Base<'a> {
    history: History,
    gated: Gated,
    recipe: Option<Recipe>,
    binary: Option<&'a Path>,
}

impl<'a> Swap<'a> {
    /// Of an index, every image must be fit before a front is built for any.
    pub fn run(&self, machine: &Machine) -> Result<Checked<Swapped>> {
        let mode = self.mode()?;
        for binary in self.binaries {
            HostFile::at(binary.file.clone())?;
        }
        let images = self.images(machine)?;
        let at_fault = |opened: &Opened, error: Error| match images.len() {
            1 => error,
            _ => error.within(opened.image.platform()),
        };
        let mut bases = Vec::new();
        for (opened, binary) in images.iter().zip(Binary::for_each(self.binaries, &images)?) {
            let mut base = self.admit(machine, opened, binary);
            if let (Err(error), 2..) = (&mut base, images.len()) {
                suggest_gating(error, machine, self.gated, opened, &self.keys.trust);
            }
            bases.push(base.map_err(|error| at_fault(opened, error))?);
        }

        let naming = self.naming(&bases)?;
        let destinations = naming.destinations(machine, self.to)?;
        for destination in &destinations {
            require_source_survives(self.gated, destination)?;
        }
        let outputs = destinations.iter().filter_map(Reference::on_disk);
        let outputs = outputs.chain(self.caches.written_on_disk());
        let delivery = Delivery {
            outputs: outputs.map(PathBuf::from).collect(),
            signing_key: self.keys.private_file.as_ref(),
            ..Delivery::default()
        };

        machine.store().despite_damage(|| {
            let mut made = Vec::new();
            let mut swapped_images = Vec::new();
            for base in &bases {
                let admitted = Admitted {
                    swap: self,
                    machine,
                    destinations: &destinations,
                    history: &base.history,
                    gated: &base.gated,
                    request: self.request(base),
                    binary: base.binary,
                    mode,
                    delivery: &delivery,
                };
                let outcome = self.caches.with_context(machine, |it| admitted.run(it));
                let (opened, proof) = match outcome {
                    Ok(Ok(swapped)) => swapped,
                    Ok(Err(report)) => return Ok(Err(report)),
                    Err(error) => return Err(at_fault(&base.history.image, error)),
                };
                swapped_images.push(SwappedImage {
                    platform: opened.image.platform().clone(),
                    digest: opened.image.digest(),
                    proof,
                    tested: base.gated.tested(),
                });
                made.push(opened);
            }

            let (digest, names) = match &made[..] {
                [only] => (
                    only.image.digest(),
                    naming.publish(machine, only, &destinations)?,
                ),
                _ => naming.publish_index(machine, made, self.keys, &destinations)?,
            };
            Ok(Ok(Swapped {
                digest,
                names,
                images: swapped_images,
            }))
        })
    }

    fn images(&self, machine: &Machine) -> Result<Vec<Opened>> {
        let named = machine.places.open_chosen_or_all(self.gated)?;
        match named.or_only_image() {
            Named::Image(opened) => Ok(vec![opened]),
            Named::Index(index) => index.require_sound().map(|()| index.images),
        }
    }

    fn admit(
        &self,
        machine: &Machine,
        opened: &Opened,
        binary: Option<&'a Path>,
    ) -> Result<Base<'a>> {
        let history = machine.history(opened, None, &[], &self.keys.trust)?;
        let gated = verdict(&history)?.require_fit()?;
        history.note_untrusted();

        if self.release
            && let [step, ..] = gated.gate.unconfined_steps()
        {
            let error =
                refused!("the gated image's step {step} ran unconfined, so it is no release");
            return Err(error.hint("build and gate it with --release, on Linux with Landlock"));
        }
        let recipe = self.recipe(&gated.gate)?;
        let platform = match gated.gate.description() {
            Some(built) => built.platform.as_ref(),
            None => Some(opened.image.platform()),
        };
        Ok(Base {
            recipe: recipe.map(|recipe| recipe.for_platform(platform)),
            history,
            gated,
            binary,
        })
    }

    fn request<'b>(&'b self, base: &'b Base) -> Option<BuildRequest<'b>> {
        Some(BuildRequest {
            project: self.project?,
            recipe: base.recipe.as_ref()?,
            targets: targets_of(&base.gated.gate),
            stamp: self.stamp,
        })
    }

    /// The images of an index share one name, which must be true of each.
    fn naming<'b>(&'b self, bases: &'b [Base]) -> Result<Naming<'b>> {
        let name_of = |base: &Base| self.name(self.request(base), &base.gated.gate);
        let name = name_of(&bases[0])?;
        for base in &bases[1..] {
            let other = name_of(base)?;
            if other != name {
                let error = bad_input!("the index holds images of both {name} and {other}");
                return Err(error.hint("swap each by itself, with --platform"));
            }
        }
        Ok(Naming {
            name,
            version: &self.stamp.version,
            targets: &bases[0].gated.gate.targets,
        })
    }

    fn mode(&self) -> Result<Mode> {
        if self.stamp.version == stamp::UNKNOWN {
            progress::note(format!(
                "note: this is no git checkout and VERSION is not set, so the stamp is {}",
                stamp::UNKNOWN
            ));
        }
        let Some(project) = self.project else {
            return match self.release {
                true => Err(bad_input!("--release needs the project").hint("name it with -C DIR")),
                false => Ok(Mode::Usual),
            };
        };

        let mode = mode_for(self.release, project, self.stamp)?;
        for Binary { file, .. } in self.binaries.iter().filter(|_| self.release) {
            let paths = [std::path::absolute(file), file.canonicalize()];
            stamp::require_tracked(project.root(), paths.into_iter().flatten())?;
        }
        Ok(mode)
    }

    /// With a given binary, a project that lacks the gate's recipe is some other project.
    fn recipe(&self, gate: &Gate) -> Result<Option<Recipe>> {
        let Some(project) = self.project else {
            return Ok(None);
        };
        let name = gate.recipe.as_ref();
        let has_it = name.is_some_and(|name| project.recipe_names().contains(name));
        if !self.binaries.is_empty() && !has_it {
            return Ok(None);
        }
        let recipe = project.recipe(name.map(String::as_str))?;
        let arches = gate.description().map_or(&[][..], |built| &built.arches);
        Ok(Some(recipe.for_arches(arches)))
    }

    /// With no recipe to name it, the new image goes into the gated one's repository.
    fn name(&self, request: Option<BuildRequest>, gate: &Gate) -> Result<ImageName> {
        if let Some(request) = request {
            return request.name();
        }
        let given = self.gated.name().filter(|_| self.gated.on_disk().is_none());
        let repository = match gate.description() {
            Some(built) => Some(built.name.as_str()),
            None => given.as_ref().and_then(ImageName::repository),
        };
        let name = format!("{}:{{version}}", repository.unwrap_or("swapped"));
        expand(&name, &self.stamp.version, &[]).parse()
    }
}

/// The targets that the front is built for.
fn targets_of(gate: &Gate) -> &[Target] {
    match gate.description() {
        Some(built) => &built.check.targets,
        None if gate.targets.is_empty() => &[Target::Cpu],
        None => &gate.targets,
    }
}
