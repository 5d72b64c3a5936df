//! Writes part of an image's file system into a folder.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use dunnage_store::{Content, Result, Scanned, Store, Tree, disk};

use super::{Change, Changes, read};
use crate::{Layer, Opened, Source};

/// Fills the empty `folder` with `wanted`, taking each file from whichever of the image's `layers`
/// has its content. Paths come from the tree and never from a tar, and no entry of a tree lies
/// under a link.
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
        // For each entry of the layer, the paths that get its data.
        let mut destinations = Vec::new();
        for (_, change) in changes {
            let paths = content_of(change).and_then(|content| missing.remove(&content));
            destinations.push(paths.unwrap_or_default());
        }
        if destinations.iter().all(Vec::is_empty) {
            continue;
        }

        let mut destinations = destinations.into_iter();
        read::visit(&*opened.source, layer, |_, _, data| {
            write_copies(data, &destinations.next().unwrap_or_default())
        })?;
    }
    Ok(())
}

fn content_of<Facts>(change: &Change<Scanned<Facts>>) -> Option<Content> {
    match change {
        Change::Put(entry) => entry.as_file().map(|file| file.content),
        _ => None,
    }
}

fn write_copies(data: &mut dyn Read, paths: &[PathBuf]) -> io::Result<()> {
    let [first, others @ ..] = paths else {
        return Ok(());
    };
    disk::copy(data, File::create(first)?)?;
    for other in others {
        disk::copy(File::open(first)?, File::create(other)?)?;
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
