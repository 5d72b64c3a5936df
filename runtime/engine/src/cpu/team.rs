//! Keeps a pool's threads awake during a forward pass.
//!
//! A pass has hundreds of parallel loops of a few microseconds each. An idle thread of rayon's soon
//! goes to sleep, and waking it can take longer than such a loop.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use rayon::{ThreadPool, Yield};

/// Runs `work` on one of the pool's threads, while the others keep looking for its tasks.
pub(super) fn run_awake(pool: &ThreadPool, work: impl FnOnce() + Send) {
    let work = Mutex::new(Some(work));
    let arrived = AtomicUsize::new(0);
    let is_done = AtomicBool::new(false);

    pool.broadcast(|context| {
        // The last to arrive leads. If work began sooner, a thread could take up this closure in the
        // middle of a task, and never return to that task.
        let leads = arrived.fetch_add(1, Relaxed) + 1 == context.num_threads();
        if leads {
            let _done = SetOnDrop(&is_done);
            let work = work.lock().expect("only the leader locks it").take();
            return work.expect("there is one leader")();
        }

        while !is_done.load(Relaxed) {
            if rayon::yield_now() == Some(Yield::Idle) {
                // There may be more threads than free processors.
                thread::yield_now();
            }
        }
    });
}

/// Releases the other threads even after a panic.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
