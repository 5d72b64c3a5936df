//! Builds a second time from nothing, in another folder, and compares.

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_inspect::{Scanner, Side, diff};
use dunnage_oci::place::Local;
use dunnage_oci::{BlobReader, Cache, Opened, Reference, Source};
use dunnage_store::{Content, Result, Store, failed, progress, refused};

use super::{BuildRequest, Built, Mode, build};
use dunnage_steps::BuildContext;
use dunnage_steps::Fetcher;

/// Lends the first build's downloads, which are verified by their pins. Nothing that was made from them is shared.
struct Lender<'a>(BuildContext<'a>);

impl Fetcher for Lender<'_> {
    fn download(&self, url: &str, expected: Option<Content>, label: &str) -> Result<BlobReader> {
        match expected.filter(|blob| self.0.store().has(*blob)) {
            Some(blob) => self.0.local.blob(blob),
            None => self.0.fetcher.download(url, expected, label),
        }
    }

    fn open(&self, reference: &Reference) -> Result<Opened> {
        match reference {
            Reference::Registry(pinned) => self
                .0
                .local
                .open(pinned)
                .or_else(|_| self.0.fetcher.open(reference)),
            _ => self.0.fetcher.open(reference),
        }
    }
}

/// Fails, naming the files that differ, unless a second build has the digest of the `first`.
pub fn reproduce(context: BuildContext, order: BuildRequest, first: &Built) -> Result<()> {
    progress::note("building again from nothing, with only the verified downloads in common");
    let folder = context.store().scratch()?;
    let local = Local::new(
        Store::open(folder.path())?,
        Arc::new(|origin| Err(failed!("a second build must not need {origin}"))),
    );
    let elsewhere = BuildContext {
        local: &local,
        fetcher: &Lender(context),
        cache_from: &[],
        cache_to: &[],
        ..context
    };
    let outcome = build(elsewhere, order, Mode::FromNothing, &[]).and_then(|second| {
        let (one, other) = (&first.opened, &second.opened);
        if one.image.digest() == other.image.digest() {
            return Ok(());
        }
        let trees = [
            one.tree::<Scanner>(Cache::Use(context.store()))?,
            other.tree::<Scanner>(Cache::Use(local.store()))?,
        ];
        let pins = BTreeMap::new();
        let [old, new] = [(one, &trees[0]), (other, &trees[1])].map(|(opened, tree)| Side {
            tree,
            config: opened.image.run_config(),
            pins: &pins,
        });
        let (one, other, differences) = (
            one.image.digest(),
            other.image.digest(),
            diff(old, new, &[]).to_text(),
        );
        Err(refused!(
            "not reproducible: the first build is {one} and the second {other}\n{}",
            differences.trim_end()
        )
        .hint("look for a path, a time or a random name that the step writes into those files"))
    });
    // The log of a second build that failed is all that explains it.
    if outcome
        .as_ref()
        .is_err_and(|error| error.fault == dunnage_store::Fault::Environment)
    {
        let _ = folder.keep();
    } else {
        dunnage_store::disk::remove_folder(folder.path())?;
    }
    outcome
}
