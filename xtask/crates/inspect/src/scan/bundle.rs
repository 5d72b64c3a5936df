//! The header of a clang offload bundle, plain or compressed.
//!
//! A plain bundle begins with its magic string and the number of entries. Each entry then gives the
//! offset and size of a code object, and an ID that names its target.

use std::io::Read;
use std::ops::Range;

use super::bytes::number;
use crate::facts::Trouble;
use crate::gpu::Code;

const PLAIN: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
/// As much of a plain bundle's magic string as is searched for.
pub const PLAIN_START: &[u8] = PLAIN.split_at(8).0;
pub const COMPRESSED: &[u8] = b"CCOB";

/// What [`parse`] needs to begin with.
pub const SMALLEST_HEADER: usize = PLAIN.len();

const FIRST_ENTRY: usize = PLAIN.len() + 8;
/// An entry has three numbers before its ID.
const ENTRY_SIZE: usize = 3 * 8;
const MAX_ENTRIES: usize = 256;
const MAX_ID: usize = 256;

/// No more than this is ever decompressed, whatever size a bundle claims.
const MAX_HEADER: u64 = (FIRST_ENTRY + MAX_ENTRIES * (ENTRY_SIZE + MAX_ID)) as u64;

// The offsets of the fields in the header of a compressed bundle.
const VERSION: usize = 4;
const METHOD: usize = 6;
const SIZE: usize = 8;

// The methods of compression.
const ZLIB: u64 = 0;
const ZSTD: u64 = 1;

/// How much of a zlib bundle is read to get at its entries.
const ZLIB_PREFIX: u64 = 2048;

/// The header of a zstd frame with a window of 128 KiB, which is the largest size of a block.
const SMALL_ZSTD_FRAME: &[u8] = b"\x28\xb5\x2f\xfd\x00\x38";

pub enum Parsed {
    /// Call again with this many bytes.
    Needs(usize),
    Bundle {
        /// Each with the bytes that it takes.
        codes: Vec<(Code, u64)>,
        size: Option<u64>,
    },
}

/// Eight bytes are enough to tell.
pub fn recognises(head: &[u8]) -> bool {
    // Four letters can turn up by chance, so the two numbers after them must be small too.
    let is_small = |field| number::<2>(head, field).is_some_and(|value| value < 256);
    head.starts_with(PLAIN_START)
        || (head.starts_with(COMPRESSED) && is_small(VERSION) && is_small(METHOD))
}

/// `bytes` are the start of a bundle: at least [`SMALLEST_HEADER`] of them.
pub fn parse(bytes: &[u8]) -> Result<Parsed, Trouble> {
    if bytes.starts_with(COMPRESSED) {
        parse_compressed(bytes)
    } else {
        parse_plain(bytes)
    }
}

fn parse_plain(bytes: &[u8]) -> Result<Parsed, Trouble> {
    let bad_header = || Trouble::damaged("has a bad header");
    if !bytes.starts_with(PLAIN) {
        return Err(bad_header());
    }
    let Some(count) = number::<8>(bytes, PLAIN.len()) else {
        return Ok(Parsed::Needs(FIRST_ENTRY));
    };
    if count > MAX_ENTRIES as u64 {
        return Err(bad_header());
    }

    let mut ids = Vec::new();
    let mut size = 0;
    let mut position = FIRST_ENTRY;
    for _ in 0..count {
        let id_start = position + ENTRY_SIZE;
        let Some(entry) = PlainEntry::parse(bytes, position) else {
            return Ok(Parsed::Needs(id_start));
        };
        if entry.id_length > MAX_ID as u64 {
            return Err(bad_header());
        }
        let id_end = id_start + entry.id_length as usize;
        let Some(id) = bytes.get(id_start..id_end) else {
            return Ok(Parsed::Needs(id_end));
        };

        if entry.size > 0 && !id.starts_with(b"host-") {
            ids.push((id, entry.size));
        }
        size = entry.offset.saturating_add(entry.size).max(size);
        position = id_end;
    }

    let named = |(id, size)| Some((Code::from_bundle_id(&String::from_utf8_lossy(id))?, size));
    Ok(Parsed::Bundle {
        codes: fitted(ids.into_iter().filter_map(named).collect(), size),
        size: Some(size),
    })
}

/// Scales the sizes down, if together they are over `room`. They are in a bundle that is compressed
/// as a whole, or whose entries overlap.
fn fitted(mut codes: Vec<(Code, u64)>, room: u64) -> Vec<(Code, u64)> {
    let total: u128 = codes.iter().map(|(_, size)| u128::from(*size)).sum();
    if total > u128::from(room) {
        for (_, size) in &mut codes {
            *size = (u128::from(*size) * u128::from(room) / total) as u64;
        }
    }
    codes
}

struct PlainEntry {
    offset: u64,
    size: u64,
    id_length: u64,
}

impl PlainEntry {
    fn parse(bytes: &[u8], start: usize) -> Option<Self> {
        Some(Self {
            offset: number::<8>(bytes, start)?,
            size: number::<8>(bytes, start + 8)?,
            id_length: number::<8>(bytes, start + 16)?,
        })
    }
}

fn parse_compressed(bytes: &[u8]) -> Result<Parsed, Trouble> {
    let (header_size, size) = match number::<2>(bytes, VERSION) {
        Some(1) => (20, None),
        Some(2) => (24, number::<4>(bytes, SIZE)),
        Some(3) => (32, number::<8>(bytes, SIZE)),
        _ => {
            let why = "is a compressed bundle of an unknown version";
            return Err(Trouble::unsupported(why));
        }
    };
    let payload = bytes.get(header_size..).unwrap_or_default();

    let plain = match number::<2>(bytes, METHOD) {
        Some(ZLIB) => {
            let enough = size.unwrap_or(ZLIB_PREFIX).min(ZLIB_PREFIX) as usize;
            if bytes.len() < enough {
                return Ok(Parsed::Needs(enough));
            }
            read_header(flate2::bufread::ZlibDecoder::new(payload))
        }
        Some(ZSTD) => {
            let range = first_zstd_block(payload);
            let Some(block) = payload.get(range.clone()) else {
                return Ok(Parsed::Needs(header_size + range.end));
            };
            // The frame's own header may ask for a window of gigabytes. Its first block can refer
            // only to itself, so a small window will do.
            let decoder = zstd::Decoder::new(SMALL_ZSTD_FRAME.chain(block));
            decoder.map(read_header).unwrap_or_default()
        }
        _ => return Err(Trouble::unsupported("is compressed by an unknown method")),
    };

    match parse_plain(&plain) {
        Ok(Parsed::Bundle { codes, .. }) => Ok(Parsed::Bundle {
            codes: fitted(codes, size.unwrap_or(0)),
            size,
        }),
        _ => Err(Trouble::damaged("does not decompress to a bundle")),
    }
}

/// As much of a plain bundle's start as a decoder gives.
fn read_header(decoder: impl Read) -> Vec<u8> {
    let mut header = Vec::new();
    // The decoder has only the start of its input, so it is expected to fail after the entries.
    _ = decoder.take(MAX_HEADER).read_to_end(&mut header);
    header
}

/// Where the first block of a zstd frame lies (RFC 8878, section 3.1.1).
///
/// If `frame` is too short to tell, the range ends where the next field to be read does.
fn first_zstd_block(frame: &[u8]) -> Range<usize> {
    const DESCRIPTOR: usize = 4;
    const BLOCK_HEADER_SIZE: usize = 3;
    const RLE_BLOCK: u64 = 1;

    let Some(&descriptor) = frame.get(DESCRIPTOR) else {
        return 0..DESCRIPTOR + 1;
    };
    let start = DESCRIPTOR + 1 + optional_fields_size(descriptor);
    let content_start = start + BLOCK_HEADER_SIZE;
    let Some(block_header) = number::<BLOCK_HEADER_SIZE>(frame, start) else {
        return start..content_start;
    };

    let block_type = (block_header >> 1) & 0b11;
    let content_size = match block_type {
        RLE_BLOCK => 1,
        _ => (block_header >> 3) as usize,
    };
    start..content_start + content_size
}

/// The size of the fields that follow the descriptor in a zstd frame's header.
fn optional_fields_size(descriptor: u8) -> usize {
    let is_single_segment = descriptor & 0b10_0000 != 0;
    let window = if is_single_segment { 0 } else { 1 };
    let dictionary_id = [0, 1, 2, 4][usize::from(descriptor & 0b11)];
    let content_size = match descriptor >> 6 {
        0 if is_single_segment => 1,
        flag => [0, 2, 4, 8][usize::from(flag)],
    };
    window + dictionary_id + content_size
}
