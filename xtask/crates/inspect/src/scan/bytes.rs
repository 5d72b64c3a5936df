//! Reads from a file of which all, or only some blocks, are at hand. Every read is checked.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use object::pod::{self, Pod};

use crate::facts::Trouble;

pub const MIB: u64 = 1 << 20;

/// The unit in which a stream is kept or dropped.
pub const BLOCK: u64 = 256 << 10;

/// The limit for a file that is read whole.
pub const MAX_WHOLE: u64 = 16 * MIB;

/// The limit for one table. The largest in real libraries, TensorFlow's symbol names, is about half
/// of it.
pub const MAX_TABLE: u64 = 128 * MIB;

/// Blocks of a file, by their number.
pub type Blocks = BTreeMap<u64, Vec<u8>>;

pub enum Bytes<'a> {
    Mapped(&'a [u8]),
    Kept { size: u64, blocks: &'a Blocks },
}

impl<'a> Bytes<'a> {
    pub fn len(&self) -> u64 {
        match self {
            Self::Mapped(all) => all.len() as u64,
            Self::Kept { size, .. } => *size,
        }
    }

    /// `what` names the bytes for an error.
    pub fn get(&self, offset: u64, length: u64, what: &str) -> Result<Cow<'a, [u8]>, Trouble> {
        let end = match offset.checked_add(length) {
            Some(end) if end <= self.len() => end,
            _ => return Err(Trouble::damaged(format!("it ends before its {what}"))),
        };
        if length > MAX_TABLE {
            let why = format!("the size of its {what} is over {} MiB", MAX_TABLE / MIB);
            return Err(Trouble::unsupported(why));
        }
        match self {
            Self::Mapped(all) => Ok(Cow::Borrowed(&all[offset as usize..end as usize])),
            Self::Kept { blocks, .. } => join(blocks, offset..end).ok_or_else(|| {
                let why =
                    format!("one pass over it missed its {what}; unpack it and check the folder");
                Trouble::unsupported(why)
            }),
        }
    }

    pub fn whole(&self) -> Result<Cow<'a, [u8]>, Trouble> {
        if self.len() > MAX_WHOLE {
            let why = format!("it is over {} MiB", MAX_WHOLE / MIB);
            return Err(Trouble::unsupported(why));
        }
        self.get(0, self.len(), "contents")
    }

    pub fn records<T: Pod>(&self, offset: u64, count: u64, what: &str) -> Result<Vec<T>, Trouble> {
        let bytes = self.get(offset, count.saturating_mul(size_of::<T>() as u64), what)?;
        let records = pod::slice_from_all_bytes(&bytes).expect("records need no alignment");
        Ok(records.to_vec())
    }

    pub fn record<T: Pod>(&self, offset: u64, what: &str) -> Result<T, Trouble> {
        let bytes = self.get(offset, size_of::<T>() as u64, what)?;
        let (record, _) = pod::from_bytes(&bytes).expect("records need no alignment");
        Ok(*record)
    }
}

/// A range of a file, copied only if it spans blocks. `None` if one of them was not kept.
fn join(blocks: &Blocks, range: Range<u64>) -> Option<Cow<'_, [u8]>> {
    let mut joined = Vec::new();
    let mut position = range.start;
    while position < range.end {
        let block = blocks.get(&(position / BLOCK))?;
        let start = position % BLOCK;
        let left = range.end - position;
        let end = (start + left).min(BLOCK);
        let piece = block.get(start as usize..end as usize)?;
        if piece.len() as u64 == length_of(&range) {
            return Some(Cow::Borrowed(piece));
        }
        joined.reserve_exact(left as usize);
        joined.extend_from_slice(piece);
        position += piece.len() as u64;
    }
    Some(Cow::Owned(joined))
}

pub fn length_of(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// How many whole records of type `T` fit in a range.
pub fn count_in<T>(range: &Range<u64>) -> u64 {
    length_of(range) / size_of::<T>() as u64
}

/// The little-endian number of `N` bytes at `offset`.
pub fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    let mut wide = [0; 8];
    wide[..N].copy_from_slice(bytes.get(offset..)?.get(..N)?);
    Some(u64::from_le_bytes(wide))
}

/// The bytes from `offset` up to a NUL.
pub fn c_string(bytes: &[u8], offset: u64) -> Option<&[u8]> {
    let rest = bytes.get(usize::try_from(offset).ok()?..)?;
    Some(&rest[..memchr::memchr(0, rest)?])
}
