//! Remembers the hashes of a project's files, so that a build reads only those that changed.

use std::collections::HashMap;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use dunnage_recipe::Project;
use dunnage_store::disk::{HostFile, Stat};
use dunnage_store::{Digest, Result, Store};

const MEMO: &str = "stat";

pub(super) struct KnownHashes<'a> {
    store: &'a Store,
    memo_key: Digest,
    loaded: SystemTime,
    /// What each file held when it last had that `Stat`.
    by_path: RwLock<HashMap<String, (Stat, Digest)>>,
    has_learnt: AtomicBool,
}

impl<'a> KnownHashes<'a> {
    pub fn load(project: &Project, store: &'a Store) -> Self {
        let memo_key = Digest::of(project.root().as_os_str().as_encoded_bytes());
        Self {
            store,
            memo_key,
            loaded: SystemTime::now(),
            by_path: RwLock::new(store.recall(MEMO, memo_key).unwrap_or_default()),
            has_learnt: false.into(),
        }
    }

    pub fn last_seen(&self, file: &HostFile) -> Option<(Stat, Digest)> {
        let by_path = self.by_path.read().expect("not poisoned");
        by_path.get(&*file.path.to_string_lossy()).copied()
    }

    pub fn learn(&self, file: &HostFile, digest: Digest) {
        let mut by_path = self.by_path.write().expect("not poisoned");
        by_path.insert(file.path.to_string_lossy().into(), (file.stat, digest));
        self.has_learnt.store(true, Ordering::Relaxed);
    }

    pub fn save(&self) -> Result<()> {
        if !self.has_learnt.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        let by_path = self.by_path.read().expect("not poisoned");
        let settled: HashMap<_, _> = by_path
            .iter()
            .filter(|(_, (stat, _))| was_settled(stat, self.loaded))
            .collect();
        self.store.remember(MEMO, self.memo_key, &settled, &[])
    }
}

/// Whether a write after `moment` is sure to change `stat`. Two writes within one tick of the file
/// system's clock have the same time.
pub(crate) fn was_settled(stat: &Stat, moment: SystemTime) -> bool {
    let changed = Duration::from_nanos(stat.changed.max(0) as u64);
    let counts_whole_seconds = changed.subsec_nanos() == 0;
    let tick = if counts_whole_seconds {
        Duration::from_secs(2)
    } else {
        Duration::from_millis(20)
    };
    SystemTime::UNIX_EPOCH + changed + tick < moment
}
