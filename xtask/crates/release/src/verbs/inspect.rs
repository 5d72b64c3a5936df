//! `inspect`: what is in an image, and why it is large.

use std::collections::BTreeSet;

use dunnage_assemble::{LayerChanges, as_started, with_declared};
use dunnage_inspect::{
    CheckOptions, Contents, Fitness, Inspection, LayerSummary, Ledger, Scanner, StoredFile,
    VerdictSummary,
};
use dunnage_oci::layer::{self, Change};
use dunnage_oci::{Cache, Evidence, Image, Opened, Reference, media};
use dunnage_store::{Digest, FileScanner, Result, Store, Tree, disk};
use rayon::prelude::*;

use crate::{Failure, Machine, Trust, Verdict, description, verdict};

/// The kind of memo that holds the [`Contents`] of an image.
const MEMO_KIND: &str = "contents";

/// What people call the kinds of evidence. Any other goes by its artifact type.
const EVIDENCE_NAMES: [(&str, &str); 7] = [
    (media::FILES, "payload manifests"),
    (media::GATE, "gate"),
    (media::HISTORY, "earlier gates"),
    (media::PROOF, "proof of a swap"),
    (media::PROVENANCE, "provenance"),
    (media::SIGNATURE, "signature"),
    (media::SPDX, "SBOM"),
];

pub struct Inspect<'a> {
    pub image: &'a Reference,
    /// Adds to what the image's provenance says. Its targets, if it has any, replace those.
    pub declared: &'a CheckOptions,
    pub trust: &'a Trust,
    /// Where to write the web page.
    pub page: Option<&'a disk::Output>,
}

impl Inspect<'_> {
    pub fn run(&self, machine: &Machine) -> Result<Inspection> {
        let store = machine.store();
        let wanted = machine.platform.as_ref();
        let (opened, index) = machine.places.open_with_index(self.image, wanted)?;
        let image = &opened.image;
        let mut platforms = index.map(|index| index.platforms()).unwrap_or_default();
        if platforms.is_empty() {
            platforms.push(image.platform().clone());
        }
        let options = self.options(&opened)?;
        let evidence = evidence_names(&opened)?;
        let verdict = summarise_verdict(machine, &opened, self.trust)?;
        let inspection = |contents| Inspection {
            reference: self.image.to_string(),
            digest: image.digest(),
            platform: image.platform().to_string(),
            platforms: platforms.iter().map(ToString::to_string).collect(),
            config: image.run_config().clone(),
            layers: summarise_layers(image),
            evidence,
            verdict,
            targets: options.targets.clone(),
            contents,
        };

        // The page shows every file, and so needs more than the sums.
        let versions = (Scanner::VERSION, Contents::VERSION);
        let key = Digest::of_value(&(versions, image.digest(), &options));
        if self.page.is_none()
            && let Some(contents) = store.recall(MEMO_KIND, key)
        {
            require_layers(&opened, store)?;
            return Ok(inspection(contents));
        }

        let layers = opened.all_changes::<Scanner>(Cache::Use(store))?;
        let (tree, stored) = flatten_numbered(&layers)?;
        let ledger = Ledger::of(&tree, &stored, &options);
        let inspection = inspection(Contents::of(&ledger));
        store.remember(MEMO_KIND, key, &inspection.contents, &[])?;
        if let Some(page) = self.page {
            page.write(inspection.to_html(&ledger).as_bytes())?;
        }
        Ok(inspection)
    }

    fn options(&self, opened: &Opened) -> Result<CheckOptions> {
        let built = description(opened, self.trust)?.unwrap_or_default();
        let mut options = with_declared(&built.check, self.declared);
        if !self.declared.targets.is_empty() {
            options.targets = self.declared.targets.clone();
        }
        Ok(as_started(&opened.image, &options))
    }
}

fn require_layers(opened: &Opened, store: &Store) -> Result<()> {
    let layers = opened.image.layers().par_iter();
    layers.try_for_each(|layer| layer::require_intact(&*opened.source, layer, store))
}

/// Every file that a layer stores, and the file system in which each is its position in that list.
/// So a hard link has the number of its original, and a hidden file's number is nowhere.
fn flatten_numbered(layers: &[LayerChanges]) -> Result<(Tree<usize>, Vec<StoredFile<'_>>)> {
    let mut tree = Tree::new();
    let mut stored = Vec::new();
    for (layer, changes) in layers.iter().enumerate() {
        let mut numbered = Vec::with_capacity(changes.len());
        for (path, change) in changes {
            let position = stored.len();
            let change = match change {
                Change::Put(entry) => {
                    let file = |scanned| StoredFile {
                        layer,
                        path,
                        scanned,
                    };
                    stored.extend(entry.as_file().map(file));
                    Change::Put(entry.map(|_| position))
                }
                Change::Alias(target) => Change::Alias(target.clone()),
                Change::Remove => Change::Remove,
                Change::Empty => Change::Empty,
            };
            numbered.push((path.clone(), change));
        }
        layer::apply(&mut tree, &numbered)?;
    }
    Ok((tree, stored))
}

fn summarise_layers(image: &Image) -> Vec<LayerSummary> {
    let layers = image.layers().iter().zip(image.created_by());
    let summaries = layers.map(|(layer, created_by)| LayerSummary {
        digest: layer.blob.digest,
        diff_id: layer.diff_id,
        size: layer.blob.size,
        created_by: created_by.unwrap_or_default().into(),
    });
    summaries.collect()
}

fn evidence_names(opened: &Opened) -> Result<Vec<String>> {
    let digest = opened.image.digest();
    let mut names = BTreeSet::new();
    for Evidence { manifest } in Evidence::all_about(&*opened.source, digest)? {
        if manifest.is_about(digest) {
            let artifact_type = manifest.artifact_type();
            let known = EVIDENCE_NAMES.iter().find(|(it, _)| *it == artifact_type);
            names.insert(known.map_or(artifact_type, |(_, name)| name).to_owned());
        }
    }
    Ok(Vec::from_iter(names))
}

fn summarise_verdict(machine: &Machine, opened: &Opened, trust: &Trust) -> Result<VerdictSummary> {
    let history = machine.history(opened, None, &[], trust)?;
    let has_no_gate = history.gates.is_empty() && history.untrusted.is_empty();
    let (status, details) = match verdict(&history)? {
        Verdict::Failed(Failure(error)) => (Fitness::Failed, vec![error.message]),
        Verdict::Ungated(_) if has_no_gate => (Fitness::Ungated, Vec::new()),
        Verdict::Ungated(error) => (Fitness::Ungated, vec![error.message]),
        Verdict::Fit(gated) => {
            let mut details = gated.tested().lines();
            if !gated.is_gate_of(&opened.image) {
                let base = gated.opened.image.digest().short();
                details.push(format!(
                    "as a swap of {base}, whose proof `verify` rechecks"
                ));
            }
            if gated.is_only_in_store {
                details.push("that evidence is in this machine's store alone".into());
            }
            (Fitness::Fit, details)
        }
    };
    Ok(VerdictSummary { status, details })
}
