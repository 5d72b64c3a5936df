//! Makes sure that a source really holds a layer which the store knows from elsewhere.

use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use dunnage_store::{Context, Digest, Result, Store, disk, progress};

use crate::{Layer, Source};

/// The kind of memo that says that a file in a certain state held a certain blob.
const MEMO_KIND: &str = "intact";

/// A layer in a file of the user's, which anything may have changed or removed.
pub struct LooseFile {
    pub stat: disk::Stat,
    /// Where in the file the layer begins.
    pub offset: u64,
}

impl LooseFile {
    /// `None` if the file changed so lately that another change could leave the same times.
    fn memo_key(&self, layer: &Layer) -> Option<Digest> {
        let changed = Duration::from_nanos(self.stat.changed.try_into().ok()?);
        // Some file systems keep whole or even seconds. The rest follow the kernel's tick.
        let tick = match changed.subsec_nanos() {
            0 => Duration::from_secs(2),
            _ => Duration::from_millis(20),
        };
        let is_settled = UNIX_EPOCH + changed + tick < SystemTime::now();
        is_settled.then(|| Digest::of_value(&(layer.blob.content(), self.stat, self.offset)))
    }
}

/// Fails if `source` lacks the layer, or is a layout or archive that holds other bytes for it.
/// Those are hashed once for each state of their file.
pub fn require_intact(source: &dyn Source, layer: &Layer, store: &Store) -> Result<()> {
    let Some(file) = source.loose_file(layer)? else {
        return source.require_layer(layer);
    };
    let key = file.memo_key(layer);
    if key.is_some_and(|key| store.recall::<()>(MEMO_KIND, key).is_some()) {
        return Ok(());
    }
    noting_intact(source, layer, store, || {
        let subject = format!("layer {}", layer.blob.digest.short());
        let bar = progress::bytes(&format!("hashing {subject}"), layer.blob.size);
        disk::copy(bar.wrap_read(source.layer(layer)?), io::sink()).or_bad_input(&subject)
    })
}

/// Runs `read`, which must read the whole layer, and spares [`require_intact`] from doing so again.
pub(super) fn noting_intact<T>(
    source: &dyn Source,
    layer: &Layer,
    store: &Store,
    read: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // The state is taken first, so that a change during the read makes the memo useless.
    let key = source
        .loose_file(layer)?
        .and_then(|file| file.memo_key(layer));
    let result = read()?;
    if let Some(key) = key {
        store.remember(MEMO_KIND, key, &(), &[])?;
    }
    Ok(result)
}
