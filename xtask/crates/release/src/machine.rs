//! What a verb can reach from this machine.

use std::sync::Arc;

use dunnage_oci::place::Local;
use dunnage_oci::{BlobReader, Opened, Platform, Reference};
use dunnage_remote::registry::Registries;
use dunnage_remote::{Places, http};
use dunnage_steps::{BuildContext, Fetcher};
use dunnage_store::{Content, Result, Store, progress};

use crate::{History, Trust};

/// The store, the container engine and the network.
pub struct Machine {
    pub places: Arc<Places>,
    /// The image of a multi-platform index that is wanted.
    pub platform: Option<Platform>,
    /// Replaces the address of conda's channels.
    pub conda_mirror: Option<String>,
}

impl Machine {
    pub fn new(store: Store, registries: Registries, platform: Option<Platform>) -> Self {
        Self {
            places: Places::new(store, registries, platform.clone()),
            platform,
            conda_mirror: None,
        }
    }

    pub fn local(&self) -> &Local {
        self.places.local()
    }

    pub fn store(&self) -> &Store {
        self.local().store()
    }

    /// What a verb knows of an image: its history, also in the places that it is about to be sent to.
    /// The store keeps any failure that this comes across.
    pub(crate) fn history(
        &self,
        image: &Opened,
        base: Option<&Opened>,
        destinations: &[Reference],
        trust: &Trust,
    ) -> Result<History> {
        let holds_evidence =
            |to: &&Reference| matches!(to, Reference::Registry(_) | Reference::Layout(..));
        let destinations = destinations.iter().filter(holds_evidence);
        let elsewhere: Vec<_> = destinations
            .filter_map(|to| self.places.source(to).ok())
            .collect();

        let gather =
            |elsewhere| History::gather_widely(image, base, elsewhere, self.local(), trust);
        let history = match gather(&elsewhere) {
            // A registry may refuse to be read until something has been pushed to it.
            Err(_) if !elsewhere.is_empty() => gather(&[])?,
            gathered => gathered?,
        };
        if let Err(error) = history.remember_failures(self.local()) {
            progress::note(format!(
                "note: the store cannot keep a failed gate: {error}"
            ));
        }
        Ok(history)
    }

    /// For a build with no shared cache.
    pub fn build_context(&self) -> BuildContext<'_> {
        BuildContext {
            local: self.local(),
            fetcher: self,
            conda_mirror: self.conda_mirror.as_deref(),
            cache_from: &[],
            cache_to: &[],
            builders: None,
        }
    }
}

impl Fetcher for Machine {
    fn download(&self, url: &str, expected: Option<Content>, label: &str) -> Result<BlobReader> {
        http::download(url, expected, label)
    }

    fn open(&self, reference: &Reference, platform: Option<&Platform>) -> Result<Opened> {
        self.places
            .open_for(reference, platform.or(self.platform.as_ref()))
    }
}
