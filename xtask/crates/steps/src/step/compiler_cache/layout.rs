//! Where a step's folders are. dunnage writes this beside the launcher, so that a script that changes
//! its variables cannot mislead the cache.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use dunnage_store::{Context, Digest, Result, disk};
use serde::{Deserialize, Serialize};

use super::{LAUNCHER, depfile};

/// What stands for each of the two folders that differ between machines. No argument, variable or
/// path can hold a NUL.
pub(super) const WORK: &str = "\0work";
const TOOLCHAIN: &str = "\0toolchain";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Layout {
    pub work: PathBuf,
    pub toolchain: PathBuf,
    pub host_paths: Vec<PathBuf>,
    pub entries: PathBuf,
    /// What dunnage put in the step's `bin`. The script can write there too.
    pub wrappers: BTreeMap<PathBuf, Digest>,
}

impl Layout {
    pub fn beside(launcher: &Path) -> Result<Self> {
        let file = launcher.with_extension("json");
        let json = fs::read(&file).or_failed(file.display())?;
        serde_json::from_slice(&json).or_failed(file.display())
    }

    pub fn write(&self) -> Result<()> {
        let json = serde_json::to_vec(self).or_failed(self.work.display())?;
        disk::replace(&self.launcher().with_extension("json"), &json)
    }

    pub fn launcher(&self) -> PathBuf {
        self.work.join("bin").join(LAUNCHER)
    }

    pub fn journal(&self) -> PathBuf {
        self.work.join("tmp").join(LAUNCHER).with_extension("log")
    }

    pub fn is_in_bin(&self, program: &Path) -> bool {
        program.parent() == Some(&self.work.join("bin"))
    }

    pub fn is_wrapper(&self, program: &Path) -> bool {
        self.wrapper_at(program).is_some()
    }

    pub fn is_pinned(&self, at: &Path) -> bool {
        self.pin_of(at).is_some()
    }

    /// With the cache's scope, this fixes what is at the path. The path itself would not, since it may
    /// lead through a link that the script made.
    pub fn pin_of(&self, at: &Path) -> Option<String> {
        let real = at.canonicalize().ok()?;
        let mut folders = self.host_paths.iter().chain([&self.toolchain]);
        match folders.any(|folder| real.starts_with(folder)) {
            true => Some(self.portable(&real.to_string_lossy())),
            false => Some(self.wrapper_at(&real)?.to_string()),
        }
    }

    /// The digest of the wrapper that `at` leads to, unless the script has changed it.
    fn wrapper_at(&self, at: &Path) -> Option<Digest> {
        let real = at.canonicalize().ok()?;
        let written = *self.wrappers.get(&real)?;
        (Digest::of(fs::read(real).ok()?) == written).then_some(written)
    }

    /// `text` as it would be on any machine.
    pub fn portable(&self, text: &str) -> String {
        text.replace(&*self.work.to_string_lossy(), WORK)
            .replace(&*self.toolchain.to_string_lossy(), TOOLCHAIN)
    }

    /// The reverse of [`Layout::portable`].
    pub fn local(&self, text: &str) -> String {
        text.replace(WORK, &self.work.to_string_lossy())
            .replace(TOOLCHAIN, &self.toolchain.to_string_lossy())
    }

    /// In a depfile, the two folders are escaped.
    pub fn for_depfiles(&self) -> Self {
        let escaped = |folder: &Path| depfile::escape(&folder.to_string_lossy()).into();
        Self {
            work: escaped(&self.work),
            toolchain: escaped(&self.toolchain),
            ..self.clone()
        }
    }

    pub fn is_named_in(&self, bytes: &[u8]) -> bool {
        [&self.work, &self.toolchain].into_iter().any(|folder| {
            memchr::memmem::find(bytes, folder.as_os_str().as_encoded_bytes()).is_some()
        })
    }
}
