//! The assembly line that turns a tar stream into a blob.
//!
//! ```text
//! producer -> hash the tar and its files -> compressors -> writer, in order -+
//!    ^-----------------------------------------------------------------------+
//! ```
//! A fixed number of blocks go round, which is all the memory that a layer of any size needs.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use dunnage_store::{Content, Context, Hasher, Result};

use super::compression::{Compression, Encoder};

/// Part of the format: another size gives other digests.
const BLOCK: usize = 1 << 20;
/// More compressors than this wait for the threads that hash.
const MAX_COMPRESSORS: usize = 16;

#[derive(Default)]
struct Block {
    number: u64,
    plain: Vec<u8>,
    filled: usize,
    /// Where the data of a file begins or ends.
    edges: Vec<usize>,
    packed: Vec<u8>,
}

/// The producer's end of the line.
pub(super) struct Blocks {
    current: Block,
    spare: usize,
    returned: Receiver<Block>,
    full: Sender<Block>,
}

impl Blocks {
    /// Room to read into, so that file data is copied once. [`Blocks::advance`] says how much was used.
    pub(super) fn room(&mut self) -> io::Result<&mut [u8]> {
        if self.current.filled == BLOCK {
            let number = self.current.number + 1;
            self.full
                .send(std::mem::take(&mut self.current))
                .map_err(io::Error::other)?;
            match self.spare.checked_sub(1) {
                Some(fewer) => self.spare = fewer,
                None => self.current = self.returned.recv().map_err(io::Error::other)?,
            }
            (self.current.number, self.current.filled) = (number, 0);
        }
        self.current.plain.resize(BLOCK, 0);
        Ok(&mut self.current.plain[self.current.filled..])
    }

    pub(super) fn advance(&mut self, count: usize) {
        self.current.filled += count;
    }

    /// Has what `fill` writes hashed by itself too, as the data of one file.
    pub(super) fn file<T>(&mut self, fill: impl FnOnce(&mut Self) -> T) -> T {
        self.current.edges.push(self.current.filled);
        let filled = fill(self);
        self.current.edges.push(self.current.filled);
        filled
    }
}

impl Write for Blocks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.room()?.write(bytes)?;
        self.advance(count);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What a tar was, and each [file](Blocks::file) in it.
pub(super) struct Hashed {
    pub tar: Content,
    pub files: Vec<Content>,
}

/// Compresses what `produce` writes into `blob`, and says what that was.
pub(super) fn compress<T>(
    compression: Compression,
    blob: &mut (impl Write + Send),
    produce: impl FnOnce(&mut Blocks) -> Result<T>,
) -> Result<(T, Hashed)> {
    let compressors = rayon::current_num_threads().min(MAX_COMPRESSORS);
    let ((full, to_hash), (hashed, to_compress)) = (channel::<Block>(), channel());
    let ((compressed, to_write), (written, returned)) = (channel(), channel());
    let to_compress = Mutex::new(to_compress);
    thread::scope(|scope| {
        let hasher = scope.spawn(move || hash_blocks(to_hash, &hashed, compressors > 3));
        for compressed in vec![compressed; compressors] {
            scope.spawn(|| compress_blocks(compression, &to_compress, compressed));
        }
        let writer = scope.spawn(move || write_in_order(&to_write, &written, blob));

        let mut blocks = Blocks {
            current: Block::default(),
            spare: 2 * compressors + 4,
            returned,
            full,
        };
        let produced = produce(&mut blocks);
        let Blocks { current, full, .. } = blocks;
        let _ = full.send(current);
        drop(full);
        // A writer that fails stops the producer, so its error is the cause.
        writer
            .join()
            .expect("the writer does not panic")
            .or_failed("cannot write a layer")?;
        Ok((produced?, hasher.join().expect("hashing does not panic")))
    })
}

/// Hashes the files, and with them the `tar` if it is given.
fn hash_files(
    blocks: &Receiver<Block>,
    hashed: &Sender<Block>,
    mut tar: Option<&mut Hasher>,
) -> Vec<Content> {
    let (mut open_file, mut files) = (None::<Hasher>, Vec::new());
    for mut block in blocks {
        let mut start = 0;
        for edge in block.edges.drain(..).map(Some).chain([None]) {
            let end = edge.unwrap_or(block.filled);
            let bytes = &block.plain[std::mem::replace(&mut start, end)..end];
            match (&mut open_file, tar.as_deref_mut()) {
                (Some(file), Some(tar)) => file.update_both(tar, bytes),
                (Some(only), None) | (None, Some(only)) => only.update(bytes),
                (None, None) => {}
            }
            if edge.is_some() {
                match open_file.take() {
                    Some(file) => files.push(file.content()),
                    None => open_file = Some(Hasher::default()),
                }
            }
        }
        let _ = hashed.send(block);
    }
    files
}

/// One thread takes the least work to hash both the tar and its files, and two take the least time.
fn hash_blocks(blocks: Receiver<Block>, hashed: &Sender<Block>, has_core_to_spare: bool) -> Hashed {
    let mut tar = Hasher::default();
    let files = if has_core_to_spare {
        let (half_hashed, to_finish) = channel();
        thread::scope(|scope| {
            let files = scope.spawn(move || hash_files(&blocks, &half_hashed, None));
            for block in to_finish {
                tar.update(&block.plain[..block.filled]);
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

type Compressed = io::Result<(Block, usize)>;

fn compress_blocks(
    compression: Compression,
    blocks: &Mutex<Receiver<Block>>,
    compressed: Sender<Compressed>,
) {
    let mut encoder = None;
    let next = || blocks.lock().ok()?.recv().ok();
    while let Some(mut block) = next() {
        let mut encode = || {
            let encoder = match &mut encoder {
                Some(encoder) => encoder,
                none => none.insert(Encoder::new(compression)?),
            };
            block.packed.resize(Encoder::bound(BLOCK), 0);
            encoder.encode(&block.plain[..block.filled], &mut block.packed)
        };
        let _ = compressed.send(encode().map(|length| (block, length)));
    }
}

fn write_in_order(
    compressed: &Receiver<Compressed>,
    written: &Sender<Block>,
    blob: &mut impl Write,
) -> io::Result<()> {
    let (mut early, mut next) = (BTreeMap::new(), 0);
    for arrival in compressed {
        let (block, length) = arrival?;
        early.insert(block.number, (block, length));
        while let Some((block, length)) = early.remove(&next) {
            blob.write_all(&block.packed[..length])?;
            next += 1;
            let _ = written.send(block);
        }
    }
    Ok(())
}
