//! Reads a layer and keeps its files at hand, so that they can be written again in another order.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Context, FileScanner, Result, Scanned, Store};
use tempfile::NamedTempFile;

use super::header::FileHeader;
use super::{Change, FileData, read};
use crate::{Layer, Source};

const CANNOT_WRITE: &str = "cannot write to the store";

/// The data of a layer's files, end to end in one temporary file. No path of the layer is made on
/// the host, so owners, devices and odd names need no root.
pub struct Spool<Facts> {
    pub changes: Vec<(String, Change<Spooled<Facts>>)>,
    _removed_on_drop: NamedTempFile,
}

/// A file that can be read for as long as its [`Spool`] lasts.
#[derive(Clone)]
pub struct Spooled<Facts> {
    pub scanned: Scanned<Facts>,
    pub data: FileData,
    /// Its entry's place in the layer. Hard links share it.
    pub position: usize,
}

impl<Facts: Clone> Spool<Facts> {
    pub fn read<S>(source: &dyn Source, layer: &Layer, store: &Store) -> Result<Self>
    where
        S: FileScanner<Facts = Facts>,
    {
        let file = store.temporary_file()?;
        let mut writer = BufWriter::with_capacity(disk::BUFFER, file.as_file());
        let mut buffer = vec![0; disk::BUFFER];
        let mut scans = Vec::new();
        read::visit(source, layer, |name, change, data| {
            let scan = |header: &FileHeader| {
                let scanned =
                    read::scan_file::<S>(&name, header.size, data, &mut buffer, &mut writer)?;
                io::Result::Ok((scanned, header.modified))
            };
            let change = change.try_map(scan)?;
            scans.push((name, change));
            Ok(())
        })?;
        writer.flush().or_failed(CANNOT_WRITE)?;
        drop(writer);

        let whole = FileData::from(HostFile::at(file.path().into())?);
        let mut next_start = 0;
        let mut changes = Vec::with_capacity(scans.len());
        for (position, (name, change)) in scans.into_iter().enumerate() {
            let locate = |(scanned, modified): &(Scanned<Facts>, u64)| {
                let data = FileData {
                    start: next_start,
                    size: scanned.content.size,
                    modified: *modified,
                    ..whole.clone()
                };
                next_start += data.size;
                Spooled {
                    scanned: scanned.clone(),
                    data,
                    position,
                }
            };
            changes.push((name, change.map(locate)));
        }
        Ok(Self {
            changes,
            _removed_on_drop: file,
        })
    }
}

impl<Facts> Spooled<Facts> {
    /// Equal for the names of one file, and for no others.
    pub fn identity(&self) -> (*const HostFile, usize) {
        (Arc::as_ptr(&self.data.host), self.position)
    }
}
