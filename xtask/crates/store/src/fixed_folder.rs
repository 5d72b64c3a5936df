//! Work folders that are filled once and then only read, such as toolchains.
//!
//! They may share files by hard links. Making or removing a link gives a file a new change time, so
//! such a file is hashed again before its folder counts as damaged.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::disk::{self, Stat};
use crate::memo::mark_used;
use crate::{Content, Context, Digest, Result, Store, Tree};

const MEMO: &str = "fixed-folder";

/// What each file held when it had that `Stat`.
type Seen = Tree<(Stat, Content)>;

/// No process empties the folder for as long as this is kept.
pub struct FixedFolder {
    pub path: PathBuf,
    pub tree: Tree,
    _in_use: File,
}

impl Store {
    /// The folder `name`, as `fill` left it. If it is not, it is emptied and filled again.
    pub fn fixed_folder(
        &self,
        name: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<FixedFolder> {
        let _lock = self.lock(name)?;
        let path = self.work_folder(name);
        let key = Digest::of(name);
        let mut in_use = self.lock_file(&format!("use of {name}"))?;

        let before: Option<Seen> = self.recall(MEMO, key);
        let now = match before.as_ref().and_then(|seen| if_intact(&path, seen)) {
            Some(now) => now,
            None => {
                in_use = disk::lock(in_use, name)?;
                disk::remove_folder(&path)?;
                disk::make_folder(&path)?;
                fill(&path)?;
                look_at(&path, &Seen::new())?
            }
        };
        in_use.lock_shared().or_failed(name)?;
        mark_used(&path);
        if before.as_ref() != Some(&now) {
            self.remember(MEMO, key, &now, &[])?;
        }
        let tree = now.map(|(_, content)| *content);
        Ok(FixedFolder {
            path,
            tree,
            _in_use: in_use,
        })
    }
}

/// What `folder` holds now, if a program could not tell that from what it held `before`.
fn if_intact(folder: &Path, before: &Seen) -> Option<Seen> {
    let now = look_at(folder, before).ok()?;
    let visible = |(stat, content): &(Stat, Content)| (stat.modified, *content);
    (now.map(visible) == before.map(visible)).then_some(now)
}

/// Hashes the files whose `Stat` is not what it was `before`.
fn look_at(folder: &Path, before: &Seen) -> Result<Seen> {
    disk::walk(folder, &|_| true)?.par_try_map(|name, file| {
        match before.get(name).and_then(|entry| entry.as_file()) {
            Some(seen) if seen.0 == file.stat => Ok(*seen),
            _ => Ok((file.stat, file.hash_unwatched()?)),
        }
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_damaged_folder_is_not_emptied_under_its_user() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let fill = |at: &Path| disk::replace(&at.join("cc"), b"right");
        let in_use = store.fixed_folder("tools", fill).unwrap();
        let stray = in_use.path.join("stray");
        fs::write(&stray, "").unwrap();

        std::thread::scope(|scope| {
            scope.spawn(|| store.fixed_folder("tools", fill).unwrap());
            std::thread::sleep(std::time::Duration::from_millis(200));
            assert!(stray.exists());
            drop(in_use);
        });
        assert!(!stray.exists());
    }

    #[test]
    fn a_new_link_is_no_damage_and_an_edit_that_hides_its_time_is() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let was_filled = || {
            let mut was_filled = false;
            let fixed = store.fixed_folder("tools", |at| {
                was_filled = true;
                disk::replace(&at.join("cc"), b"right")
            });
            assert_eq!(fs::read(fixed.unwrap().path.join("cc")).unwrap(), b"right");
            was_filled
        };
        assert!(was_filled());

        let link = folder.path().join("link");
        fs::hard_link(store.work_folder("tools").join("cc"), &link).unwrap();
        assert!(!was_filled());

        // The file system's clock must move on, for the change time to differ.
        std::thread::sleep(std::time::Duration::from_millis(20));
        let time = fs::metadata(&link).unwrap().modified().unwrap();
        fs::write(&link, "wrong").unwrap();
        File::open(&link).unwrap().set_modified(time).unwrap();
        assert!(was_filled());

        fs::write(store.work_folder("tools").join("more"), "").unwrap();
        assert!(was_filled());
    }
}
