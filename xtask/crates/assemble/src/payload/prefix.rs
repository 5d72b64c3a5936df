//! Tells the files of packages where they are in the image.

use std::collections::HashMap;
use std::io::{BufWriter, Write};

use dunnage_steps::files::Selector;
use dunnage_steps::{Package, Placeholder};
use dunnage_store::{Content, Context, Digest, Hashing, Kind, Result, Store};
use rayon::prelude::*;

use super::Placed;

/// The kind of memo that maps a file and a prefix to the file with that prefix in it.
const FILLED: &str = "filled";

/// Where the root of a step's output lies in the image, if a rule that takes a folder of it keeps
/// the layout: `lib` to `/opt/env/lib` gives `/opt/env`. A rule that picks files gives none.
pub(super) fn given_by<'a>(from: &Selector, to: &'a str) -> Option<&'a str> {
    if from.fixed == "/" {
        return Some(to);
    }
    if from.pattern.is_some() {
        return None;
    }
    match to.strip_suffix(&from.fixed)? {
        "" => Some("/"),
        prefix => Some(prefix),
    }
}

pub(super) fn fill_placeholders(
    placed: &mut [Placed<Content>],
    packages: &[Package],
    prefix: &str,
    store: &Store,
) -> Result<()> {
    let placeholders: HashMap<_, _> = packages.iter().flat_map(|it| &it.placeholders).collect();
    placed.par_iter_mut().try_for_each(|item| {
        if let Some(placeholder) = placeholders.get(&item.from)
            && let Kind::File(content) = &mut item.entry.kind
        {
            *content = filled(*content, placeholder, prefix, store)
                .map_err(|error| error.within(&item.from[1..]))?;
        }
        Ok(())
    })
}

fn filled(
    file: Content,
    placeholder: &Placeholder,
    prefix: &str,
    store: &Store,
) -> Result<Content> {
    let key = Digest::of_value(&(file, placeholder, prefix));
    if let Some(known) = store.recall(FILLED, key) {
        return Ok(known);
    }

    let mut original = Hashing::new(store.open_blob(file.digest)?);
    let mut blob = store.blob_writer()?;
    let mut buffered = BufWriter::new(&mut blob);
    let written = placeholder.fill(prefix, &mut original, &mut buffered);
    written
        .and_then(|()| buffered.flush())
        .or_failed("cannot fill in the prefix")?;
    drop(buffered);
    if original.content() != file {
        return Err(store.evict_damaged(file.digest));
    }

    let content = blob.finish()?;
    store.remember(FILLED, key, &content, &[content])?;
    Ok(content)
}
