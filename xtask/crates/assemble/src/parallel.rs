//! Works on several layers at once.

use dunnage_store::{Result, map_on_threads};

/// One layer is read by one thread, which cannot keep many cores busy. Each takes up to 100 MB.
const LAYERS_AT_ONCE: usize = 3;

/// The results are in the order of `layers`. After a failure, no more are begun.
pub(crate) fn for_each_layer<T: Sync, R: Send>(
    layers: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    map_on_threads(layers, LAYERS_AT_ONCE, work)
}
