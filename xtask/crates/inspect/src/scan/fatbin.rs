//! An NVIDIA fatbin: a header, and then entries that each have a header and a cubin or PTX.

use memchr::memmem;
use object::elf::ELFMAG;

use super::bytes::number;
use super::found::CodeObject;
use crate::facts::Version;
use crate::gpu::{Code, Encoding};

/// The magic number of four bytes, version 1, and the size of the header.
pub const MAGIC: &[u8] = b"\x50\xed\x55\xba\x01\x00\x10\x00";

pub const HEADER_SIZE: usize = 16;

/// As much of an entry's header as every version has.
pub const ENTRY_HEADER_SIZE: usize = 48;

/// The offsets of the fields in an entry's header.
mod field {
    pub const KIND: usize = 0;
    pub const HEADER_SIZE: usize = 4;
    pub const PAYLOAD_SIZE: usize = 8;
    pub const COMPRESSED_SIZE: usize = 16;
    pub const MINOR_VERSION: usize = 24;
    pub const MAJOR_VERSION: usize = 26;
    pub const CAPABILITY: usize = 28;
    pub const FLAGS: usize = 40;
}

// The kinds of entry.
const PTX: u64 = 1;
const CUBIN: u64 = 2;

// The flags of an entry.
const ZSTD: u64 = 0x8000;
const ARCHITECTURE_SPECIFIC: u64 = 0x10_0000;
const FAMILY_SPECIFIC: u64 = 0x20_0000;

/// A cubin with no kernels takes about half of this.
const LARGEST_EMPTY_CUBIN: u64 = 4096;

/// Whether it begins with a fatbin of any version.
pub fn recognises(head: &[u8]) -> bool {
    head.starts_with(&MAGIC[..4])
}

/// The size of a whole fatbin. Its header states the size of the entries, after [`MAGIC`].
pub fn size(header: &[u8]) -> u64 {
    let entries = number::<8>(header, MAGIC.len()).expect("a whole header");
    entries.saturating_add(HEADER_SIZE as u64)
}

pub struct Entry {
    /// `None` for an entry that is neither a cubin nor PTX.
    pub object: Option<CodeObject>,
    /// With its header.
    pub size: u64,
    /// It is a cubin, and small enough to have no kernels.
    pub may_be_empty: bool,
}

impl Entry {
    pub fn parse(header: &[u8]) -> Option<Self> {
        let header_size = number::<4>(header, field::HEADER_SIZE)?;
        if header_size < ENTRY_HEADER_SIZE as u64 {
            return None;
        }
        let size = header_size.checked_add(number::<8>(header, field::PAYLOAD_SIZE)?)?;
        let kind = number::<2>(header, field::KIND)?;
        let capability = number::<4>(header, field::CAPABILITY)?;
        let flags = number::<8>(header, field::FLAGS)?;

        let suffix = if flags & ARCHITECTURE_SPECIFIC != 0 {
            "a"
        } else if flags & FAMILY_SPECIFIC != 0 {
            "f"
        } else {
            ""
        };
        let code = match kind {
            PTX => Some(Code::new(format!("compute_{capability}{suffix}"))),
            CUBIN => Some(Code::new(format!("sm_{capability}{suffix}"))),
            _ => None,
        };
        let major = number::<2>(header, field::MAJOR_VERSION)? as u32;
        let minor = number::<2>(header, field::MINOR_VERSION)? as u32;
        let encoding = Some(Encoding {
            version: Version(major, minor),
            is_zstd: flags & ZSTD != 0,
        });
        Some(Self {
            object: code.map(|code| CodeObject { code, encoding }),
            size,
            may_be_empty: kind == CUBIN && size <= LARGEST_EMPTY_CUBIN,
        })
    }
}

/// Linking with nvcc leaves a cubin for its default GPU even where there are no kernels. cuFFT,
/// which makes its kernels at run time, has only such cubins.
pub fn has_no_kernels(entry: &[u8]) -> bool {
    let Some(cubin) = small_payload(entry) else {
        return false;
    };
    let contains = |text: &[u8]| memmem::find(&cubin, text).is_some();
    // Every cubin has sections named `.nv.*`, and each kernel adds one named `.text.NAME`.
    cubin.starts_with(&ELFMAG) && contains(b"\0.nv.") && !contains(b".text.")
}

fn small_payload(entry: &[u8]) -> Option<Vec<u8>> {
    let header_size = number::<4>(entry, field::HEADER_SIZE)?;
    let payload = entry.get(header_size as usize..)?;
    if number::<8>(entry, field::FLAGS)? & ZSTD == 0 {
        return Some(payload.to_vec());
    }
    let compressed_size = number::<4>(entry, field::COMPRESSED_SIZE)?;
    let compressed = payload.get(..compressed_size as usize)?;
    zstd::bulk::decompress(compressed, LARGEST_EMPTY_CUBIN as usize).ok()
}
