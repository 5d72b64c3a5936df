//! All that a build needs from a network or from Docker.

use dunnage_oci::place::Local;
use dunnage_oci::{BlobReader, Opened, Reference, Sink, Source};
use dunnage_recipe::Project;
use dunnage_recipe::pins::PinnedImage;
use dunnage_store::{Content, Result, Store, bad_input, disk, progress, text};

pub trait Fetcher: Sync {
    /// A stream that fails at its end unless it is what was `expected`.
    fn download(&self, url: &str, expected: Option<Content>, label: &str) -> Result<BlobReader>;

    fn open(&self, reference: &Reference) -> Result<Opened>;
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
}

impl<'a> BuildContext<'a> {
    pub fn store(&self) -> &'a Store {
        self.local.store()
    }

    /// Opens a pinned image, and fails if its name has moved on to another.
    pub fn open_pinned(&self, pinned: &PinnedImage, project: &Project) -> Result<Opened> {
        let opened = self.fetcher.open(&pinned.exact_reference(project))?;
        let found = opened.image.digest();
        if found != pinned.digest {
            let PinnedImage { reference, digest } = pinned;
            return Err(
                bad_input!("{reference} is now {found}, not the pinned {digest}")
                    .hint("if that is wanted, run `dunnage lock --update`"),
            );
        }
        Ok(opened)
    }

    /// Has the bytes at `url` in the store, verified.
    pub fn fetch(&self, url: &str, expected: Content, label: &str) -> Result<()> {
        let store = self.store();
        if !store.has(expected) {
            disk::require_space(store.root(), expected.size)?;
            // Where there is no terminal for bars, the downloads that take a while are still announced.
            if expected.size > 10_000_000 {
                progress::note(format!("fetching {label} ({})", text::bytes(expected.size)));
            }
            let download = self.fetcher.download(url, Some(expected), label);
            download.and_then(|bytes| store.put_stream(bytes, Some(expected))).map_err(|error| match error.hint {
                Some(_) => error.within(label),
                None => error
                    .within(label)
                    .hint("nothing was kept; if the file changed on purpose, run `dunnage lock --update`"),
            })?;
        }
        // A memo is what keeps a blob through a trim.
        store.remember("download", expected.digest, &(), &[expected])
    }
}
