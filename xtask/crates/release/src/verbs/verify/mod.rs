//! `verify`: rechecks an image and all that is claimed of it, from its bytes.

mod index;

use std::collections::{BTreeSet, HashMap};
use std::io;

use dunnage_assemble::evidence::{FileRecord, PayloadManifests};
use dunnage_assemble::{FileSystem, LayerChanges, check_image, find_front};
use dunnage_inspect::Scanner;
use dunnage_oci::{Cache, Evidence, Layer, Named, Opened, Platform, Reference, layer, media};
use dunnage_store::{Content, Context, DiffId, Digest, Error, Fault, Result, disk, refused, text};
use rayon::prelude::*;
use serde::Serialize;

pub use index::VerifiedIndex;

use crate::evidence::ProofRecord;
use crate::gate::Tested;
use crate::swap::compare::{Flattened, compare};
use crate::swap::{Comparison, NativeCheck, Proof};
use crate::{Gated, History, Machine, Trust, verdict};

pub struct Verify<'a> {
    pub image: &'a Reference,
    /// An image that it must be a swap of, whatever tool made it.
    pub against: Option<&'a Reference>,
    /// The front for that comparison. The default is the entrypoint.
    pub front: Option<&'a str>,
    /// Accept an image that nothing vouches for.
    pub bytes_only: bool,
    pub trust: &'a Trust,
}

pub enum Verification {
    OfImage(Box<Verified>),
    OfIndex(VerifiedIndex),
}

/// What was found to hold.
#[derive(Serialize)]
pub struct Verified {
    pub digest: Digest,
    pub platform: String,
    pub layers: usize,
    pub files: usize,
    /// Whether the image has trusted payload manifests, which then match it.
    pub payload_manifests: bool,
    /// The image's own gate.
    pub gate: Option<Digest>,
    pub proofs: Vec<Proof>,
    pub against: Option<Comparison>,
    /// What the gate behind the image tested, if there is one.
    pub tested: Option<Tested>,
    /// Whether what vouches for the image is known to this machine's store alone.
    pub only_in_store: bool,
}

/// An image that is fit to ship, and whose gate and proof hold.
pub struct Admitted {
    pub opened: Opened,
    pub gated: Gated,
    pub files: FileSystem,
}

impl Verify<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Verification> {
        let named = machine.places.open_chosen_or_all(self.image);
        let named = named.map_err(|error| match error.fault {
            Fault::Damaged => as_finding(error),
            _ => error,
        })?;
        let opened = match named.or_only_image() {
            Named::Image(opened) => opened,
            Named::Index(index) => {
                return self
                    .examine_index(machine, &index)
                    .map(Verification::OfIndex);
            }
        };

        let platform = opened.image.platform();
        let against = self
            .against
            .map(|gated| match machine.places.open_all(gated)? {
                Named::Image(base) => Ok(base),
                Named::Index(index) => index.image_for(Some(platform)).cloned(),
            });
        let verified = self.examine(machine, &opened, against.transpose()?.as_ref());
        Ok(Verification::OfImage(verified.map_err(as_finding)?.into()))
    }

    fn examine(
        &self,
        machine: &Machine,
        opened: &Opened,
        against: Option<&Opened>,
    ) -> Result<Verified> {
        let history = machine.history(opened, against, &[], self.trust)?;
        history.require_signed_image()?;
        let verdict = verdict(&history)?;
        let gated = match self.bytes_only || against.is_some() {
            true => verdict.require_no_failure()?,
            false => Some(
                verdict
                    .require_fit()
                    .map_err(suggest_bytes_only(&history))?,
            ),
        };
        history.note_untrusted();

        let mut auditor = Auditor::new(&history, self.trust, Cache::Distrust);
        let (mut verified, files) = auditor.audit(gated.as_ref())?;
        if let Some(base) = against {
            let before = Flattened {
                image: &base.image,
                files: &layer::flatten(&auditor.layers_of(base)?)?,
            };
            let after = Flattened {
                image: &opened.image,
                files: &files,
            };
            let front = find_front(before.image, before.files, self.front)?;
            verified.against = Some(compare(before, after, &front)?);

            if verified.tested.is_none() {
                let of_base = History::gather(base, machine.local(), self.trust)?;
                let gated = crate::verdict(&of_base)?.require_no_failure()?;
                verified.tested = gated.map(|gated| gated.tested());
            }
        }
        auditor.rehash_evidence()?;
        Ok(verified)
    }
}

fn suggest_bytes_only(history: &History) -> impl FnOnce(Error) -> Error {
    let has_no_evidence = history.gates.is_empty() && history.untrusted.is_empty();
    move |error| match has_no_evidence {
        true => error.hint(
            "a tool that copies an image without its referrers loses its gate and proof; \
             --bytes-only checks the digests alone",
        ),
        false => error,
    }
}

/// What `deploy` asks. Layers that were read before are known by their digests, which whatever
/// installs them checks again. Of an index, it takes the image for `--platform` or else for `host`.
pub fn admit(
    machine: &Machine,
    image: &Reference,
    host: Option<&Platform>,
    trust: &Trust,
) -> Result<Admitted> {
    let opened = match machine.places.open_chosen_or_all(image)?.or_only_image() {
        Named::Image(opened) => opened,
        Named::Index(index) => {
            let chosen = index.image_for(Some(host.unwrap_or(&Platform::host())));
            chosen.map_err(|error| error.within(image))?.clone()
        }
    };
    let audit = || {
        let history = machine.history(&opened, None, &[], trust)?;
        let gated = verdict(&history)?.require_fit()?;
        history.require_signed_image()?;
        history.note_untrusted();

        let mut auditor = Auditor::new(&history, trust, Cache::Use(machine.store()));
        let (_, files) = auditor.audit(Some(&gated))?;
        auditor.rehash_evidence()?;
        Ok((gated, files))
    };
    let (gated, files) = audit().map_err(as_finding)?;
    Ok(Admitted {
        opened,
        gated,
        files,
    })
}

/// Damage is the very thing that is looked for here, so it is a failed check and not bad input.
fn as_finding(mut error: Error) -> Error {
    if matches!(error.fault, Fault::Input | Fault::Damaged) {
        error.fault = Fault::Refused;
    }
    error
}

/// Holds an image's evidence against its bytes. It reads each layer once, however many images
/// share it.
struct Auditor<'a> {
    history: &'a History,
    trust: &'a Trust,
    cache: Cache<'a>,
    read: HashMap<(Digest, DiffId), LayerChanges>,
}

impl<'a> Auditor<'a> {
    fn new(history: &'a History, trust: &'a Trust, cache: Cache<'a>) -> Self {
        Self {
            history,
            trust,
            cache,
            read: HashMap::new(),
        }
    }

    fn audit(&mut self, gated: Option<&Gated>) -> Result<(Verified, FileSystem)> {
        let history = self.history;
        let opened = &history.image;
        let changes = self.layers_of(opened)?;
        let files = layer::flatten(&changes)?;
        let payload_manifests = self.check_payload_manifests(&changes)?;

        let own_gate = gated.filter(|gated| gated.is_gate_of(&opened.image));
        if let Some(gated) = own_gate {
            check_gate(gated, &changes)?;
        }

        // A proof that only the store has is checked only if the verdict rests on it.
        let needs_stored_proof = own_gate.is_none() && gated.is_some_and(|it| it.is_only_in_store);
        let swapped = Flattened {
            image: &opened.image,
            files: &files,
        };
        let mut proofs = Vec::new();
        for record in history.own_proofs() {
            if needs_stored_proof || history.is_beside(record.evidence.digest())? {
                self.check_proof(record, swapped)?;
                proofs.push(record.proof.clone());
            }
        }

        let verified = Verified {
            digest: opened.image.digest(),
            platform: opened.image.platform().to_string(),
            layers: changes.len(),
            files: files.files().count(),
            payload_manifests,
            gate: own_gate.map(Gated::digest),
            proofs,
            against: None,
            tested: gated.map(Gated::tested),
            only_in_store: gated.is_some_and(|gated| gated.is_only_in_store),
        };
        Ok((verified, files))
    }

    fn layers_of(&mut self, opened: &Opened) -> Result<Vec<LayerChanges>> {
        let key = |layer: &Layer| (layer.blob.digest, layer.diff_id);
        let layers = opened.image.layers();

        let unread = layers
            .par_iter()
            .filter(|it| !self.read.contains_key(&key(it)));
        let read = unread.map(|layer| {
            let changes = layer::changes::<Scanner>(&*opened.source, layer, self.cache)?;
            Ok((key(layer), changes))
        });
        let read = read.collect::<Result<Vec<_>>>()?;
        self.read.extend(read);
        Ok(layers
            .iter()
            .map(|it| self.read[&key(it)].clone())
            .collect())
    }

    /// Says whether there are any.
    fn check_payload_manifests(&self, changes: &[LayerChanges]) -> Result<bool> {
        let opened = &self.history.image;
        let manifests = self.trust.evidence_of(opened, media::FILES)?;
        for evidence in &manifests {
            let claimed: PayloadManifests =
                serde_json::from_slice(&evidence.body()?).or_bad_input("the payload manifests")?;
            let found = PayloadManifests::of(&opened.image, changes);
            require_same(
                "payload manifest",
                &claimed.into_files(),
                &found.into_files(),
            )?;
        }
        Ok(!manifests.is_empty())
    }

    fn check_proof(&mut self, record: &ProofRecord, swapped: Flattened) -> Result<()> {
        let proof = &record.proof;
        let gated = Gated::named_by(record, self.history)?;
        let gated_changes = self.layers_of(&gated.opened)?;
        check_gate(&gated, &gated_changes)?;

        let front = &proof.comparison.front_after.path;
        let before = Flattened {
            image: &gated.opened.image,
            files: &layer::flatten(&gated_changes)?,
        };
        if compare(before, swapped, front)? != proof.comparison {
            return Err(refused!(
                "the proof's account of the swap is not what the two images show"
            ));
        }
        if gated.gate.front.as_ref().is_some_and(|it| it != front) {
            return Err(refused!(
                "the swap changed {front}, which the gate does not name as the front"
            ));
        }
        let allowed = [NativeCheck::NotChecked, gated.gate.native.strongest_check()];
        let hides_a_step = proof.unconfined != gated.gate.unconfined_steps();
        if !allowed.contains(&proof.native_inputs) || hides_a_step {
            return Err(refused!(
                "the proof claims a check of native inputs that its gate does not allow"
            ));
        }

        let options = Proof::check_options(&gated.gate, swapped.files, front, &proof.declared);
        let report = check_image(swapped.image, swapped.files, &options);
        if !report.passed() {
            let report = report.to_text();
            return Err(refused!(
                "the swapped image fails its check\n{}",
                report.trim_end()
            ));
        }
        Ok(())
    }

    /// Reads every blob of the evidence beside the image, apart from layers that were just read.
    fn rehash_evidence(&self) -> Result<()> {
        let opened = &self.history.image;
        let mut unread = BTreeSet::<Content>::new();
        for evidence in Evidence::all_about(&*opened.source, opened.image.digest())? {
            unread.extend(evidence.manifest.blobs());
        }
        unread.retain(|blob| !self.read.keys().any(|(read, _)| *read == blob.digest));

        unread.par_iter().try_for_each(|blob| {
            disk::copy(opened.source.blob(*blob)?, io::sink()).or_bad_input("evidence")
        })
    }
}

/// A swap believed what the gate says of the gated image. This does not.
fn check_gate(gated: &Gated, changes: &[LayerChanges]) -> Result<()> {
    let found = FileRecord::all_of(&layer::flatten(changes)?);
    require_same("gate's file manifest", &gated.gate.file_records()?, &found)?;
    match gated.layer_index()? {
        Some(index) if index != changes => Err(refused!(
            "the gate's index is not what the gated layers hold"
        )),
        _ => Ok(()),
    }
}

fn require_same(what: &str, claimed: &[FileRecord], found: &[FileRecord]) -> Result<()> {
    if claimed == found {
        return Ok(());
    }
    let paths = text::listing(FileRecord::differing(claimed, found));
    Err(refused!("the image differs from its {what}:{paths}"))
}
