//! Reads a layer as a stream. Nothing is unpacked.

use std::io::{self, Read};
use std::thread;

use dunnage_store::{
    Context, FileScanner, Hasher, Hashing, Result, Scanned, bad_input, disk, progress,
};

use super::{Change, Changes, decompress_ahead, entries};
use crate::{Layer, Source};

/// Hashes and probes every file, and checks the layer against both of its digests.
pub fn read<S: FileScanner>(source: &dyn Source, layer: &Layer) -> Result<Changes<S::Facts>> {
    let (mut changes, mut buffer) = (Vec::new(), vec![0; disk::BUFFER]);
    visit(source, layer, |name, change, data| {
        let mut scan = |size: &u64| {
            let (mut hasher, mut probe) = (Hasher::default(), S::begin(&name, *size));
            disk::pump(&mut *data, &mut buffer, |bytes| {
                hasher.update(bytes);
                probe.feed(bytes);
                Ok(())
            })?;
            match hasher.content() {
                content if content.size == *size => io::Result::Ok(Scanned {
                    content,
                    facts: probe.finish(),
                }),
                _ => Err(bad_input!("the layer ends in the middle of {name}").into()),
            }
        };
        let change = match change {
            Change::Put(entry) => Change::Put(entry.try_map(&mut scan)?),
            Change::Alias(target) => Change::Alias(target),
            Change::Remove => Change::Remove,
            Change::Empty => Change::Empty,
        };
        changes.push((name, change));
        Ok(())
    })?;
    Ok(changes)
}

/// Calls `on_entry` with each change, where a file is its size, and with that file's data.
pub(super) fn visit(
    source: &dyn Source,
    layer: &Layer,
    on_entry: impl FnMut(String, Change<u64>, &mut dyn Read) -> io::Result<()>,
) -> Result<()> {
    let subject = format!("layer {}", layer.blob.digest.short());
    let bar = progress::bytes(&format!("reading {subject}"), layer.blob.size);
    let mut raw = bar.wrap_read(source.layer(layer)?);
    let parsed = thread::scope(|scope| {
        let mut plain = Hashing::new(decompress_ahead(scope, &mut raw)?);
        entries::parse(&mut plain, layer.blob.size, on_entry).map(|()| plain.content().digest)
    });
    // When the bytes are not those of the digest, that is the cause of whatever else went wrong.
    disk::copy(&mut raw, io::sink()).or_bad_input(&subject)?;
    match parsed.or_bad_input(&subject)? {
        digest if digest == layer.diff_id.0 => Ok(()),
        digest => Err(bad_input!(
            "{subject}: diff ID mismatch: the config says {}, found {digest}",
            layer.diff_id.0
        )),
    }
}
