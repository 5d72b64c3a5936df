//! Reads a layer as a stream. Nothing is unpacked.

use std::io::{self, Read, Write};
use std::thread;

use dunnage_store::{
    Context, FileScanner, Hasher, Hashing, Result, Scanned, bad_input, disk, progress,
};

use super::header::FileHeader;
use super::{Change, Changes, decompress_ahead, entries};
use crate::{Layer, Source};

/// A regular file, with what only its tar knows of it.
pub struct TarFile<Facts> {
    pub scanned: Scanned<Facts>,
    /// Whole seconds since 1970.
    pub modified: u64,
    /// How many bytes the files before it in the layer hold.
    pub start: u64,
}

/// Hashes and scans every file, and checks the layer against both of its digests.
pub fn read<S: FileScanner>(source: &dyn Source, layer: &Layer) -> Result<Changes<S::Facts>> {
    read_and_copy::<S, _>(source, layer, io::sink(), |file| file.scanned)
}

/// Also writes the data of the files to `copy`, end to end, and has `keep` say what is kept of each.
pub fn read_and_copy<S: FileScanner, F>(
    source: &dyn Source,
    layer: &Layer,
    mut copy: impl Write,
    keep: impl Fn(TarFile<S::Facts>) -> F,
) -> Result<Vec<(String, Change<F>)>> {
    let mut changes = Vec::new();
    let mut buffer = vec![0; disk::BUFFER];
    let mut copied = 0;
    visit(source, layer, |name, change, data| {
        let scan = |header: &FileHeader| {
            let file = TarFile {
                scanned: scan_file::<S>(&name, header.size, data, &mut buffer, &mut copy)?,
                modified: header.modified,
                start: copied,
            };
            copied += header.size;
            io::Result::Ok(keep(file))
        };
        let change = change.try_map(scan)?;
        changes.push((name, change));
        Ok(())
    })?;
    Ok(changes)
}

fn scan_file<S: FileScanner>(
    name: &str,
    size: u64,
    data: &mut dyn Read,
    buffer: &mut [u8],
    mut copy: impl Write,
) -> io::Result<Scanned<S::Facts>> {
    let mut hasher = Hasher::default();
    let mut scanner = S::begin(name, size);
    disk::pump(data, buffer, |bytes| {
        hasher.update(bytes);
        scanner.feed(bytes);
        Ok(copy.write_all(bytes).or_failed("cannot write")?)
    })?;

    let content = hasher.content();
    if content.size != size {
        return Err(entries::cut_short(name).into());
    }
    Ok(Scanned {
        content,
        facts: scanner.finish(),
    })
}

/// Calls `on_entry` with each change, and with the data if it is a file.
pub(super) fn visit(
    source: &dyn Source,
    layer: &Layer,
    on_entry: impl FnMut(String, Change<FileHeader>, &mut dyn Read) -> io::Result<()>,
) -> Result<()> {
    let subject = format!("layer {}", layer.blob.digest.short());
    let bar = progress::bytes(&format!("reading {subject}"), layer.blob.size);
    let mut raw = bar.wrap_read(source.layer(layer)?);
    let parsed = thread::scope(|scope| {
        let mut plain = Hashing::new(decompress_ahead(scope, &mut raw)?);
        entries::parse(&mut plain, layer.blob.size, on_entry)?;
        io::Result::Ok(plain.content().digest)
    });

    // A damaged blob is the cause of any error in parsing, so it is checked first, by reading it to
    // its end.
    disk::copy(&mut raw, io::sink()).or_bad_input(&subject)?;
    let found = parsed.or_bad_input(&subject)?;
    let expected = layer.diff_id.0;
    if found != expected {
        return Err(bad_input!(
            "{subject}: diff ID mismatch: the config says {expected}, found {found}"
        ));
    }
    Ok(())
}
