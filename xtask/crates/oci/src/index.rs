//! An index of images, one for each platform, together with all that it lists.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use dunnage_store::{Content, Digest, Result, bad_input, refused};
use serde_json::json;

use crate::opened::{MAX_INDEX_DEPTH, put_all};
use crate::{
    Descriptor, Evidence, Image, Index, MAX_DOCUMENT, Manifest, Opened, Platform, Sink, Source,
    canonical_json, media,
};

/// What a name stands for.
#[expect(clippy::large_enum_variant, reason = "a verb opens one or two")]
pub enum Named {
    Image(Opened),
    Index(OpenedIndex),
}

/// An index, as the bytes that its digest is of.
#[derive(Clone, Debug)]
pub struct IndexDocument {
    bytes: Arc<[u8]>,
    media_type: String,
}

#[derive(Clone)]
pub struct OpenedIndex {
    pub document: IndexDocument,
    /// Where the index, its evidence and its attestations are.
    pub source: Arc<dyn Source>,
    /// Every image that an engine could choose from it, once each.
    pub images: Vec<Opened>,
    /// The indexes inside it, each after those that it lists.
    pub(crate) nested: Vec<IndexDocument>,
    /// What it lists that no engine runs.
    pub(crate) attestations: Vec<Manifest>,
    /// What it lists and its place lacks.
    missing: Vec<Descriptor>,
    /// Each image, with a platform that it is listed for.
    labels: Vec<(Digest, Platform)>,
}

impl Named {
    pub fn new(source: Arc<dyn Source>, document: Vec<u8>) -> Result<Self> {
        let Some(index) = Index::if_it_is_one(&document)? else {
            return Opened::new(source, document, None).map(Self::Image);
        };
        let mut opened = OpenedIndex::empty(IndexDocument::new(&document, &index), source);
        opened.add_entries(&index, &mut HashSet::new(), 1)?;
        Ok(Self::Index(opened))
    }

    /// BuildKit wraps even one image in an index, to list its attestations. What is tested and
    /// swapped is then that image.
    pub fn or_only_image(self) -> Self {
        match self {
            Self::Index(mut index) if index.wraps_one_image() => {
                Self::Image(index.images.remove(0))
            }
            other => other,
        }
    }
}

impl IndexDocument {
    fn new(bytes: &[u8], parsed: &Index) -> Self {
        Self {
            bytes: bytes.into(),
            media_type: parsed.media_type().into(),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.bytes)
    }

    pub fn descriptor(&self) -> Descriptor {
        Descriptor::new(&self.media_type, Content::of(&self.bytes))
    }
}

impl OpenedIndex {
    fn empty(document: IndexDocument, source: Arc<dyn Source>) -> Self {
        Self {
            document,
            source,
            images: Vec::new(),
            nested: Vec::new(),
            attestations: Vec::new(),
            missing: Vec::new(),
            labels: Vec::new(),
        }
    }

    /// A new index of images that are in `source`. Its digest depends on theirs alone.
    pub fn of(mut images: Vec<Opened>, source: Arc<dyn Source>) -> Result<Self> {
        images.sort_by(|a, b| a.image.platform().cmp(b.image.platform()));
        let mut platforms = BTreeSet::new();
        let mut entries = Vec::new();
        for Opened { image, .. } in &images {
            if !platforms.insert(image.platform()) {
                let platform = image.platform();
                return Err(bad_input!("two images of one index are for {platform}"));
            }
            let mut entry = image.manifest().descriptor();
            let platform = json!(image.platform());
            entry.other.insert("platform".into(), platform);
            entries.push(entry);
        }

        let index = Index::new(entries);
        let document = IndexDocument::new(&canonical_json(&index), &index);
        Ok(Self {
            images,
            ..Self::empty(document, source)
        })
    }

    fn add_entries(
        &mut self,
        index: &Index,
        seen: &mut HashSet<Digest>,
        depth: usize,
    ) -> Result<()> {
        if depth > MAX_INDEX_DEPTH {
            return Err(bad_input!(
                "indexes are nested more than {MAX_INDEX_DEPTH} deep"
            ));
        }
        let mut attestations = Vec::new();
        for entry in &index.manifests {
            if entry.is_attestation() {
                attestations.push(entry);
                continue;
            }
            self.labels
                .extend(entry.platform().map(|label| (entry.digest, label)));
            if seen.insert(entry.digest) {
                self.add_entry(entry, seen, depth)?;
            }
        }

        // They do not count as `seen`: a manifest that is also listed as an image must be one.
        for entry in attestations {
            match self.source.manifest(entry.digest)? {
                Some(bytes) => self.attestations.push(Manifest::parse(&bytes)?),
                None => self.missing.push(entry.clone()),
            }
        }
        Ok(())
    }

    fn add_entry(
        &mut self,
        entry: &Descriptor,
        seen: &mut HashSet<Digest>,
        depth: usize,
    ) -> Result<()> {
        let Some(bytes) = self.source.manifest(entry.digest)? else {
            self.missing.push(entry.clone());
            return Ok(());
        };
        if let Some(inner) = Index::if_it_is_one(&bytes)? {
            self.add_entries(&inner, seen, depth + 1)?;
            self.nested.push(IndexDocument::new(&bytes, &inner));
            return Ok(());
        }

        let manifest = Manifest::parse(&bytes)?;
        let config_type = manifest.config.media_type.as_str();
        let is_image = matches!(config_type, media::OCI_CONFIG | media::DOCKER_CONFIG);
        if !is_image && entry.platform().is_none() {
            self.attestations.push(manifest);
            return Ok(());
        }
        let config = self.source.read(manifest.config.content(), MAX_DOCUMENT)?;
        self.images.push(Opened {
            image: Image::new(manifest, &config)?,
            source: self.source.clone(),
        });
        Ok(())
    }

    pub fn digest(&self) -> Digest {
        self.document.digest()
    }

    /// The image that an engine of `platform` would pull. The default is this machine's.
    pub fn image_for(&self, platform: Option<&Platform>) -> Result<&Opened> {
        let chosen = Opened::new(self.source.clone(), self.document.bytes().into(), platform)?;
        let digest = chosen.image.digest();
        let mut images = self.images.iter();
        let found = images.find(|opened| opened.image.digest() == digest);
        found.ok_or_else(|| bad_input!("{digest} is listed as an attestation"))
    }

    pub fn wraps_one_image(&self) -> bool {
        self.images.len() == 1 && self.require_sound().is_ok()
    }

    /// Docker saves the index of an image that it pulled, but only the platforms that it has.
    pub fn is_whole(&self) -> bool {
        self.missing.is_empty()
    }

    pub fn require_whole(&self) -> Result<()> {
        let Some(entry) = self.missing.first() else {
            return Ok(());
        };
        let label = entry.platform().map(|platform| format!(" for {platform}"));
        let label = label.unwrap_or_default();
        let error = bad_input!("the index lists {}{label}, which is missing", entry.digest);
        Err(error.hint("--platform takes one of its images"))
    }

    /// Refuses an index whose images do not stand for all that an engine could get from it.
    pub fn require_sound(&self) -> Result<()> {
        self.require_whole()?;
        if self.images.is_empty() {
            return Err(bad_input!("the index lists no image"));
        }
        for Opened { image, .. } in &self.images {
            let own = image.platform().without_variant();
            let labels = self.labels.iter().filter(|(of, _)| *of == image.digest());
            let mut labels = labels.map(|(_, label)| label);
            if let Some(label) = labels.find(|label| label.without_variant() != own) {
                let digest = image.digest();
                return Err(refused!(
                    "the index lists {digest} for {label}, but that image is for {own}"
                ));
            }
        }
        Ok(())
    }

    /// Copies all that it lists, with all evidence. The tag is written last, so it never names
    /// something half there.
    pub fn copy_to(&self, sink: &dyn Sink, tag: Option<&str>) -> Result<()> {
        self.require_whole()?;
        for image in &self.images {
            image.copy_to(sink, None)?;
        }
        put_all(&Vec::from_iter(&self.attestations), &*self.source, sink)?;
        for index in self.nested.iter().chain([&self.document]) {
            sink.put_index(index, None)?;
        }

        let evidence = Evidence::all_about(&*self.source, self.digest())?;
        let evidence = Vec::from_iter(evidence.iter().map(|item| &item.manifest));
        put_all(&evidence, &*self.source, sink)?;
        if tag.is_some() {
            sink.put_index(&self.document, tag)?;
        }
        Ok(())
    }
}
