//! All that a build needs from a network or from Docker.

use dunnage_oci::place::Local;
use dunnage_oci::{BlobReader, Opened, Platform, Reference, Sink, Source};
use dunnage_recipe::Project;
use dunnage_recipe::pins::PinnedImage;
use dunnage_store::{Content, Result, Store, bad_input, disk, progress, text};

use crate::Builders;

/// Larger downloads are announced, since there may be no terminal to show their progress.
const QUIET_DOWNLOAD_SIZE: u64 = 10_000_000;

pub trait Fetcher: Sync {
    /// A stream that fails at its end unless it is what was `expected`.
    fn download(&self, url: &str, expected: Option<Content>, label: &str) -> Result<BlobReader>;

    /// `platform` chooses among the images of an index.
    fn open(&self, reference: &Reference, platform: Option<&Platform>) -> Result<Opened>;
}

/// Where a build keeps things and gets things.
#[derive(Clone, Copy)]
pub struct BuildContext<'a> {
    pub local: &'a Local,
    pub fetcher: &'a dyn Fetcher,
    /// Replaces the address of conda's channels.
    pub conda_mirror: Option<&'a str>,
    pub cache_from: &'a [&'a dyn Source],
    pub cache_to: &'a [&'a dyn Sink],
    /// Where steps compile, if not on this machine.
    pub builders: Option<&'a Builders>,
}

impl<'a> BuildContext<'a> {
    pub fn store(&self) -> &'a Store {
        self.local.store()
    }

    /// Opens a pinned image, and fails if its name has moved on to another.
    pub fn open_pinned(&self, pinned: &PinnedImage, project: &Project) -> Result<Opened> {
        let exact = pinned.exact_reference(project);
        let opened = self.fetcher.open(&exact, pinned.platform.as_ref())?;
        let found = opened.image.digest();
        if found != pinned.digest {
            let PinnedImage {
                reference, digest, ..
            } = pinned;
            return Err(
                bad_input!("{reference} is now {found}, not the pinned {digest}")
                    .hint("if that is wanted, run `dunnage lock --update`"),
            );
        }
        Ok(opened)
    }

    /// Downloads `url` into the store and verifies it, unless the store has it already.
    pub(crate) fn fetch(&self, url: &str, expected: Content, label: &str) -> Result<()> {
        if !self.store().has(expected) {
            disk::require_space(self.store().root(), expected.size)?;
            self.download(url, expected, label).map_err(|mut error| {
                let hint = "nothing was kept; if the file changed on purpose, \
                    run `dunnage lock --update`";
                error.hint.get_or_insert(hint.into());
                error.within(label)
            })?;
        }
        // A trim keeps only the blobs that a memo needs.
        self.store()
            .remember("download", expected.digest, &(), &[expected])
    }

    fn download(&self, url: &str, expected: Content, label: &str) -> Result<Content> {
        if expected.size > QUIET_DOWNLOAD_SIZE {
            progress::note(format!("fetching {label} ({})", text::bytes(expected.size)));
        }
        let bytes = self.fetcher.download(url, Some(expected), label)?;
        self.store().put_stream(bytes, Some(expected))
    }
}
