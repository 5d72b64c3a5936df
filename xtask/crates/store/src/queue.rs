//! Works on several items at once, on threads that mostly wait. Such work would idle rayon's.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::Result;

/// Items are begun in their order, and the results have it too. After a failure, no more are begun.
pub fn map_on_threads<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let work_through_queue = || {
        let mut done = Vec::new();
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(number) else {
                return done;
            };
            let result = work(item);
            if result.is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
            done.push((number, result));
        }
    };

    let mut done = thread::scope(|scope| {
        let others = 1..items.len().min(threads);
        let others: Vec<_> = others.map(|_| scope.spawn(work_through_queue)).collect();
        let mut done = work_through_queue();
        for other in others {
            done.extend(other.join().expect("work on an item does not panic"));
        }
        done
    });
    done.sort_by_key(|(number, _)| *number);
    done.into_iter().map(|(_, result)| result).collect()
}
