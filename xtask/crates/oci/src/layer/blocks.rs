//! The assembly line that turns a tar stream into a blob.
//!
//! ```text
//! producer -> hash the tar and its files -> compressors -> writer, in order -+
//!    ^-----------------------------------------------------------------------+
//! ```
//! A fixed number of blocks go round, which is all the memory that a layer of any size needs.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use dunnage_store::{Content, Context, Hasher, Result, disk};

use super::compression::{Compression, Encoder};

/// Part of the format: another size gives other digests.
const BLOCK: usize = 1 << 20;
/// More compressors than this wait for the threads that hash.
const MAX_COMPRESSORS: usize = 16;
/// With this many cores, the tar and its files are each hashed on a thread of their own.
const CORES_FOR_TWO_HASHERS: usize = 4;

/// What the bytes of a block are part of.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Route {
    /// They are hashed as the tar, and compressed into the blob.
    #[default]
    TarAndBlob,
    /// Their compressed form follows, by [`Route::BlobOnly`].
    TarOnly,
    BlobOnly,
}

#[derive(Default)]
struct Block {
    /// Its place in the stream.
    number: u64,
    route: Route,
    plain: Vec<u8>,
    /// How much of `plain` is used.
    filled: usize,
    /// Where the data of a file begins or ends.
    edges: Vec<usize>,
    compressed: Vec<u8>,
    /// How much of `compressed` is used.
    compressed_length: usize,
}

impl Block {
    fn for_tar(&self) -> &[u8] {
        match self.route {
            Route::TarAndBlob | Route::TarOnly => &self.plain[..self.filled],
            Route::BlobOnly => &[],
        }
    }

    fn for_blob(&self) -> &[u8] {
        match self.route {
            Route::TarAndBlob => &self.compressed[..self.compressed_length],
            Route::TarOnly => &[],
            Route::BlobOnly => &self.plain[..self.filled],
        }
    }
}

/// The producer's end of the line.
pub(super) struct Blocks {
    current: Block,
    /// How many more blocks may be made before one must be reused.
    unmade: usize,
    returned: Receiver<Block>,
    full: Sender<Block>,
}

impl Blocks {
    /// Reads once, straight into a block, and returns what was read.
    pub(super) fn fill_from(&mut self, mut reader: impl Read) -> io::Result<&[u8]> {
        if self.current.filled == BLOCK {
            self.start_next_block()?;
        }
        let Block { plain, filled, .. } = &mut self.current;
        plain.resize(BLOCK, 0);
        let start = *filled;
        let end = BLOCK.min(start + disk::BUFFER);
        *filled += reader.read(&mut plain[start..end])?;
        Ok(&plain[start..*filled])
    }

    /// Sends what is written from now on by `route`.
    pub(super) fn switch_to(&mut self, route: Route) -> io::Result<()> {
        self.start_next_block()?;
        self.current.route = route;
        Ok(())
    }

    fn start_next_block(&mut self) -> io::Result<()> {
        let full = std::mem::take(&mut self.current);
        let number = full.number + 1;
        let route = full.route;
        self.full.send(full).map_err(io::Error::other)?;

        if self.unmade > 0 {
            self.unmade -= 1;
        } else {
            self.current = self.returned.recv().map_err(io::Error::other)?;
        }
        self.current.number = number;
        self.current.route = route;
        self.current.filled = 0;
        Ok(())
    }

    /// Sends the last block, and tells the other threads that no more will come.
    fn finish(self) {
        let _ = self.full.send(self.current);
    }

    /// Marks what `fill` writes as the data of one file, which gets a digest of its own.
    pub(super) fn file<T>(&mut self, fill: impl FnOnce(&mut Self) -> T) -> T {
        self.current.edges.push(self.current.filled);
        let result = fill(self);
        self.current.edges.push(self.current.filled);
        result
    }
}

impl Write for Blocks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.fill_from(bytes)?.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The digest and size of a tar, and of each [file](Blocks::file) in it.
pub(super) struct Hashed {
    pub tar: Content,
    pub files: Vec<Content>,
}

/// Compresses what `produce` writes into `blob`, and hashes it.
pub(super) fn compress<T>(
    compression: Compression,
    blob: &mut (impl Write + Send),
    produce: impl FnOnce(&mut Blocks) -> Result<T>,
) -> Result<(T, Hashed)> {
    let compressors = rayon::current_num_threads().min(MAX_COMPRESSORS);
    let (full, to_hash) = channel();
    let (hashed, to_compress) = channel();
    let (compressed, to_write) = channel();
    let (written, returned) = channel();
    let to_compress = Mutex::new(to_compress);

    thread::scope(|scope| {
        let has_core_to_spare = compressors >= CORES_FOR_TWO_HASHERS;
        let hasher = scope.spawn(move || hash_blocks(to_hash, &hashed, has_core_to_spare));
        for compressed in vec![compressed; compressors] {
            scope.spawn(|| compress_blocks(compression, &to_compress, compressed));
        }
        let writer = scope.spawn(move || write_in_order(&to_write, &written, blob));

        let mut blocks = Blocks {
            current: Block::default(),
            // Two for each compressor, and some for the other stages.
            unmade: 2 * compressors + 4,
            returned,
            full,
        };
        let produced = produce(&mut blocks);
        blocks.finish();

        // A writer that fails stops the producer, so its error is the cause.
        let written = writer.join().expect("the writer does not panic");
        written.or_failed("cannot write a layer")?;
        Ok((produced?, hasher.join().expect("hashing does not panic")))
    })
}

/// Hashes the files, and with them the `tar` if it is given.
fn hash_files(
    blocks: &Receiver<Block>,
    hashed: &Sender<Block>,
    mut tar: Option<&mut Hasher>,
) -> Vec<Content> {
    let mut files = Vec::new();
    let mut open_file: Option<Hasher> = None;
    for mut block in blocks {
        let mut start = 0;
        for edge in block.edges.drain(..) {
            update_hashers(
                open_file.as_mut(),
                tar.as_deref_mut(),
                &block.plain[start..edge],
            );
            start = edge;
            // Edges take turns: one opens a file, and the next closes it.
            match open_file.take() {
                Some(file) => files.push(file.content()),
                None => open_file = Some(Hasher::default()),
            }
        }
        let rest = &block.for_tar()[start..];
        update_hashers(open_file.as_mut(), tar.as_deref_mut(), rest);
        let _ = hashed.send(block);
    }
    files
}

fn update_hashers(file: Option<&mut Hasher>, tar: Option<&mut Hasher>, bytes: &[u8]) {
    match (file, tar) {
        (Some(file), Some(tar)) => file.update_both(tar, bytes),
        (Some(only), None) | (None, Some(only)) => only.update(bytes),
        (None, None) => {}
    }
}

/// Hashes the tar and its files. One thread does it with the least work, and two in the least time.
fn hash_blocks(blocks: Receiver<Block>, hashed: &Sender<Block>, has_core_to_spare: bool) -> Hashed {
    let mut tar = Hasher::default();
    let files = if has_core_to_spare {
        let (half_hashed, to_finish) = channel();
        thread::scope(|scope| {
            let files = scope.spawn(move || hash_files(&blocks, &half_hashed, None));
            for block in to_finish {
                tar.update(block.for_tar());
                let _ = hashed.send(block);
            }
            files.join().expect("hashing does not panic")
        })
    } else {
        hash_files(&blocks, hashed, Some(&mut tar))
    };
    Hashed {
        tar: tar.content(),
        files,
    }
}

type Compressed = io::Result<Block>;

fn compress_blocks(
    compression: Compression,
    blocks: &Mutex<Receiver<Block>>,
    compressed: Sender<Compressed>,
) {
    let mut encoder = None;
    // The lock is held only while waiting for a block, and not while compressing it.
    let next = || blocks.lock().ok()?.recv().ok();
    while let Some(block) = next() {
        let _ = compressed.send(compress_block(compression, &mut encoder, block));
    }
}

/// The encoder is made on first use, since a small layer leaves most threads with no block.
fn compress_block(
    compression: Compression,
    encoder: &mut Option<Encoder>,
    mut block: Block,
) -> Compressed {
    if block.route != Route::TarAndBlob {
        return Ok(block);
    }
    let encoder = match encoder {
        Some(encoder) => encoder,
        None => encoder.insert(Encoder::new(compression)?),
    };
    block.compressed.resize(Encoder::bound(BLOCK), 0);
    let plain = &block.plain[..block.filled];
    block.compressed_length = encoder.encode(plain, &mut block.compressed)?;
    Ok(block)
}

fn write_in_order(
    compressed: &Receiver<Compressed>,
    written: &Sender<Block>,
    blob: &mut impl Write,
) -> io::Result<()> {
    let mut waiting = BTreeMap::new();
    let mut next = 0;
    for arrival in compressed {
        let block = arrival?;
        waiting.insert(block.number, block);
        while let Some(block) = waiting.remove(&next) {
            blob.write_all(block.for_blob())?;
            next += 1;
            let _ = written.send(block);
        }
    }
    Ok(())
}
