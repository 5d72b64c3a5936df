//! Rechecks an image and all that is claimed of it, from its bytes.

use std::collections::HashMap;
use std::io;

use dunnage_inspect::{Facts, Scanner, check};
use dunnage_oci::layer::{self, Changes};
use dunnage_oci::{Cache, Evidence, Opened, media};
use dunnage_store::{Content, Context, DiffId, Digest, Error, Fault, Result, disk, refused, text};
use rayon::prelude::*;
use serde::Serialize;

use super::compare::compare;
use super::gate::records;
use super::swap::with_new_front;
use super::{Comparison, Gated, NativeCheck, Proof, Trust};
use dunnage_assemble::evidence::{FileRecord, PayloadManifests};
use dunnage_assemble::image::{find_front, options_for};

/// What was found to hold.
#[derive(Serialize)]
pub struct Verified {
    pub digest: Digest,
    pub layers: usize,
    pub files: usize,
    /// Whether the image has payload manifests, which then match it.
    pub payload_manifests: bool,
    /// The image's own gate.
    pub gate: Option<Digest>,
    pub proofs: Vec<Proof>,
    pub against: Option<Comparison>,
}

/// Reads each layer once, however many images share it.
struct Reader<'a> {
    cache: Cache<'a>,
    read: HashMap<(Digest, DiffId), Changes<Facts>>,
}

impl Reader<'_> {
    fn changes(&mut self, opened: &Opened) -> Result<Vec<Changes<Facts>>> {
        let key = |layer: &dunnage_oci::Layer| (layer.blob.digest, layer.diff_id);
        let unread = opened
            .image
            .layers()
            .par_iter()
            .filter(|layer| !self.read.contains_key(&key(layer)));
        let read = unread.map(|layer| {
            Ok((
                key(layer),
                layer::changes::<Scanner>(&*opened.source, layer, self.cache)?,
            ))
        });
        self.read.extend(read.collect::<Result<Vec<_>>>()?);
        Ok(opened
            .image
            .layers()
            .iter()
            .map(|layer| self.read[&key(layer)].clone())
            .collect())
    }
}

/// With `against`, the image is also compared with that one, at the front that is given or else at its entrypoint.
pub fn verify(
    opened: &Opened,
    against: Option<(&Opened, Option<&str>)>,
    trust: Trust,
    cache: Cache,
) -> Result<Verified> {
    // Here damage is the very thing looked for, so it is a failed check and not unreadable input.
    let as_verdict = |error: Error| {
        if matches!(error.fault, Fault::Input | Fault::Damaged) {
            Error {
                fault: Fault::Refused,
                ..error
            }
        } else {
            error
        }
    };
    examine(
        opened,
        against,
        trust,
        Reader {
            cache,
            read: HashMap::new(),
        },
    )
    .map_err(as_verdict)
}

fn examine(
    opened: &Opened,
    against: Option<(&Opened, Option<&str>)>,
    trust: Trust,
    mut reader: Reader,
) -> Result<Verified> {
    let (image, source) = (&opened.image, &*opened.source);
    trust(source, image.digest()).map_err(|error| error.within("the image"))?;
    let changes = reader.changes(opened)?;
    let tree = layer::flatten(&changes)?;

    let manifests = opened.evidence(media::FILES)?;
    for evidence in &manifests {
        let claimed: PayloadManifests = serde_json::from_slice(&evidence.body(source)?)
            .or_bad_input("the payload manifests")?;
        require_same(
            "payload manifest",
            &claimed.into_files(),
            &PayloadManifests::of(image, &changes).into_files(),
        )?;
    }
    let own_gate = Gated::own(opened, trust)?;
    own_gate
        .iter()
        .try_for_each(|gated| check_gate(gated, &changes))?;

    let mut proofs = Vec::new();
    for (proof, evidence) in Proof::all_of(opened, trust)? {
        let gated = proof.gated(opened, &evidence, trust)?;
        let gated_changes = reader.changes(&gated.opened)?;
        check_gate(&gated, &gated_changes)?;
        let front = &proof.comparison.front_after.path;
        if compare(
            (&gated.opened.image, &layer::flatten(&gated_changes)?),
            (image, &tree),
            front,
        )? != proof.comparison
        {
            return Err(refused!(
                "the proof's account of the swap is not what the two images show"
            ));
        }
        if gated
            .gate
            .front
            .as_ref()
            .is_some_and(|gated_front| gated_front != front)
        {
            return Err(refused!(
                "the swap changed {front}, which the gate does not name as the front"
            ));
        }
        if ![
            NativeCheck::NotChecked,
            NativeCheck::allowed_by(&gated.gate.native),
        ]
        .contains(&proof.native_inputs)
        {
            return Err(refused!(
                "the proof claims a check of native inputs that its gate does not allow"
            ));
        }
        let options = options_for(
            image,
            &with_new_front(&gated.gate.options, front, &proof.declared),
        );
        let report = check(&tree.map(|file| file.facts.clone()), &options);
        if !report.passed() {
            return Err(refused!(
                "the swapped image fails its check\n{}",
                report.to_text().trim_end()
            ));
        }
        proofs.push(proof);
    }

    let against = against.map(|(gated, front)| {
        let gated_tree = layer::flatten(&reader.changes(gated)?)?;
        compare(
            (&gated.image, &gated_tree),
            (image, &tree),
            &find_front(&gated.image, &gated_tree, front)?,
        )
    });
    let against = against.transpose()?;
    rehash_evidence(opened, &reader)?;
    let (layers, files, gate) = (
        changes.len(),
        tree.files().count(),
        own_gate.map(|gated| gated.digest()),
    );
    Ok(Verified {
        digest: image.digest(),
        layers,
        files,
        payload_manifests: !manifests.is_empty(),
        gate,
        proofs,
        against,
    })
}

fn require_same(what: &str, claimed: &[FileRecord], found: &[FileRecord]) -> Result<()> {
    if claimed == found {
        return Ok(());
    }
    Err(refused!(
        "the image differs from its {what}:{}",
        text::listing(FileRecord::differing(claimed, found))
    ))
}

/// A swap believed the gate about the gated image. This does not.
fn check_gate(gated: &Gated, changes: &[Changes<Facts>]) -> Result<()> {
    require_same(
        "gate's file manifest",
        &gated.gate.files,
        &records(&layer::flatten(changes)?),
    )?;
    match gated.index()? {
        Some(index) if index != changes => Err(refused!(
            "the gate's index is not what the gated layers hold"
        )),
        _ => Ok(()),
    }
}

fn rehash_evidence(opened: &Opened, reader: &Reader) -> Result<()> {
    let evidence = Evidence::all_about(&*opened.source, opened.image.digest())?;
    let blobs = evidence
        .iter()
        .flat_map(|evidence| evidence.manifest.blobs());
    let unread: std::collections::BTreeSet<Content> = blobs
        .filter(|blob| !reader.read.keys().any(|(read, _)| *read == blob.digest))
        .collect();
    unread.par_iter().try_for_each(|blob| {
        disk::copy(opened.source.blob(*blob)?, io::sink()).or_bad_input("evidence")
    })
}
