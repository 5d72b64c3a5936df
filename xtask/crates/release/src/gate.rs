//! The record that binds test results to a digest.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use dunnage_inspect::{CheckOptions, Facts, Report, Scanner, Status, Target, check};
use dunnage_oci::layer::{self, Changes};
use dunnage_oci::place::Local;
use dunnage_oci::{Cache, Descriptor, Evidence, Image, Opened, Sink, Source, Statement, media};
use dunnage_store::{Content, Context, Digest, FileScanner, Result, Scanned, Store, Tree, refused};
use serde::{Deserialize, Serialize};

use super::{Native, Proof, Trust};
use crate::matrix::Run;
use dunnage_assemble::evidence::{FileRecord, store_json};
use dunnage_assemble::image::{find_front, options_for};

const PREDICATE: &str = "urn:dunnage:gate:v1";
const INDEX: &str = "application/vnd.dunnage.index.v1+json+zstd";
const MAX_INDEX: u64 = 1 << 30;

#[derive(Clone, Serialize, Deserialize)]
pub struct Gate {
    pub created: String,
    pub version: Option<String>,
    pub targets: Vec<Target>,
    /// The recipe that says how to probe and deploy the image.
    pub recipe: Option<String>,
    pub checks: BTreeMap<String, Status>,
    pub runs: Vec<Run>,
    pub front: Option<String>,
    /// What was declared for the closure check.
    pub options: CheckOptions,
    pub native: Native,
    /// What each layer holds, down to its symbols, so that a swap need not read it.
    pub(super) index: Index,
    pub(super) files: Vec<FileRecord>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Index {
    pub scanner: String,
    pub blob: Content,
}

/// An image that has been read and checked, and awaits evidence of how it behaves.
pub struct Candidate<'a> {
    opened: &'a Opened,
    pub report: Report,
    pub gate: Gate,
}

impl<'a> Candidate<'a> {
    pub fn new(
        opened: &'a Opened,
        options: CheckOptions,
        front: Option<&str>,
        native: Native,
        store: &Store,
    ) -> Result<Self> {
        let changes = opened.all_changes::<Scanner>(Cache::Use(store))?;
        let tree = layer::flatten(&changes)?;
        let report = check(
            &tree.map(|file| file.facts.clone()),
            &options_for(&opened.image, &options),
        );
        let built_front = if let Native::Derived(built) = &native {
            built.front.as_ref().map(|front| &*front.path)
        } else {
            None
        };
        let front = match find_front(&opened.image, &tree, front.or(built_front)) {
            Err(error) if front.is_some() => return Err(error),
            found => found.ok(),
        };
        let index = zstd::encode_all(&*serde_json::to_vec(&changes).or_failed("the index")?, 3)
            .or_failed("the index")?;
        let gate = Gate {
            created: String::new(),
            version: opened.image.version().map(str::to_owned),
            targets: options.targets.clone(),
            recipe: None,
            checks: report.statuses(),
            runs: Vec::new(),
            front,
            options,
            native,
            index: Index {
                scanner: Scanner::VERSION.into(),
                blob: store.put(&index)?,
            },
            files: records(&tree),
        };
        Ok(Self {
            opened,
            report,
            gate,
        })
    }

    /// Attaches the record in the store, passed or not: a later failure must outweigh an earlier pass.
    pub fn record(mut self, local: &Local) -> Result<(Statement<Gate>, Evidence)> {
        self.gate.created = jiff::Timestamp::now()
            .strftime("%Y-%m-%dT%H:%M:%S%.6fZ")
            .to_string();
        let annotations = [(
            media::ANNOTATION_CREATED.to_owned(),
            self.gate.created.clone(),
        )]
        .into();
        let index = Descriptor::new(INDEX, self.gate.index.blob);
        let statement = Statement::new(self.opened.image.digest(), PREDICATE, self.gate);
        let blobs = [
            store_json(local.store(), media::IN_TOTO, &statement)?,
            index,
        ];
        let evidence = Evidence::new(
            local.store(),
            self.opened.image.manifest(),
            media::GATE,
            &blobs,
            &annotations,
        )?;
        local.keep_without_layers(self.opened)?;
        local.put_manifest(&evidence.manifest, None)?;
        Ok((statement, evidence))
    }
}

pub(super) fn records(tree: &Tree<Scanned<Facts>>) -> Vec<FileRecord> {
    tree.iter()
        .map(|(path, entry)| FileRecord::new(path, entry))
        .collect()
}

impl Gate {
    pub fn failed_checks(&self) -> Vec<&str> {
        self.checks
            .iter()
            .filter(|(_, status)| **status == Status::Failed)
            .map(|(name, _)| name.as_str())
            .collect()
    }
}

/// An image whose newest gate passed.
pub struct Gated {
    pub opened: Opened,
    pub gate: Gate,
    pub evidence: Evidence,
}

impl Gated {
    /// The gate of the image itself or, if it is a swap with none, the gated image that its proof names.
    pub fn behind(opened: &Opened, trust: Trust) -> Result<Self> {
        if let Some(own) = Self::own(opened, trust)? {
            return Ok(own);
        }
        match Proof::all_of(opened, trust)?.pop() {
            Some((proof, evidence)) => proof.gated(opened, &evidence, trust),
            None => Err(refused!("{} has no gate", opened.image.digest())
                .hint("test it with `dunnage gate`")),
        }
    }

    /// Fails if `elsewhere` knows of a later gate of this image that failed. A proof encloses only the gate of its day.
    pub fn require_not_overturned(&self, elsewhere: Arc<dyn Source>, trust: Trust) -> Result<()> {
        let there = Opened {
            image: self.opened.image.clone(),
            source: elsewhere,
        };
        let is_later = |other: &Evidence| {
            other.manifest.annotations.get(media::ANNOTATION_CREATED) > Some(&self.gate.created)
        };
        let newest = there
            .evidence(media::GATE)?
            .into_iter()
            .filter(is_later)
            .find(|other| trust(&*there.source, other.manifest.digest()).is_ok());
        newest.map_or(Ok(()), |evidence| Self::by(there, evidence).map(drop))
    }

    /// The version of the gated image or of a swap of it. An adopted image's label may be only that of its base.
    pub fn version_of<'a>(&'a self, image: &'a Image) -> Option<&'a str> {
        if image.digest() == self.opened.image.digest() {
            self.gate.version.as_deref()
        } else {
            image.version()
        }
    }

    pub fn own(opened: &Opened, trust: Trust) -> Result<Option<Self>> {
        let newest = trusted(opened, media::GATE, trust)?.into_iter().next();
        newest
            .map(|evidence| Self::by(opened.clone(), evidence))
            .transpose()
    }

    pub(super) fn by(opened: Opened, evidence: Evidence) -> Result<Self> {
        let gate: Gate = evidence.predicate(&*opened.source, PREDICATE)?;
        match &gate.failed_checks()[..] {
            [] => Ok(Self {
                opened,
                gate,
                evidence,
            }),
            failed => Err(refused!(
                "{} failed its last gate: {}",
                opened.image.digest(),
                failed.join(", ")
            )),
        }
    }

    /// What the gate says each layer holds. `None` if another version of the scanner said it.
    pub(super) fn index(&self) -> Result<Option<Vec<Changes<Facts>>>> {
        if self.gate.index.scanner != Scanner::VERSION {
            return Ok(None);
        }
        let (packed, mut plain) = (
            self.opened.source.read(self.gate.index.blob, MAX_INDEX)?,
            Vec::new(),
        );
        zstd::Decoder::new(&*packed)
            .and_then(|json| json.take(MAX_INDEX).read_to_end(&mut plain))
            .or_bad_input("the gate's index")?;
        serde_json::from_slice(&plain)
            .map(Some)
            .or_bad_input("the gate's index")
    }

    pub fn digest(&self) -> Digest {
        self.evidence.manifest.digest()
    }
}

/// The evidence of one type that is signed as demanded, newest first. Where there is only other evidence, that is an error.
pub(super) fn trusted(opened: &Opened, artifact_type: &str, trust: Trust) -> Result<Vec<Evidence>> {
    let (mut kept, mut refusal) = (Vec::new(), None);
    for evidence in opened.evidence(artifact_type)? {
        match trust(&*opened.source, evidence.manifest.digest()) {
            Ok(()) => kept.push(evidence),
            Err(error) if error.fault == dunnage_store::Fault::Refused => {
                refusal = refusal.or(Some(error))
            }
            Err(error) => return Err(error),
        }
    }
    let what = if artifact_type == media::GATE {
        "the gate"
    } else {
        "the proof"
    };
    match refusal {
        Some(error) if kept.is_empty() => return Err(error.within(what)),
        Some(error) => dunnage_store::progress::note(format!(
            "note: {what} has another edition, which was passed over: {error}"
        )),
        None => {}
    }
    Ok(kept)
}
