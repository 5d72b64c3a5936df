//! Gets the files of wheels into the store. A wheel itself is kept only if a layer can use its
//! deflate streams.

use std::cmp::Reverse;
use std::fs::File;
use std::io::Read;
use std::num::NonZero;
use std::path::PathBuf;
use std::thread;

use dunnage_oci::layer::Deflated;
use dunnage_store::{BlobWriter, Context, Digest, Result, Store, Tree, damaged, disk};
use dunnage_store::{map_on_threads, progress, text};

use super::netrc;
use super::tags::WheelName;
use super::unzip::{self, Unzipped};
use crate::BuildContext;
use crate::step::BEHAVIOUR;

const MEMO: &str = "wheel";
const DOWNLOADS_AT_ONCE: usize = 6;
/// Larger downloads are announced, since there may be no terminal to show their progress.
const QUIET_DOWNLOAD_SIZE: u64 = 10_000_000;
/// For a wheel whose size the lock does not give.
const MAX_DOWNLOAD_SIZE: u64 = 20_000_000_000;

pub(super) struct Wheel {
    pub name: WheelName,
    pub origin: Origin,
    pub size: Option<u64>,
    /// It must have one of these. Only a file that is an input of the step may have none.
    pub accepted: Vec<Digest>,
}

pub(super) enum Origin {
    Url(String),
    File(PathBuf),
}

pub(super) struct Unpacked {
    pub name: WheelName,
    pub sha256: Digest,
    /// By their paths in the wheel.
    pub files: Tree,
    pub deflated: Vec<Deflated>,
}

/// The result is in the order of the packages' names.
pub(super) fn unpack_all(context: BuildContext, mut wheels: Vec<Wheel>) -> Result<Vec<Unpacked>> {
    // The largest is taken first, or it would finish long after the rest.
    wheels.sort_by_key(|wheel| Reverse(wheel.size));

    // These threads wait for the network, and leave the unzipping to rayon's.
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let threads = cores.clamp(DOWNLOADS_AT_ONCE, 2 * DOWNLOADS_AT_ONCE);
    let mut all = map_on_threads(&wheels, threads, |wheel| wheel.unpack(context))?;
    all.sort_by(|a, b| a.name.package.cmp(&b.name.package));
    Ok(all)
}

impl Wheel {
    fn unpack(&self, context: BuildContext) -> Result<Unpacked> {
        let files = self.files(context);
        let (sha256, unzipped) = files.map_err(|error| error.within(&self.name.file))?;
        Ok(Unpacked {
            name: self.name.clone(),
            sha256,
            files: unzipped.files,
            deflated: unzipped.deflated,
        })
    }

    /// With the wheel's sha256.
    fn files(&self, context: BuildContext) -> Result<(Digest, Unzipped)> {
        let store = context.store();
        if let Some(known) = self.accepted.iter().find_map(|it| self.recall(store, *it)) {
            return Ok(known);
        }

        let mut archive = store.blob_writer()?;
        match &self.origin {
            Origin::Url(url) => self.download(context, url, &mut archive)?,
            Origin::File(at) => {
                let file = File::open(at).or_failed(at.display())?;
                disk::copy(file, &mut archive).or_failed(at.display())?;
            }
        }
        let content = archive.content();
        let sha256 = content.digest;
        if !self.accepted.is_empty() && !self.accepted.contains(&sha256) {
            let error = damaged!("digest mismatch: it is {sha256}, which the lock does not list");
            return Err(error.hint("nothing was kept; find out why before you lock again"));
        }
        if let Some(known) = self.recall(store, sha256) {
            return Ok(known);
        }

        let unzipped = unzip::into_store(store, archive.as_file(), content)?;
        let mut blobs: Vec<_> = unzipped.files.files().map(|(_, file)| *file).collect();
        if !unzipped.deflated.is_empty() {
            blobs.push(archive.finish()?);
        }
        store.remember(MEMO, self.key(sha256), &unzipped, &blobs)?;
        Ok((sha256, unzipped))
    }

    fn recall(&self, store: &Store, sha256: Digest) -> Option<(Digest, Unzipped)> {
        Some((sha256, store.recall(MEMO, self.key(sha256))?))
    }

    /// The name is in it since a requirements file also accepts the hashes of other platforms.
    fn key(&self, sha256: Digest) -> Digest {
        Digest::of_value(&(BEHAVIOUR, &self.name.file, sha256))
    }

    fn download(&self, context: BuildContext, url: &str, archive: &mut BlobWriter) -> Result<()> {
        let store = context.store();
        let name = &self.name.file;
        let size = self.size.unwrap_or(0);
        disk::require_space(store.root(), size)?;
        if size > QUIET_DOWNLOAD_SIZE {
            progress::note(format!("fetching {name} ({})", text::bytes(size)));
        }

        let url = netrc::with_login(url);
        // No hash is given, since `archive` takes it anyway.
        let stream = context.fetcher.download(&url, None, "download")?;
        let limit = self.size.unwrap_or(MAX_DOWNLOAD_SIZE).saturating_add(1);
        disk::copy(stream.take(limit), archive).or_failed("cannot download it")
    }
}
