//! The entries of an NVIDIA fatbin.

use memchr::memmem;

use super::bytes::number;
use crate::gpu::Code;

/// The magic number, version 1 and a header of 16 bytes. It lies on an 8-byte boundary.
pub const MAGIC: &[u8] = b"\x50\xed\x55\xba\x01\x00\x10\x00";

/// As much of an entry's header as every version has.
pub const ENTRY_HEADER: usize = 48;

const PTX: u64 = 1;
const CUBIN: u64 = 2;
const ZSTD: u64 = 0x8000;
const SUFFIXES: [(u64, &str); 2] = [(0x10_0000, "a"), (0x20_0000, "f")];

/// A cubin with no kernels takes about half of this.
const SMALL: u64 = 4096;

/// The code in an entry, if it is a cubin or PTX, and the entry's size.
pub fn entry(header: &[u8]) -> Option<(Option<Code>, u64)> {
    let header_size = number::<4>(header, 4).filter(|size| *size >= ENTRY_HEADER as u64)?;
    let (capability, flags) = (number::<4>(header, 28)?, number::<8>(header, 40)?);
    let suffix = SUFFIXES
        .iter()
        .find(|(bit, _)| flags & bit != 0)
        .map_or("", |(_, suffix)| suffix);
    let code = match number::<2>(header, 0)? {
        PTX => Some(Code::new(format!("compute_{capability}{suffix}"))),
        CUBIN => Some(Code::new(format!("sm_{capability}{suffix}"))),
        _ => None,
    };
    Some((code, header_size.checked_add(number::<8>(header, 8)?)?))
}

pub fn may_be_empty(header: &[u8], size: u64) -> bool {
    number::<2>(header, 0) == Some(CUBIN) && size <= SMALL
}

/// Linking with nvcc leaves a cubin for its default GPU even where there are no kernels. cuFFT, which makes its kernels
/// at run time, has no other.
pub fn has_no_kernels(entry: &[u8]) -> bool {
    let cubin = || {
        let payload = entry.get(number::<4>(entry, 4)? as usize..)?;
        match number::<8>(entry, 40)? & ZSTD {
            0 => Some(payload.to_vec()),
            _ => zstd::bulk::decompress(
                payload.get(..number::<4>(entry, 16)? as usize)?,
                SMALL as usize,
            )
            .ok(),
        }
    };
    // Each kernel has a section `.text.NAME`.
    let names = |cubin: &[u8], section: &[u8]| memmem::find(cubin, section).is_some();
    cubin().is_some_and(|cubin| {
        cubin.starts_with(b"\x7fELF") && names(&cubin, b"\0.nv.") && !names(&cubin, b".text.")
    })
}
