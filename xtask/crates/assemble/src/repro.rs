//! Builds a second time from nothing, in another folder, and compares.

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_inspect::{Scanner, Side, diff};
use dunnage_oci::place::Local;
use dunnage_oci::{BlobReader, Cache, Opened, Platform, Reference, Source};
use dunnage_steps::{BuildContext, Fetcher};
use dunnage_store::{Content, Fault, Result, Store, disk, failed, progress, refused};

use crate::{BuildRequest, Built, Delivery, Mode, build};

/// Gives the second build the first one's downloads, which their pins verify. Nothing that was made
/// from them is shared.
struct EarlierDownloads<'a>(BuildContext<'a>);

impl Fetcher for EarlierDownloads<'_> {
    fn download(&self, url: &str, expected: Option<Content>, label: &str) -> Result<BlobReader> {
        match expected {
            Some(blob) if self.0.store().has(blob) => self.0.local.blob(blob),
            _ => self.0.fetcher.download(url, expected, label),
        }
    }

    fn open(&self, reference: &Reference, platform: Option<&Platform>) -> Result<Opened> {
        if let Reference::Registry(pinned) = reference
            && let Ok(stored) = self.0.local.open(pinned)
        {
            return Ok(stored);
        }
        self.0.fetcher.open(reference, platform)
    }
}

/// Fails, naming the files that differ, unless a second build has the digest of the `first`.
pub fn reproduce(context: BuildContext, request: BuildRequest, first: &Built) -> Result<()> {
    progress::note("building again from nothing, with only the verified downloads in common");
    if context.builders.is_some() {
        progress::note("note: the second build runs on the builders too, so it does not test them");
    }
    let folder = context.store().scratch()?;
    let empty = Local::new(
        Store::open(folder.path())?,
        Arc::new(|origin| Err(failed!("a second build must not need {origin}"))),
    );
    let elsewhere = BuildContext {
        local: &empty,
        fetcher: &EarlierDownloads(context),
        cache_from: &[],
        cache_to: &[],
        ..context
    };

    let outcome = build(elsewhere, request, Mode::FromNothing, &Delivery::default())
        .and_then(|second| require_same(&first.opened, &second.opened, context.store()));
    match &outcome {
        // The log of a step that failed is in there.
        Err(error) if error.fault == Fault::Environment => drop(folder.keep()),
        _ => disk::remove_folder(folder.path())?,
    }
    outcome
}

fn require_same(first: &Opened, second: &Opened, store: &Store) -> Result<()> {
    if first.image.digest() == second.image.digest() {
        return Ok(());
    }

    let no_pins = BTreeMap::new();
    let old = Side {
        tree: &first.tree::<Scanner>(Cache::Use(store))?,
        config: first.image.run_config(),
        pins: &no_pins,
    };
    let new = Side {
        tree: &second.tree::<Scanner>(Cache::Use(store))?,
        config: second.image.run_config(),
        pins: &no_pins,
    };
    let error = refused!(
        "not reproducible: the first build is {} and the second {}\n{}",
        first.image.digest(),
        second.image.digest(),
        diff(old, new, &[]).to_text().trim_end()
    );
    Err(error
        .hint("look for a path, a time or a random name that the step writes into those files"))
}
