//! Mirrors the folders that a command may write: to a builder, and back.
//!
//! Each file travels under a digest of its bytes, mode and time. So BuildKit fetches exactly the
//! files that it lacks, and cannot take an edit that keeps the size and the time for no edit. Two
//! small archives tell `run.sh` where each file belongs.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Context, Digest, Kind, Result, path};
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

use super::contexts::{NamedContext, name_of};
use crate::extract;

/// Where the builder mounts each context of files, under its name.
pub(super) const MOUNTS: &str = "/dunnage/files";

/// Lays out the step's `own` folder for sending, and the `caches` of files named by digest, to which
/// other steps may be adding. The contexts go into `scratch`, and the archives into `job`.
pub(super) fn send(
    own: &Path,
    caches: &[PathBuf],
    scratch: &Path,
    job: &Path,
) -> Result<Vec<NamedContext>> {
    let mut files = Archive::create(&job.join("files.tgz"))?;
    let mut others = Archive::create(&job.join("others.tgz"))?;
    let mut contexts = BTreeSet::new();

    for folder in caches.iter().map(PathBuf::as_path).chain([own]) {
        let is_whole = |name: &str| folder == own || Digest::from_hex(&name[1..]).is_ok();
        let tree = disk::walk(folder, &is_whole)?;
        let hashed =
            tree.par_try_map(|_, file| file.hash_unwatched().map(|hash| (file.clone(), hash)))?;
        others.add(folder, None)?;
        for (name, entry) in hashed.iter() {
            let at = disk::host_path(folder, name);
            match &entry.kind {
                Kind::File((file, content)) => {
                    let context = context_of(folder, name);
                    let id = Digest::of_value(&(content, entry.mode, file.stat.modified)).hex();
                    stage(file, &scratch.join(&context), &id)?;
                    files.add(&at, Some(format!("{MOUNTS}/{context}/{id}").into()))?;
                    contexts.insert(context);
                }
                Kind::Link(_) => {
                    let target = fs::read_link(&at).or_failed(at.display())?;
                    others.add(&at, Some(target))?;
                }
                Kind::Folder => others.add(&at, None)?,
                Kind::Special(_) => {}
            }
        }
    }
    files.finish()?;
    others.finish()?;

    let in_scratch = |name: String| NamedContext {
        folder: scratch.join(&name),
        name,
    };
    Ok(contexts.into_iter().map(in_scratch).collect())
}

/// A builder keeps the files that a context last held. Each used step has a context of its own, which
/// serves all the steps that use it.
fn context_of(folder: &Path, name: &str) -> String {
    let used = path::strip(name, "/deps").and_then(|inside| path::names(inside).next());
    let owner = used.map_or_else(|| name_of(folder), str::to_owned);
    format!("files-{}", Digest::of(owner).short())
}

fn stage(file: &HostFile, context: &Path, id: &str) -> Result<()> {
    let staged = context.join(id);
    if staged.exists() {
        return Ok(());
    }
    disk::make_folder(context)?;
    disk::link_or_copy(&file.path, &staged).or_failed(staged.display())
}

/// A tar of folders and links, by their absolute paths.
struct Archive(tar::Builder<GzEncoder<BufWriter<File>>>);

impl Archive {
    fn create(at: &Path) -> Result<Self> {
        let file = BufWriter::new(File::create(at).or_failed(at.display())?);
        let compressed = GzEncoder::new(file, Compression::fast());
        Ok(Self(tar::Builder::new(compressed)))
    }

    /// Adds a link to `target`, or else a folder, with the mode and time that `at` has.
    fn add(&mut self, at: &Path, target: Option<PathBuf>) -> Result<()> {
        let metadata = fs::symlink_metadata(at).or_failed(at.display())?;
        let mut header = Header::new_gnu();
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().max(0) as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);

        let name = at.strip_prefix("/").unwrap_or(at);
        let added = match target {
            Some(target) => {
                header.set_entry_type(EntryType::Symlink);
                // `append_link` takes a target of any length, but tidies a short one.
                match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
                    Ok(()) => self.0.append_data(&mut header, name, io::empty()),
                    Err(_) => self.0.append_link(&mut header, name, target),
                }
            }
            None => {
                header.set_entry_type(EntryType::Directory);
                self.0.append_data(&mut header, name, io::empty())
            }
        };
        added.or_failed(at.display())
    }

    fn finish(self) -> Result<()> {
        let finished = self.0.into_inner().and_then(GzEncoder::finish);
        let flushed = finished.and_then(|mut file| file.flush());
        flushed.or_failed("cannot write what a builder is sent")
    }
}

/// Does to `folders` what the command did to them, as `run.sh` wrote it into `result`. Whatever that
/// holds, nothing outside them is touched.
pub(super) fn receive(folders: &[&Path], result: &Path) -> Result<()> {
    let changed = result.join("changed");
    let archive = File::open(result.join("changed.tar")).or_failed("the builder's result")?;
    extract::archive(archive, &changed, &|_| true)?;
    let changed = disk::walk(&changed, &|_| true)?;

    let gone = fs::read(result.join("gone")).or_failed("the builder's result")?;
    let gone: HashSet<_> = gone
        .split(|byte| *byte == 0)
        .map(path::from_bytes)
        .collect();

    let mut ways_to_gone: HashSet<_> = gone.iter().map(String::as_str).collect();
    ways_to_gone.extend(gone.iter().flat_map(|name| path::ancestors(name)));

    for folder in folders {
        let root = name_of(folder);
        let may_be_gone = |name: &str| ways_to_gone.contains(&*path::join(&root, name));
        for (name, _) in disk::walk(folder, &may_be_gone)? {
            if gone.contains(&path::join(&root, &name)) {
                remove(&disk::host_path(folder, &name))?;
            }
        }
        // Each folder comes before what is in it, so no link is ever followed.
        for (name, entry) in changed.iter() {
            let Some(inside) = path::strip(name, &root).filter(|it| !it.is_empty()) else {
                continue;
            };
            let at = disk::host_path(folder, inside);
            if !entry.is_folder() {
                let new = disk::host_path(&result.join("changed"), name);
                fs::rename(new, &at).or_failed(at.display())?;
            } else if !is_folder(&at) {
                remove(&at)?;
                disk::make_folder(&at)?;
            }
        }
    }
    Ok(())
}

/// A link to a folder is none.
fn is_folder(at: &Path) -> bool {
    at.symlink_metadata().is_ok_and(|found| found.is_dir())
}

fn remove(at: &Path) -> Result<()> {
    if is_folder(at) {
        return disk::remove_folder(at);
    }
    match fs::remove_file(at) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.or_failed(at.display()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_result_changes_nothing_outside_the_folders_that_come_back() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name: &str| scratch.path().join(name);
        for name in ["out/old", "mine/notes", "new"] {
            disk::replace(&at(name), name.as_bytes()).unwrap();
        }
        symlink(at("mine"), at("out/link")).unwrap();

        let gone = ["out/old", "mine/notes", "out/link/notes"].map(|name| name_of(&at(name)));
        disk::replace(&at("result/gone"), gone.join("\0").as_bytes()).unwrap();
        let mut changed = tar::Builder::new(File::create(at("result/changed.tar")).unwrap());
        for name in ["mine/notes", "out/link/notes"] {
            let name = &name_of(&at(name))[1..];
            changed.append_path_with_name(at("new"), name).unwrap();
        }
        changed.finish().unwrap();

        receive(&[&at("out")], &at("result")).unwrap();
        assert_eq!(fs::read(at("mine/notes")).unwrap(), b"mine/notes");
        assert_eq!(fs::read(at("out/link/notes")).unwrap(), b"new");
        assert!(!at("out/old").exists());
    }
}
