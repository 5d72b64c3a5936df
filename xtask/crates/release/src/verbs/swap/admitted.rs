//! Puts a new front on one image that has been found fit.

use std::path::Path;
use std::sync::Arc;

use dunnage_assemble::evidence::{Description, describe};
use dunnage_assemble::{
    BuildRequest, Delivery, GatedImage, LayerChanges, Mode, NewFront, Stacked, check_image,
    find_front,
};
use dunnage_inspect::{CheckOptions, Scanner};
use dunnage_oci::{Cache, Opened, Reference, layer};
use dunnage_steps::BuildContext;
use dunnage_store::{Result, bad_input, refused};

use super::Swap;
use crate::gate::Gate;
use crate::swap::compare::{Flattened, compare};
use crate::swap::{FrontSource, Native, Proof};
use crate::verbs::build::{Checked, note_reuse};
use crate::{Gated, History, Machine, verdict};

pub(super) struct Admitted<'a> {
    pub swap: &'a Swap<'a>,
    pub machine: &'a Machine,
    pub destinations: &'a [Reference],
    pub history: &'a History,
    pub gated: &'a Gated,
    pub request: Option<BuildRequest<'a>>,
    pub binary: Option<&'a Path>,
    pub mode: Mode,
    pub delivery: &'a Delivery<'a>,
}

impl Admitted<'_> {
    /// Makes the image in the store, with its evidence and no tag.
    pub fn run(&self, context: BuildContext) -> Result<Checked<(Opened, Proof)>> {
        let Self { swap, gated, .. } = self;
        let gate = &gated.gate;
        if gate.native == Native::Unknown && self.binary.is_none() {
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
            front_source: match self.binary {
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
        let front = match (self.binary, self.request) {
            (Some(binary), _) => NewFront::given(binary, image)?,
            (None, Some(request)) => {
                NewFront::build(context, request, self.mode, image, changes, self.delivery)?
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
            (stamp.is_from_git && self.binary.is_some()) || stamp.version == built.version;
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
