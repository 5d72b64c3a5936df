//! Goes through the entries of a layer's tar, within limits.

use std::cell::{Cell, RefCell};
use std::io::{self, Read};

use dunnage_store::{Error, Result, bad_input, path, text};

use super::Change;
use super::header::{self, FileHeader};

/// A tar is made of blocks of this size.
pub(super) const TAR_BLOCK: usize = 512;

const MAX_ENTRIES: usize = 2_000_000;
/// For the headers of one entry, which are held in memory, and for the padding after the last.
const MAX_GAP: usize = 4 << 20;

/// The zeros that fill the last tar block of an entry with `size` bytes of data.
pub(crate) fn padding(size: u64) -> &'static [u8] {
    let length = size.wrapping_neg() % TAR_BLOCK as u64;
    &[0; TAR_BLOCK][..length as usize]
}

/// Calls `on_entry` with each change, and with the data if it is a file.
pub(super) fn parse(
    plain: impl Read,
    compressed_size: u64,
    mut on_entry: impl FnMut(String, Change<FileHeader>, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut budget = Budget::for_layer(compressed_size);
    let tap = Tap::default();
    let mut archive = tar::Archive::new(Tapped { plain, tap: &tap });

    tap.begin_gap();
    for entry in archive.entries()? {
        // `umoci insert` leaves out the padding after the last file, and runtimes accept that.
        if entry.is_err() && tap.has_ended_in_padding() {
            break;
        }
        let mut entry = entry?;
        let gap = tap.end_gap();
        budget.spend(entry.size().saturating_add(gap.len() as u64))?;

        // The headers are whole blocks. What comes before them pads the previous entry.
        let headers = &gap[gap.len() % TAR_BLOCK..];
        if let Some((name, change)) = header::describe(&entry, headers)? {
            on_entry(name, change, &mut entry)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        if tap.has_ended.get() {
            return Err(cut_short(&path::from_bytes(&entry.path_bytes())).into());
        }
        tap.begin_gap();
    }

    // The diff ID covers what follows the last entry too.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(())
}

pub(super) fn cut_short(name: &str) -> Error {
    bad_input!("the layer ends in the middle of {name}")
}

/// Stops a small blob from expanding without end.
struct Budget {
    max_bytes: u64,
    bytes: u64,
    entries: usize,
}

impl Budget {
    fn for_layer(compressed_size: u64) -> Self {
        /// Far more than real data shrinks.
        const MAX_RATIO: u64 = 100;
        /// Room for a large file of zeros.
        const ALLOWANCE: u64 = 10 << 30;

        let in_proportion = compressed_size.saturating_mul(MAX_RATIO);
        Self {
            max_bytes: in_proportion.saturating_add(ALLOWANCE),
            bytes: 0,
            entries: 0,
        }
    }

    /// Counts one entry.
    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.entries += 1;
        if self.bytes > self.max_bytes {
            let limit = text::bytes(self.max_bytes);
            return Err(bad_input!(
                "it expands to over {limit}, the limit for its size"
            ));
        }
        if self.entries > MAX_ENTRIES {
            return Err(bad_input!("it has over {MAX_ENTRIES} entries"));
        }
        Ok(())
    }
}

/// What the tar crate reads and does not pass on. A gap is what lies between one entry's data and
/// the next's: padding, then headers.
#[derive(Default)]
struct Tap {
    position: Cell<u64>,
    has_ended: Cell<bool>,
    /// The gap so far, while one is being read.
    gap: RefCell<Option<Vec<u8>>>,
    /// Where the padding at the start of that gap ends.
    padding_end: Cell<u64>,
}

impl Tap {
    fn begin_gap(&self) {
        self.gap.replace(Some(Vec::new()));
        let position = self.position.get();
        self.padding_end
            .set(position + padding(position).len() as u64);
    }

    fn end_gap(&self) -> Vec<u8> {
        self.gap.take().unwrap_or_default()
    }

    fn has_ended_in_padding(&self) -> bool {
        self.has_ended.get() && self.position.get() < self.padding_end.get()
    }

    fn record(&self, bytes: &[u8]) -> Result<()> {
        self.position.set(self.position.get() + bytes.len() as u64);
        if let Some(gap) = &mut *self.gap.borrow_mut() {
            gap.extend(bytes);
            if gap.len() > MAX_GAP {
                let limit = text::bytes(MAX_GAP as u64);
                return Err(bad_input!("over {limit} of headers or padding in a row"));
            }
        }
        Ok(())
    }
}

/// A stream that tells a [`Tap`] what is read from it.
struct Tapped<'a, R> {
    plain: R,
    tap: &'a Tap,
}

impl<R: Read> Read for Tapped<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.plain.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            self.tap.has_ended.set(true);
        }
        self.tap.record(&buffer[..count])?;
        Ok(count)
    }
}
