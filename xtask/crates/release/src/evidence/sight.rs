//! All the places in which evidence about an image can be seen, as one [`Source`].

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use dunnage_oci::place::Local;
use dunnage_oci::{BlobReader, Descriptor, Layer, Manifest, Reference, Source, media};
use dunnage_store::{Content, Digest, Result};

#[derive(Clone)]
pub(super) struct Sight {
    /// Where the image is, and then where any other image that the user named is.
    beside: Vec<Arc<Place>>,
    store: Local,
    /// Manifests that travel as blobs of other evidence.
    enclosed: Vec<Manifest>,
    /// Evidence that is not to be listed.
    pub left_out: Vec<Digest>,
}

/// A place whose answers are kept, since each may have cost a request.
struct Place {
    source: Arc<dyn Source>,
    referrers: Mutex<HashMap<Digest, Vec<Descriptor>>>,
    manifests: Mutex<HashMap<Digest, Option<Vec<u8>>>>,
}

impl Sight {
    pub fn new(beside: &Arc<dyn Source>, store: &Local) -> Self {
        Self {
            beside: vec![Place::new(beside)],
            store: store.clone(),
            enclosed: Vec::new(),
            left_out: Vec::new(),
        }
    }

    pub fn add_place(&mut self, source: &Arc<dyn Source>) {
        self.beside.push(Place::new(source));
    }

    /// Brings what `evidence` encloses into sight. Each piece still has to pass the trust check.
    pub fn add_enclosures(&mut self, evidence: &Manifest) -> Result<()> {
        let enclosed = evidence.read_enclosed(self)?;
        self.enclosed.extend(enclosed);
        Ok(())
    }

    /// The image's place and the store, with `more` as if it were attached in the store.
    pub fn attached_only(&self, more: Option<Manifest>) -> Self {
        Self {
            enclosed: Vec::from_iter(more),
            ..self.clone()
        }
    }

    /// Whether the image's own place lists this evidence.
    pub fn is_beside(&self, subject: Digest, evidence: Digest) -> Result<bool> {
        let listed = self.beside[0].referrers(subject)?;
        Ok(listed.iter().any(|entry| entry.digest == evidence))
    }

    /// What a build says of a digest is not taken from the store, which may know of another build.
    fn stored_referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let mut listed = self.store.referrers(subject)?;
        listed.retain(|entry| {
            let artifact_type = entry.artifact_type.as_deref().unwrap_or_default();
            media::OF_A_VERDICT.contains(&artifact_type)
        });
        Ok(listed)
    }

    /// Reads from the first place that can. If none can, the error is that of the image's own.
    fn open(&self, open: impl Fn(&dyn Source) -> Result<BlobReader>) -> Result<BlobReader> {
        open(&*self.beside[0].source).or_else(|error| {
            let others = self.beside[1..].iter().map(|place| &*place.source);
            let mut others = others.chain([&self.store as &dyn Source]);
            others.find_map(|source| open(source).ok()).ok_or(error)
        })
    }
}

impl Source for Sight {
    fn blob(&self, blob: Content) -> Result<BlobReader> {
        self.open(|source| source.blob(blob))
    }

    fn layer(&self, layer: &Layer) -> Result<BlobReader> {
        self.open(|source| source.layer(layer))
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        if let Some(enclosed) = self.enclosed.iter().find(|it| it.digest() == digest) {
            return Ok(Some(enclosed.bytes().into()));
        }
        if let Some(stored) = self.store.manifest(digest)? {
            return Ok(Some(stored));
        }
        for place in &self.beside {
            if let Some(found) = place.manifest(digest)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        let mut all = Vec::new();
        for place in &self.beside {
            all.extend(place.referrers(subject)?);
        }
        all.extend(self.stored_referrers(subject)?);
        let enclosed = self.enclosed.iter().filter(|it| it.is_about(subject));
        all.extend(enclosed.map(Manifest::descriptor));

        let mut seen: HashSet<_> = self.left_out.iter().copied().collect();
        all.retain(|entry| seen.insert(entry.digest));
        Ok(all)
    }

    fn origin(&self, blob: Digest) -> Option<Reference> {
        self.beside[0].source.origin(blob)
    }
}

impl Place {
    fn new(source: &Arc<dyn Source>) -> Arc<Self> {
        Arc::new(Self {
            source: source.clone(),
            referrers: Mutex::default(),
            manifests: Mutex::default(),
        })
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        ask_once(&self.referrers, subject, || self.source.referrers(subject))
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        ask_once(&self.manifests, digest, || self.source.manifest(digest))
    }
}

fn ask_once<T: Clone>(
    answers: &Mutex<HashMap<Digest, T>>,
    about: Digest,
    ask: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let locked = || answers.lock().expect("not poisoned");
    if let Some(known) = locked().get(&about) {
        return Ok(known.clone());
    }
    let answer = ask()?;
    locked().insert(about, answer.clone());
    Ok(answer)
}
