//! Pins the images that recipes build on, once for each platform.

use std::collections::BTreeMap;

use dunnage_oci::{Platform, Reference};
use dunnage_recipe::Project;
use dunnage_recipe::pins::{Pins, key_for};
use dunnage_store::{Result, bad_input};

use crate::BuildContext;

pub(super) fn pin_all(
    project: &Project,
    context: BuildContext,
    needed: &[(Reference, Option<Platform>)],
    old: &Pins,
    pins: &mut Pins,
) -> Result<()> {
    // For each reference, the platform of each of its names in the lock file.
    let mut by_reference = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (reference, platform) in needed {
        let written = reference.to_string();
        let key = key_for(&written, platform.as_ref().unwrap_or(&Platform::usual()));
        let platforms = by_reference.entry(written).or_default();
        platforms.insert(key, (reference, platform.as_ref()));
    }

    for platforms in by_reference.into_values() {
        let is_all_pinned = platforms.keys().all(|key| old.images.contains_key(key));
        for (key, (reference, platform)) in platforms {
            let pinned = old.images.get(&key).copied();
            if let Some(digest) = pinned.filter(|_| is_all_pinned) {
                pins.images.insert(key, digest);
                continue;
            }

            // A platform that is added must come from the same release as those that are there.
            let at = reference.relative_to(project.root());
            let today = context.fetcher.open(&at, platform)?.image.digest();
            if pinned.is_some_and(|pinned| pinned != today) {
                let error = bad_input!(
                    "{reference} is no longer what was pinned, so its platforms would not match"
                );
                return Err(error.hint("add --update, which pins today's image for each"));
            }
            pins.images.insert(key, today);
        }
    }
    Ok(())
}
