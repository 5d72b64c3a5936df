//! What a tag loses when it moves from an image or an index to another.

use dunnage_oci::{Image, Named, Reference};
use dunnage_store::{Result, bad_input, progress};

use crate::Machine;

/// Warns if the tag of `to` serves a platform that `images` do not. Outside the store, it refuses to
/// replace an index with a part of itself, which could only take platforms away.
pub(super) fn require_no_silent_loss(
    machine: &Machine,
    to: &Reference,
    images: &[&Image],
) -> Result<()> {
    let is_in_store = matches!(to, Reference::Local(_));
    let keeps_tags = is_in_store || matches!(to, Reference::Registry(_) | Reference::Layout(..));
    if !keeps_tags || to.tag().is_none() {
        return Ok(());
    }
    let old = match machine.places.open_all(to) {
        Ok(Named::Image(only)) => vec![only],
        Ok(Named::Index(index)) => index.images,
        // The tag is new, or names what serves no platform.
        Err(_) => return Ok(()),
    };

    let mut lost = Vec::new();
    for platform in old.iter().map(|opened| opened.image.platform()) {
        if !images.iter().any(|image| image.platform().serves(platform)) {
            lost.push(platform.to_string());
        }
    }
    if lost.is_empty() {
        return Ok(());
    }

    let lost = lost.join(", ");
    let is_there = |image: &&Image| old.iter().any(|it| it.image.digest() == image.digest());
    if !is_in_store && images.iter().all(is_there) {
        let error = bad_input!("{to} is an index that holds this already, and would lose {lost}");
        return Err(error.hint("write it under another tag"));
    }
    progress::note(format!("warning: {to} will no longer serve {lost}"));
    Ok(())
}
