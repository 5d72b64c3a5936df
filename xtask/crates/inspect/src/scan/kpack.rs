//! The `.rocm_kpack_ref` section, which says where ROCm has moved a library's GPU code.
//!
//! It is a MessagePack map. Only one key is read, whose value is an array of strings.

use dunnage_store::path;
use memchr::memmem;

use crate::facts::Trouble;
use crate::gpu::GpuCode;

const KEY: &[u8] = b"kpack_search_paths";

// MessagePack's markers. A `fix` marker has the length added to it.
const FIXARRAY: u8 = 0x90;
const LAST_FIXARRAY: u8 = 0x9f;
const ARRAY_16: u8 = 0xdc;
const FIXSTR: u8 = 0xa0;
const LAST_FIXSTR: u8 = 0xbf;
const STR_8: u8 = 0xd9;
const STR_16: u8 = 0xda;

pub fn read(section: &[u8]) -> GpuCode {
    match search_paths(section) {
        Some(kpacks) if !kpacks.is_empty() => GpuCode {
            kpacks,
            ..GpuCode::default()
        },
        _ => {
            let why = "its kpack reference is in no known format";
            GpuCode::troubled(Trouble::unsupported(why))
        }
    }
}

fn search_paths(section: &[u8]) -> Option<Vec<String>> {
    let value = &section[memmem::find(section, KEY)? + KEY.len()..];
    let (count, mut rest) = match value {
        [marker @ FIXARRAY..=LAST_FIXARRAY, rest @ ..] => (marker - FIXARRAY, rest),
        // More than 255 paths are taken for a mistake.
        [ARRAY_16, 0, count, rest @ ..] => (*count, rest),
        _ => return None,
    };

    let mut paths = Vec::new();
    for _ in 0..count {
        let (text, after) = split_string(rest)?;
        paths.push(path::from_bytes(text));
        rest = after;
    }
    Some(paths)
}

/// The string at the start of `bytes`, and what follows it.
fn split_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = match bytes {
        [marker @ FIXSTR..=LAST_FIXSTR, rest @ ..] => (u16::from(marker - FIXSTR), rest),
        [STR_8, length, rest @ ..] => (u16::from(*length), rest),
        [STR_16, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]), rest),
        _ => return None,
    };
    rest.split_at_checked(length.into())
}
