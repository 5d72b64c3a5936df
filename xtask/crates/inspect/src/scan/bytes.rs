//! Reads from a file of which all, or only some blocks, are at hand. Every read is checked.

use std::borrow::Cow;
use std::collections::BTreeMap;

use object::pod::{self, Pod};

use crate::facts::Trouble;

/// The unit in which a stream is kept or dropped.
pub const BLOCK: u64 = 256 << 10;

/// The limit for a file that is read whole.
pub const MAX_WHOLE: u64 = 16 << 20;

/// The limit for one table. The largest in real libraries are the symbol names of TensorFlow, at about half of it.
pub const MAX_TABLE: u64 = 128 << 20;

pub enum Bytes<'a> {
    Mapped(&'a [u8]),
    /// The size of the file, and blocks by their number.
    Blocks(u64, &'a BTreeMap<u64, Vec<u8>>),
}

impl<'a> Bytes<'a> {
    pub fn len(&self) -> u64 {
        match self {
            Self::Mapped(all) => all.len() as u64,
            Self::Blocks(size, _) => *size,
        }
    }

    /// `what` names the bytes for an error.
    pub fn get(&self, offset: u64, length: u64, what: &str) -> Result<Cow<'a, [u8]>, Trouble> {
        let end = offset.checked_add(length).filter(|end| *end <= self.len());
        let end = end.ok_or_else(|| Trouble::damaged(format!("it ends before its {what}")))?;
        if length > MAX_TABLE {
            return Err(Trouble::unsupported(format!(
                "the size of its {what} is over {} MiB",
                MAX_TABLE >> 20
            )));
        }
        let blocks = match self {
            Self::Mapped(all) => return Ok(Cow::Borrowed(&all[offset as usize..end as usize])),
            Self::Blocks(_, blocks) => *blocks,
        };
        let (mut joined, mut at) = (Vec::new(), offset);
        while at < end {
            let within = (at % BLOCK) as usize..(at % BLOCK + end - at).min(BLOCK) as usize;
            let piece = blocks
                .get(&(at / BLOCK))
                .and_then(|block| block.get(within));
            let piece = piece.ok_or_else(|| {
                Trouble::unsupported(format!(
                    "one pass over it missed its {what}; unpack it and check the folder"
                ))
            })?;
            if piece.len() as u64 == length {
                return Ok(Cow::Borrowed(piece));
            }
            joined.reserve_exact((end - at) as usize);
            joined.extend_from_slice(piece);
            at += piece.len() as u64;
        }
        Ok(Cow::Owned(joined))
    }

    pub fn whole(&self) -> Result<Cow<'a, [u8]>, Trouble> {
        if self.len() > MAX_WHOLE {
            return Err(Trouble::unsupported(format!(
                "it is over {} MiB",
                MAX_WHOLE >> 20
            )));
        }
        self.get(0, self.len(), "contents")
    }

    pub fn records<T: Pod>(&self, offset: u64, count: u64, what: &str) -> Result<Vec<T>, Trouble> {
        let bytes = self.get(offset, count.saturating_mul(size_of::<T>() as u64), what)?;
        Ok(pod::slice_from_all_bytes(&bytes)
            .expect("whole records, which need no alignment")
            .to_vec())
    }

    pub fn record<T: Pod>(&self, offset: u64, what: &str) -> Result<T, Trouble> {
        let bytes = self.get(offset, size_of::<T>() as u64, what)?;
        Ok(*pod::from_bytes(&bytes)
            .expect("a whole record, which needs no alignment")
            .0)
    }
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
