//! Writes part of an image's file system into a folder.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use dunnage_store::{Content, Result, Store, Tree, disk};

use super::{Change, Changes, read};
use crate::{Layer, Opened, Source};

/// Fills the empty `folder` with `wanted`, taking each file from whichever of the image's `layers` has its content.
/// Paths come from the tree and never from a tar, and no entry of a tree lies under a link.
pub fn unpack<Facts>(
    opened: &Opened,
    layers: &[Changes<Facts>],
    wanted: &Tree,
    folder: &Path,
) -> Result<()> {
    let mut missing: HashMap<Content, Vec<PathBuf>> = HashMap::new();
    disk::lay_out(wanted, folder, |content, at| {
        missing.entry(*content).or_default().push(at.into());
        File::create_new(at).map(drop)
    })?;
    for (layer, changes) in opened.image.layers().iter().zip(layers).rev() {
        let contents = changes.iter().map(|(_, change)| match change {
            Change::Put(entry) => entry.as_file().map(|file| file.content),
            _ => None,
        });
        let mut destinations: Vec<_> = contents
            .map(|content| missing.remove(&content?))
            .rev()
            .collect();
        if destinations.iter().all(Option::is_none) {
            continue;
        }
        read::visit(&*opened.source, layer, |_, _, data| {
            let paths = destinations.pop().flatten().unwrap_or_default();
            let [first, copies @ ..] = &paths[..] else {
                return Ok(());
            };
            disk::copy(data, File::create(first)?)?;
            copies
                .iter()
                .try_for_each(|copy| disk::copy(File::open(first)?, File::create(copy)?))
        })?;
    }
    Ok(())
}

/// Puts each file of a layer into the store as a blob.
pub fn store_files(source: &dyn Source, layer: &Layer, store: &Store) -> Result<()> {
    read::visit(source, layer, |_, change, data| {
        if matches!(change, Change::Put(entry) if entry.as_file().is_some()) {
            store.put_stream(data, None)?;
        }
        Ok(())
    })
}
