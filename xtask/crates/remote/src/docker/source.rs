//! An image in Docker as a [`Source`].
//!
//! Docker keeps neither manifests nor evidence. The store remembers which manifest each image ID
//! was loaded from, or was first read as, and holds the evidence. Layers are always read from
//! Docker itself, through one `docker save`.

use std::sync::{Arc, OnceLock};

use dunnage_oci::place::{Archive, Layout, Local};
use dunnage_oci::{
    BlobReader, Descriptor, Evidence, Image, Layer, Opened, Platform, Reference, Sink, Source,
};
use dunnage_store::{Content, Digest, Result, bad_input, disk};

use super::Engine;

const MANIFEST_OF_ID: &str = "docker-image";

pub(crate) struct Daemon {
    engine: Arc<Engine>,
    local: Local,
    id: String,
    size: u64,
    diff_ids: Vec<String>,
    platform: Option<Platform>,
    saved: OnceLock<Result<Opened>>,
}

impl Daemon {
    pub(crate) fn new(
        engine: Arc<Engine>,
        local: Local,
        name: &str,
        platform: Option<&Platform>,
    ) -> Result<Self> {
        let image = engine.image(name)?.ok_or_else(|| {
            bad_input!("Docker has no such image").hint("`docker images` lists them")
        })?;
        let diff_ids = image
            .root_fs
            .and_then(|root| root.layers)
            .unwrap_or_default();
        Ok(Self {
            engine,
            local,
            id: image.id.unwrap_or_default(),
            size: image.size.unwrap_or(0).unsigned_abs(),
            diff_ids,
            platform: platform.cloned(),
            saved: OnceLock::new(),
        })
    }

    /// Notes that Docker has `opened` as `id`, and keeps its evidence.
    pub(crate) fn remember(local: &Local, id: &str, opened: &Opened) -> Result<()> {
        local.keep_without_layers(opened)?;
        for evidence in Evidence::all_about(&*opened.source, opened.image.digest())? {
            for blob in evidence.manifest.blobs() {
                local.put_blob(blob, &*opened.source)?;
            }
            local.put_manifest(&evidence.manifest, None)?;
        }
        local
            .store()
            .set_record(MANIFEST_OF_ID, id, &opened.image.digest())
    }

    pub(crate) fn manifest_of(local: &Local, id: &str) -> Result<Option<Digest>> {
        local.store().record(MANIFEST_OF_ID, id)
    }

    pub(crate) fn open(self) -> Result<Opened> {
        let image = match self.remembered_image()? {
            Some(image) => image,
            None => {
                let saved = self.saved()?;
                self.local.keep_without_layers(saved)?;
                let store = self.local.store();
                store.set_record(MANIFEST_OF_ID, &self.id, &saved.image.digest())?;
                saved.image.clone()
            }
        };
        Ok(Opened {
            image,
            source: Arc::new(self),
        })
    }

    /// The image that the store knows by this ID, if it is for our platform and can still be read.
    fn remembered_image(&self) -> Result<Option<Image>> {
        let Some(digest) = Self::manifest_of(&self.local, &self.id)? else {
            return Ok(None);
        };
        let Ok(Opened { image, .. }) = self.local.open(&digest.into()) else {
            return Ok(None);
        };

        let can_be_read = |layer: &Layer| {
            self.local.store().has(layer.blob.content())
                || self.local.origin(layer.blob.digest).is_some()
        };
        let is_whole = image.layers().iter().all(can_be_read);
        let fits = self
            .platform
            .as_ref()
            .is_none_or(|wanted| image.platform().serves(wanted));
        Ok((is_whole && fits).then_some(image))
    }

    fn reference(&self) -> Result<Reference> {
        Ok(Reference::Daemon(self.id.parse()?))
    }

    /// What `docker save` gives, which is asked for once.
    fn saved(&self) -> Result<&Opened> {
        let save = || {
            disk::require_space(self.local.store().root(), self.size)?;
            let file = self.local.store().anonymous_file()?;
            self.engine.save(&self.id, &file)?;
            let layout = Layout::in_archive(Archive::new(file)?, self.reference()?)?;
            let document = layout.select(None)?;
            Opened::new(Arc::new(layout), document, self.platform.as_ref())
        };
        self.saved.get_or_init(save).as_ref().map_err(Clone::clone)
    }
}

impl Source for Daemon {
    fn blob(&self, blob: Content) -> Result<BlobReader> {
        let was_left_here = self.local.origins(blob.digest).contains(&self.reference()?);
        if was_left_here && !self.local.store().has(blob) {
            self.saved()?.source.blob(blob)
        } else {
            self.local.blob(blob)
        }
    }

    fn layer(&self, layer: &Layer) -> Result<BlobReader> {
        if !self.diff_ids.contains(&layer.diff_id.0.to_string()) {
            return self.blob(layer.blob.content());
        }
        let saved = self.saved()?;
        let mut layers = saved.image.layers().iter();
        let Some(same) = layers.find(|saved| saved.diff_id == layer.diff_id) else {
            let missing = layer.diff_id.0;
            return Err(bad_input!("Docker saved the image without layer {missing}"));
        };
        saved.source.layer(same)
    }

    fn manifest(&self, digest: Digest) -> Result<Option<Vec<u8>>> {
        self.local.manifest(digest)
    }

    fn referrers(&self, subject: Digest) -> Result<Vec<Descriptor>> {
        self.local.referrers(subject)
    }

    fn origin(&self, blob: Digest) -> Option<Reference> {
        self.local.origin(blob)
    }
}
