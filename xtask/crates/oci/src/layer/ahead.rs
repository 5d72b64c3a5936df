//! Spreads the stages of reading a layer over threads.

use std::io::{self, BufRead, Read};
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};
use std::thread::Scope;

use dunnage_store::disk;

use super::decompress;

const CHUNKS_AHEAD: usize = 8;

/// The plain bytes of a layer. One thread fetches and verifies `raw` and another decompresses it,
/// until this is dropped.
pub(crate) fn decompress_ahead<'scope>(
    scope: &'scope Scope<'scope, '_>,
    raw: impl Read + Send + 'scope,
) -> io::Result<impl Read> {
    let fetched = Ahead::new(scope, raw);
    Ok(Ahead::new(scope, decompress(fetched)?))
}

/// A stream that another thread reads a few chunks ahead.
struct Ahead {
    arriving: Receiver<io::Result<Vec<u8>>>,
    /// Hands chunks back to be filled again.
    emptied: Sender<Vec<u8>>,
    chunk: io::Cursor<Vec<u8>>,
}

impl Ahead {
    fn new<'scope>(
        scope: &'scope Scope<'scope, '_>,
        mut reader: impl Read + Send + 'scope,
    ) -> Self {
        let (filled, arriving) = sync_channel(CHUNKS_AHEAD);
        let (emptied, reusable) = channel();
        scope.spawn(move || {
            loop {
                let chunk = fill(&mut reader, reusable.try_recv().unwrap_or_default());
                let is_last = match &chunk {
                    Ok(bytes) => bytes.len() < disk::BUFFER,
                    Err(_) => true,
                };
                if filled.send(chunk).is_err() || is_last {
                    return;
                }
            }
        });
        Self {
            arriving,
            emptied,
            chunk: io::Cursor::default(),
        }
    }
}

/// The chunk is short only at the end of the stream.
fn fill(reader: &mut impl Read, mut chunk: Vec<u8>) -> io::Result<Vec<u8>> {
    chunk.resize(disk::BUFFER, 0);
    let mut length = 0;
    while length < chunk.len() {
        match reader.read(&mut chunk[length..])? {
            0 => chunk.truncate(length),
            count => length += count,
        }
    }
    Ok(chunk)
}

impl Read for Ahead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.fill_buf()?.is_empty()
            && let Ok(next) = self.arriving.recv()
        {
            let used = std::mem::replace(&mut self.chunk, io::Cursor::new(next?));
            let _ = self.emptied.send(used.into_inner());
        }
        self.chunk.read(buffer)
    }
}
