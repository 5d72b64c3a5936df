//! What each layer of a gated image holds, down to its symbols, so that a swap need not read it.

use std::io::Read;

use dunnage_assemble::LayerChanges;
use dunnage_inspect::Scanner;
use dunnage_oci::{Descriptor, Source};
use dunnage_store::{Content, Context, FileScanner, Result, Store};
use serde::{Deserialize, Serialize};

const MEDIA_TYPE: &str = "application/vnd.dunnage.index.v1+json+zstd";
const MAX_SIZE: u64 = 1 << 30;
const NAME: &str = "the gate's index";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LayerIndex {
    scanner: String,
    blob: Content,
}

impl LayerIndex {
    pub fn store(changes: &[LayerChanges], store: &Store) -> Result<Self> {
        let json = serde_json::to_vec(changes).or_failed(NAME)?;
        let packed = zstd::encode_all(&*json, zstd::DEFAULT_COMPRESSION_LEVEL).or_failed(NAME)?;
        Ok(Self {
            scanner: Scanner::VERSION.into(),
            blob: store.put(&packed)?,
        })
    }

    pub fn descriptor(&self) -> Descriptor {
        Descriptor::new(MEDIA_TYPE, self.blob)
    }

    /// `None` if another version of the scanner made it.
    pub fn read(&self, source: &dyn Source) -> Result<Option<Vec<LayerChanges>>> {
        if self.scanner != Scanner::VERSION {
            return Ok(None);
        }
        let packed = source.read(self.blob, MAX_SIZE)?;
        let mut json = Vec::new();
        zstd::Decoder::new(&*packed)
            .and_then(|decoder| decoder.take(MAX_SIZE).read_to_end(&mut json))
            .or_bad_input(NAME)?;
        serde_json::from_slice(&json).map(Some).or_bad_input(NAME)
    }
}
