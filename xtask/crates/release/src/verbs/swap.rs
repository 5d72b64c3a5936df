//! `swap`: a new front on a gated image, with the proof that nothing else moved.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dunnage_assemble::evidence::{Description, describe};
use dunnage_assemble::stamp::{self, Stamp};
use dunnage_assemble::{
    BuildRequest, Delivery, GatedImage, LayerChanges, Mode, NewFront, Stacked, check_image, expand,
    find_front,
};
use dunnage_inspect::{CheckOptions, Scanner, Target};
use dunnage_oci::{Cache, ImageName, Opened, Reference, layer};
use dunnage_recipe::{Project, Recipe};
use dunnage_steps::BuildContext;
use dunnage_store::disk::HostFile;
use dunnage_store::{Digest, Result, bad_input, progress, refused};

use super::SharedCaches;
use super::build::{Checked, mode_for, note_reuse};
use super::copy::{Naming, require_source_survives};
use crate::gate::{Gate, Tested};
use crate::swap::compare::{Flattened, compare};
use crate::swap::{FrontSource, Native, Proof, Waiver};
use crate::{Gated, History, Keys, Machine, verdict};

pub struct Swap<'a> {
    /// A gated image, or a swap of one.
    pub gated: &'a Reference,
    /// Needed unless a `binary` is given.
    pub project: Option<&'a Project>,
    pub stamp: &'a Stamp,
    pub binary: Option<&'a Path>,
    pub front: Option<&'a str>,
    pub waivers: &'a [Waiver],
    pub release: bool,
    pub keys: &'a Keys,
    pub to: &'a [String],
    pub caches: SharedCaches<'a>,
}

pub struct Swapped {
    pub digest: Digest,
    /// Its name in the store comes first.
    pub names: Vec<String>,
    pub proof: Proof,
    /// What the gate behind it tested.
    pub tested: Tested,
}

/// A swap whose gated image has been found fit.
struct Admitted<'a> {
    swap: &'a Swap<'a>,
    machine: &'a Machine,
    destinations: &'a [Reference],
    history: &'a History,
    gated: &'a Gated,
    request: Option<BuildRequest<'a>>,
    mode: Mode,
    delivery: Delivery<'a>,
}

impl Swap<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Checked<Swapped>> {
        let mode = self.mode()?;
        if let Some(binary) = self.binary {
            HostFile::at(binary.into())?;
        }
        let opened = machine.places.open(self.gated)?;
        let history = machine.history(&opened, None, &[], &self.keys.trust)?;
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
        let recipe = recipe.map(|recipe| recipe.for_platform(Some(opened.image.platform())));
        let request = self.project.zip(recipe.as_ref());
        let request = request.map(|(project, recipe)| BuildRequest {
            project,
            recipe,
            targets: targets_of(&gated.gate),
            stamp: self.stamp,
        });
        let naming = Naming {
            name: self.name(request, &gated.gate)?,
            version: &self.stamp.version,
            targets: &gated.gate.targets,
        };
        let destinations = naming.destinations(machine, self.to)?;
        for destination in &destinations {
            require_source_survives(self.gated, destination)?;
        }
        let outputs = destinations.iter().filter_map(Reference::on_disk);
        let outputs = outputs.chain(self.caches.written_on_disk());
        let admitted = Admitted {
            swap: self,
            machine,
            destinations: &destinations,
            history: &history,
            gated: &gated,
            request,
            mode,
            delivery: Delivery {
                outputs: outputs.map(PathBuf::from).collect(),
                signing_key: self.keys.private_file.as_ref(),
                ..Delivery::default()
            },
        };

        machine.store().despite_damage(|| {
            let (swapped, proof) = match self.caches.with_context(machine, |it| admitted.run(it))? {
                Ok(made) => made,
                Err(report) => return Ok(Err(report)),
            };
            Ok(Ok(Swapped {
                digest: swapped.image.digest(),
                names: naming.publish(machine, &swapped, &destinations)?,
                proof,
                tested: gated.tested(),
            }))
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
        if let Some(binary) = self.binary.filter(|_| self.release) {
            let paths = [std::path::absolute(binary), binary.canonicalize()];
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
        if self.binary.is_some() && !has_it {
            return Ok(None);
        }
        project.recipe(name.map(String::as_str)).map(Some)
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

impl Admitted<'_> {
    /// Makes the image in the store, with its evidence and no tag.
    fn run(&self, context: BuildContext) -> Result<Checked<(Opened, Proof)>> {
        let Self { swap, gated, .. } = self;
        let gate = &gated.gate;
        if gate.native == Native::Unknown && swap.binary.is_none() {
            let error = refused!(
                "the gate does not say what the payload was built from, \
                 so a change to it would go unseen"
            );
            return Err(
                error.hint("gate the image again with --commit REV, or swap with --binary FILE")
            );
        }
        let native_inputs =
            gate.native
                .require_unchanged(context, self.request, self.mode, swap.waivers)?;

        let changes = self.gated_layers(context)?;
        let files = layer::flatten(&changes)?;
        let front = find_front(
            &gated.opened.image,
            &files,
            swap.front.or(gate.front.as_deref()),
        )?;
        require_gated_front(gate, &front)?;
        let built_front = gate.description().and_then(|built| built.front.as_ref());
        let image = GatedImage {
            opened: &gated.opened,
            files: &files,
            front: &front,
            front_payload: built_front.map(|front| front.payload.as_str()),
        };
        let new_front = self.new_front(context, &image, &changes)?;
        let stacked = new_front.put_on(context, &image, changes, &swap.stamp.version)?;

        let mut declared = match self.request {
            Some(request) => request.recipe.declared(&gate.targets),
            None => CheckOptions::default(),
        };
        declared
            .built
            .extend(new_front.compiled().map(str::to_owned));
        let options = Proof::check_options(gate, &stacked.files, &front, &declared);
        let before = Flattened {
            image: &gated.opened.image,
            files: &files,
        };
        let after = Flattened {
            image: &stacked.image,
            files: &stacked.files,
        };
        let (comparison, report) = rayon::join(
            || compare(before, after, &front),
            || check_image(&stacked.image, &stacked.files, &options),
        );
        let proof = Proof {
            gate: gated.digest(),
            comparison: comparison?,
            native_inputs,
            unconfined: gate.unconfined_steps().into(),
            waivers: swap.waivers.into(),
            front_source: match swap.binary {
                Some(_) => FrontSource::Given,
                None => FrontSource::Built,
            },
            declared,
        };
        if !report.passed() {
            return Ok(Err(report.into()));
        }

        let swapped = self.record(context, &stacked, &proof, new_front, options)?;
        Ok(Ok((swapped, proof)))
    }

    /// What each layer of the gated image holds. The gate says, so they need not be read.
    fn gated_layers(&self, context: BuildContext) -> Result<Vec<LayerChanges>> {
        let opened = &self.gated.opened;
        match self.gated.layer_index()? {
            Some(index) if index.len() == opened.image.layers().len() => Ok(index),
            _ => opened.all_changes::<Scanner>(Cache::Use(context.store())),
        }
    }

    fn new_front(
        &self,
        context: BuildContext,
        image: &GatedImage,
        changes: &[LayerChanges],
    ) -> Result<NewFront> {
        let front = match (self.swap.binary, self.request) {
            (Some(binary), _) => NewFront::given(binary, image)?,
            (None, Some(request)) => {
                NewFront::build(context, request, self.mode, image, changes, &self.delivery)?
            }
            (None, None) => {
                let error = bad_input!("there is no project to build the front from");
                return Err(error.hint("use -C DIR, or --binary FILE"));
            }
        };
        if self.swap.release {
            note_reuse(&front.reused);
        }
        Ok(front)
    }

    /// Attaches the evidence, asks for the verdict on the new image, and signs it.
    fn record(
        &self,
        context: BuildContext,
        stacked: &Stacked,
        proof: &Proof,
        front: NewFront,
        options: CheckOptions,
    ) -> Result<Opened> {
        let local = context.local;
        let keys = self.swap.keys;

        // An earlier front and stamp give an earlier image back, which has a gate and needs no proof.
        let base = self.gated.opened.image.digest();
        let is_new = !self.history.lineage(base).contains(&stacked.image.digest());
        let mut attached = None;
        local.keep_without_layers(&self.gated.opened)?;
        if is_new {
            let (proof, described) = rayon::join(
                || proof.attach(local, &stacked.image, self.gated),
                || self.describe(context, stacked, front, options),
            );
            described?;
            attached = Some(proof?);
        }
        self.history
            .hand_down(base, stacked.image.manifest(), attached.as_ref(), local)?;

        // This very swap may have been made before and failed, or its destination know of a failure.
        let swapped = Opened {
            image: stacked.image.clone(),
            source: Arc::new(local.clone()),
        };
        let history = self
            .machine
            .history(&swapped, None, self.destinations, &keys.trust)?;
        verdict(&history)?.require_no_failure()?;

        keys.sign_build(local, &swapped)?;
        if let Some(proof) = &attached {
            keys.sign(local, proof)?;
        }
        Ok(swapped)
    }

    /// Gives a swap of dunnage's own image the provenance and SBOM that a full build would have.
    fn describe(
        &self,
        context: BuildContext,
        stacked: &Stacked,
        front: NewFront,
        options: CheckOptions,
    ) -> Result<()> {
        let Some(built) = self.gated.gate.description() else {
            return Ok(());
        };
        // A stamp from git says nothing of a given binary, and the base's says nothing of a new front.
        let stamp = self.swap.stamp;
        let shares_its_stamp =
            (stamp.is_from_git && self.swap.binary.is_some()) || stamp.version == built.version;
        let description = Description {
            version: self.swap.stamp.version.clone(),
            check: options,
            of_front: front.part,
            untracked_inputs: front.has_untracked_inputs || shares_its_stamp,
            ..built.clone()
        };
        describe(context.local, stacked, &description).map(drop)
    }
}

fn require_gated_front(gate: &Gate, front: &str) -> Result<()> {
    match &gate.front {
        Some(gated) if gated != front => {
            let error = refused!(
                "the gate names {gated} as the front, so {front} is part of what it tested"
            );
            Err(error.hint("if that is wrong, gate the image again with --front"))
        }
        _ => Ok(()),
    }
}
