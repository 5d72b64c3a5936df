//! An image together with the place that has its blobs.

use std::collections::BTreeSet;
use std::sync::Arc;

use dunnage_store::{
    Content, Context, Digest, FileScanner, Result, Scanned, Store, Tree, bad_input,
};
use rayon::prelude::*;

use crate::layer::{self, Changes};
use crate::{Evidence, Image, Index, MAX_DOCUMENT, Manifest, Platform, Sink, Source};

/// Real tools nest indexes two deep at most.
pub(crate) const MAX_INDEX_DEPTH: usize = 4;

#[derive(Clone)]
pub struct Opened {
    pub image: Image,
    pub source: Arc<dyn Source>,
}

/// Whether what was learnt of a layer before may be believed.
#[derive(Clone, Copy)]
pub enum Cache<'a> {
    Use(&'a Store),
    Distrust,
}

impl Opened {
    /// Opens the image that `document` is or, if it is an index, the one for `platform` in it.
    pub fn new(
        source: Arc<dyn Source>,
        mut document: Vec<u8>,
        platform: Option<&Platform>,
    ) -> Result<Self> {
        for _ in 0..MAX_INDEX_DEPTH {
            let Some(index) = Index::if_it_is_one(&document)? else {
                break;
            };
            let digest = index.select(platform)?.digest;
            document = source
                .manifest(digest)?
                .ok_or_else(|| bad_input!("manifest {digest} of the index is missing"))?;
        }

        let manifest = Manifest::parse(&document)?;
        let config = source.read(manifest.config.content(), MAX_DOCUMENT)?;
        let image = Image::new(manifest, &config)?;
        let opened = Self { image, source };
        if let Some(wanted) = platform {
            opened.require_platform(wanted)?;
        }
        Ok(opened)
    }

    pub fn require_platform(&self, wanted: &Platform) -> Result<()> {
        let own = self.image.platform();
        match own.serves(wanted) {
            true => Ok(()),
            false => Err(bad_input!("the image is for {own}, not {wanted}")),
        }
    }

    /// What each layer does, lowest first.
    pub fn all_changes<S: FileScanner>(&self, cache: Cache) -> Result<Vec<Changes<S::Facts>>> {
        self.image
            .layers()
            .par_iter()
            .map(|layer| layer::changes::<S>(&*self.source, layer, cache))
            .collect()
    }

    /// The file system that a container sees.
    pub fn tree<S: FileScanner>(&self, cache: Cache) -> Result<Tree<Scanned<S::Facts>>> {
        layer::flatten(&self.all_changes::<S>(cache)?)
    }

    pub fn evidence(&self, artifact_type: &str) -> Result<Vec<Evidence>> {
        Evidence::find(&*self.source, self.image.digest(), artifact_type)
    }

    /// Copies the image with all its evidence. The tag is written last, so it never names something
    /// half there.
    pub fn copy_to(&self, sink: &dyn Sink, tag: Option<&str>) -> Result<()> {
        let evidence = Evidence::all_about(&*self.source, self.image.digest())?;
        let mut manifests = vec![self.image.manifest()];
        manifests.extend(evidence.iter().map(|item| &item.manifest));
        put_all(&manifests, &*self.source, sink)?;
        if tag.is_some() {
            sink.put_manifest(self.image.manifest(), tag)?;
        }
        Ok(())
    }

    /// Another image in the same place.
    pub fn sibling(source: Arc<dyn Source>, digest: Digest) -> Result<Option<Self>> {
        let Some(manifest) = source.manifest(digest)? else {
            return Ok(None);
        };
        Self::new(source, manifest, None).map(Some)
    }
}

/// Copies the blobs of some manifests, and then the manifests in order.
pub(crate) fn put_all(manifests: &[&Manifest], from: &dyn Source, sink: &dyn Sink) -> Result<()> {
    let blobs: BTreeSet<Content> = manifests
        .iter()
        .flat_map(|manifest| manifest.blobs())
        .collect();
    let largest_first: Vec<_> = blobs.into_iter().rev().collect();
    in_parallel(&largest_first, |blob| sink.put_blob(*blob, from))?;
    sink.put_manifests(manifests)
}

/// Runs `transfer` on several items at once. Transfers wait on a network or a disk, so their number
/// does not follow the cores.
pub fn in_parallel<T: Sync>(items: &[T], transfer: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    const TRANSFERS: usize = 4;
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(TRANSFERS)
        .build()
        .or_failed("cannot start threads")?;
    pool.install(|| items.iter().par_bridge().try_for_each(&transfer))
}
