//! Reads a layer as a stream. One thread decompresses while another parses and hashes; nothing is unpacked.

use std::io::{self, BufRead, Read};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread;

use dunnage_store::{Context, Hasher, Probe, Result, Scanned, bad_input, disk, progress};

use super::{Change, Changes, decompress, entries};
use crate::{Layer, Source};

/// Hashes and probes every file, and checks the layer against both of its digests.
pub fn read<P: Probe>(source: &dyn Source, layer: &Layer) -> Result<Changes<P::Facts>> {
    let (mut changes, mut buffer) = (Vec::new(), vec![0; disk::BUFFER]);
    visit(source, layer, |name, change, data| {
        let mut scan = |size: &u64| {
            let (mut hasher, mut probe) = (Hasher::default(), P::begin(&name, *size));
            disk::pump(&mut *data, &mut buffer, |bytes| {
                hasher.update(bytes);
                probe.feed(bytes);
                Ok(())
            })?;
            match hasher.content() {
                content if content.size == *size => io::Result::Ok(Scanned { content, facts: probe.finish() }),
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
    let ((filled, arriving), (emptied, reusable)) = (sync_channel(8), channel());
    let parsed = thread::scope(|scope| {
        let decoder = scope.spawn(|| decode(&mut raw, filled, reusable));
        let mut plain = Arriving { arriving, emptied, chunk: io::Cursor::default(), hasher: Hasher::default() };
        let parsed = entries::parse(&mut plain, layer.blob.size, on_entry);
        let digest = plain.hasher.content().digest;
        drop(plain);
        decoder.join().expect("decoding does not panic").and(parsed).map(|()| digest)
    });
    // When the bytes are not those of the digest, that is the cause of whatever else went wrong.
    disk::copy(&mut raw, io::sink()).or_bad_input(&subject)?;
    match parsed.or_bad_input(&subject)? {
        digest if digest == layer.diff_id.0 => Ok(()),
        digest => Err(bad_input!("{subject}: diff ID mismatch: the config says {}, found {digest}", layer.diff_id.0)),
    }
}

fn decode(raw: impl Read + Send, filled: SyncSender<Vec<u8>>, reusable: Receiver<Vec<u8>>) -> io::Result<()> {
    let mut plain = decompress(raw)?;
    loop {
        let mut chunk = reusable.try_recv().unwrap_or_default();
        chunk.resize(disk::BUFFER, 0);
        let mut length = 0;
        while length < chunk.len() {
            match plain.read(&mut chunk[length..])? {
                0 => break,
                count => length += count,
            }
        }
        chunk.truncate(length);
        if length == 0 || filled.send(chunk).is_err() {
            return Ok(());
        }
    }
}

/// The decoder's chunks as a stream, hashed as they arrive.
struct Arriving {
    arriving: Receiver<Vec<u8>>,
    emptied: Sender<Vec<u8>>,
    chunk: io::Cursor<Vec<u8>>,
    hasher: Hasher,
}

impl Read for Arriving {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.fill_buf()?.is_empty()
            && let Ok(next) = self.arriving.recv()
        {
            self.hasher.update(&next);
            let _ = self.emptied.send(std::mem::replace(&mut self.chunk, io::Cursor::new(next)).into_inner());
        }
        self.chunk.read(buffer)
    }
}
