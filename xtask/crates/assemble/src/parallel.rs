//! Works on several layers at once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use dunnage_store::Result;

/// One layer is read by one thread, which cannot keep many cores busy. Each takes up to 100 MB.
const LAYERS_AT_ONCE: usize = 3;

/// The results are in the order of `layers`. After a failure, no more are begun.
///
/// The threads are not rayon's, since each mostly waits for the threads that compress or hash.
pub(crate) fn for_each_layer<T: Sync, R: Send>(
    layers: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let work_through_queue = || {
        let mut done = Vec::new();
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let Some(layer) = layers.get(number) else {
                return done;
            };
            let result = work(layer);
            if result.is_err() {
                next.store(layers.len(), Ordering::Relaxed);
            }
            done.push((number, result));
        }
    };

    let mut done = thread::scope(|scope| {
        let others = 1..layers.len().min(LAYERS_AT_ONCE);
        let others: Vec<_> = others.map(|_| scope.spawn(work_through_queue)).collect();
        let mut done = work_through_queue();
        for other in others {
            done.extend(other.join().expect("work on a layer does not panic"));
        }
        done
    });
    done.sort_by_key(|(number, _)| *number);
    done.into_iter().map(|(_, result)| result).collect()
}
