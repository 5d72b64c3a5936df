//! Layers: each is written or read in one streamed pass that also hashes and scans every file.

mod ahead;
mod blocks;
mod compression;
mod deflated;
mod entries;
mod flatten;
mod header;
mod intact;
mod read;
mod refusals;
mod split;
mod unpack;
mod write;

use dunnage_store::{Digest, Entry, FileScanner, Result, Scanned, Store};
use serde::{Deserialize, Serialize};

pub(crate) use ahead::decompress_ahead;
pub use compression::{Compression, decompress};
pub use deflated::Deflated;
pub(crate) use entries::padding;
pub use flatten::{apply, flatten};
pub use intact::{LooseFile, require_intact};
pub use read::{TarFile, read_and_copy};
pub use refusals::{Refusal, refusals};
pub use split::split;
pub use unpack::{store_files, unpack};
pub use write::{FileData, tar_size, write, write_changes};

use crate::{Cache, Layer, Source};

/// What a layer does, path by path, in the order of its tar.
pub type Changes<Facts> = Vec<(String, Change<Scanned<Facts>>)>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Change<F> {
    Put(Entry<F>),
    /// A hard link to this path.
    Alias(String),
    /// A whiteout: what the lower layers have at the path goes.
    Remove,
    /// An opaque whiteout: what the lower layers have inside the folder goes.
    Empty,
}

impl<F> Change<F> {
    /// The same change, with something else known of its file.
    pub fn try_map<G, E>(&self, convert: impl FnOnce(&F) -> Result<G, E>) -> Result<Change<G>, E> {
        Ok(match self {
            Self::Put(entry) => Change::Put(entry.try_map(convert)?),
            Self::Alias(target) => Change::Alias(target.clone()),
            Self::Remove => Change::Remove,
            Self::Empty => Change::Empty,
        })
    }
}

/// The kind of memo that holds a layer's [`Changes`].
const MEMO_KIND: &str = "layer";

/// Both digests are in the key, since an image may pair them wrongly.
fn memo_key<S: FileScanner>(layer: &Layer) -> Digest {
    Digest::of_value(&(S::VERSION, layer.blob.digest, layer.diff_id))
}

pub fn remember<S: FileScanner>(
    store: &Store,
    layer: &Layer,
    changes: &Changes<S::Facts>,
) -> Result<()> {
    store.remember(MEMO_KIND, memo_key::<S>(layer), changes, &[])
}

/// What a layer does to the file system. It is read unless that is known already, and even then a
/// layout or archive must hold it.
pub fn changes<S: FileScanner>(
    source: &dyn Source,
    layer: &Layer,
    cache: Cache,
) -> Result<Changes<S::Facts>> {
    let Cache::Use(store) = cache else {
        return read::read::<S>(source, layer);
    };
    if let Some(known) = store.recall(MEMO_KIND, memo_key::<S>(layer)) {
        require_intact(source, layer, store)?;
        return Ok(known);
    }
    let changes = intact::noting_intact(source, layer, store, || read::read::<S>(source, layer))?;
    remember::<S>(store, layer, &changes)?;
    Ok(changes)
}
