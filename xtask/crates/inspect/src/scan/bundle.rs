//! The header of a clang offload bundle, plain or compressed.

use std::io::Read;

use super::bytes::number;
use crate::facts::Trouble;
use crate::gpu::Code;

pub const PLAIN: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
pub const COMPRESSED: &[u8] = b"CCOB";
const MAX_ENTRIES: u64 = 256;
const MAX_ID: u64 = 256;
/// No more than this is ever decompressed, whatever size a bundle claims.
const MAX_HEADER: u64 = 32 + MAX_ENTRIES * (24 + MAX_ID);

pub enum Parsed {
    /// Call again with this many bytes.
    Needs(usize),
    Bundle {
        codes: Vec<Code>,
        size: Option<u64>,
    },
}

/// Eight bytes are enough to tell.
pub fn recognises(head: &[u8]) -> bool {
    head.starts_with(&PLAIN[..8])
        || (head.starts_with(COMPRESSED) && head.get(5) == Some(&0) && head.get(7) == Some(&0))
}

/// `bytes` are at least the first 24 of a bundle.
pub fn parse(bytes: &[u8]) -> Result<Parsed, Trouble> {
    if bytes.starts_with(COMPRESSED) {
        compressed(bytes)
    } else {
        plain(bytes)
    }
}

fn bad_header() -> Trouble {
    Trouble::damaged("has a bad header")
}

fn plain(bytes: &[u8]) -> Result<Parsed, Trouble> {
    if !bytes.starts_with(PLAIN) {
        return Err(bad_header());
    }
    let Some(count) = number::<8>(bytes, 24) else {
        return Ok(Parsed::Needs(32));
    };
    if count > MAX_ENTRIES {
        return Err(bad_header());
    }
    let (mut ids, mut at, mut size) = (Vec::new(), 32, 0);
    for _ in 0..count {
        let [Some(offset), Some(length), Some(id_length)] =
            [0, 8, 16].map(|field| number::<8>(bytes, at + field))
        else {
            return Ok(Parsed::Needs(at + 24));
        };
        if id_length > MAX_ID {
            return Err(bad_header());
        }
        let end = at + 24 + id_length as usize;
        let Some(id) = bytes.get(at + 24..end) else {
            return Ok(Parsed::Needs(end));
        };
        ids.extend((length > 0 && !id.starts_with(b"host-")).then_some(id));
        (at, size) = (end, offset.saturating_add(length).max(size));
    }
    let codes = ids
        .into_iter()
        .filter_map(|id| Code::from_bundle_id(&String::from_utf8_lossy(id)))
        .collect();
    Ok(Parsed::Bundle {
        codes,
        size: Some(size),
    })
}

fn compressed(bytes: &[u8]) -> Result<Parsed, Trouble> {
    let (header_size, size) = match number::<2>(bytes, 4) {
        Some(1) => (20, None),
        Some(2) => (24, number::<4>(bytes, 8)),
        Some(3) => (32, number::<8>(bytes, 8)),
        _ => {
            return Err(Trouble::unsupported(
                "is a compressed bundle of an unknown version",
            ));
        }
    };
    let payload = bytes.get(header_size..).unwrap_or_default();
    // The list of targets comes first, so an error for want of the rest of the payload does not matter.
    let mut header = Vec::new();
    match number::<2>(bytes, 6) {
        Some(0) => {
            let enough = size.unwrap_or(u64::MAX).min(2048) as usize;
            if bytes.len() < enough {
                return Ok(Parsed::Needs(enough));
            }
            _ = flate2::bufread::ZlibDecoder::new(payload)
                .take(MAX_HEADER)
                .read_to_end(&mut header);
        }
        Some(1) => {
            let block = first_zstd_block(payload);
            let Some(block) = payload.get(block.clone()) else {
                return Ok(Parsed::Needs(header_size + block.end));
            };
            // The frame's own header may ask for a window of gigabytes, but its first block can only refer to itself.
            let frame = b"\x28\xb5\x2f\xfd\x00\x38".chain(block);
            _ = zstd::Decoder::new(frame)
                .and_then(|decoder| decoder.take(MAX_HEADER).read_to_end(&mut header));
        }
        _ => return Err(Trouble::unsupported("is compressed by an unknown method")),
    }
    match plain(&header) {
        Ok(Parsed::Bundle { codes, .. }) => Ok(Parsed::Bundle { codes, size }),
        _ => Err(Trouble::damaged("does not decompress to a bundle")),
    }
}

/// Where the first block of a zstd frame lies, as far as the bytes at hand show (RFC 8878, section 3.1.1).
fn first_zstd_block(frame: &[u8]) -> std::ops::Range<usize> {
    let Some(descriptor) = frame.get(4).map(|byte| usize::from(*byte)) else {
        return 0..5;
    };
    let single_segment = descriptor >> 5 & 1;
    let start = 5
        + (1 - single_segment)
        + [0, 1, 2, 4][descriptor & 3]
        + [single_segment, 2, 4, 8][descriptor >> 6];
    let Some(header) = number::<3>(frame, start) else {
        return start..start + 3;
    };
    let is_one_byte_repeated = header >> 1 & 3 == 1;
    start
        ..start
            + 3
            + if is_one_byte_repeated {
                1
            } else {
                (header >> 3) as usize
            }
}
