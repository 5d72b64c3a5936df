//! Formats that take a few lines each.

use dunnage_store::path;
use memchr::memmem;

use super::bytes::{c_string, number};
use crate::facts::{Format, Trouble, Version};
use crate::gpu::{Code, GpuCode};

const CACHE: &[u8] = b"glibc-ld.so.cache1.1";
const OLD_CACHE: &[u8] = b"ld.so-1.7.0";

/// The formats whose first bytes say it all.
pub fn from_head(head: &[u8], size: u64) -> Result<Option<Format>, Trouble> {
    let kernels = |code| {
        Format::Kernels(GpuCode {
            containers: vec![(vec![code], 1)],
            ..GpuCode::default()
        })
    };
    Ok(match head {
        [0x7f, b'E', b'L', b'F', ..] => Some(kernels(code_object(head, size)?)),
        [b'M', b'T', b'L', b'B', ..] => Some(metallib(head, size)?),
        [b'#', b'!', line @ ..] => {
            let line = line.split(|byte| *byte == b'\n').next().unwrap_or_default();
            let program = line
                .split(|byte| b" \t".contains(byte))
                .find(|word| !word.is_empty());
            program.map(|program| Format::Script(path::from_bytes(program)))
        }
        [b'/', b'/', b'\n' | b'\r', ..] | [b'.', b'v', ..] => ptx(head).map(kernels),
        _ => None,
    })
}

/// A cubin or an AMD code object.
fn code_object(head: &[u8], size: u64) -> Result<Code, Trouble> {
    let sections_end = number::<8>(head, 40)
        .zip(number::<2>(head, 60))
        .map(|(at, count)| at.saturating_add(count * 64));
    let flags = number::<4>(head, 48).filter(|_| sections_end.is_some_and(|end| end <= size));
    let flags =
        flags.ok_or_else(|| Trouble::damaged(format!("it is cut short at {size} bytes")))?;
    let abi_version = head[8];
    if number::<2>(head, 18) == Some(190) {
        return Ok(Code::new(format!(
            "sm_{}",
            (if abi_version >= 8 { flags >> 8 } else { flags }) & 0xff
        )));
    }
    let unknown = || {
        Trouble::unsupported(format!(
            "it is for an unknown AMD processor ({:#x})",
            flags & 0xff
        ))
    };
    Code::from_amd_flags(flags, abi_version).ok_or_else(unknown)
}

fn ptx(head: &[u8]) -> Option<Code> {
    let mut directives = str::from_utf8(head)
        .ok()?
        .lines()
        .filter(|line| line.starts_with('.'));
    directives.next()?.strip_prefix(".version")?;
    let target = directives
        .next()?
        .strip_prefix(".target")?
        .trim()
        .strip_prefix("sm_")?;
    Some(Code::new(format!(
        "compute_{}",
        target.split([',', ' ']).next()?
    )))
}

fn metallib(head: &[u8], size: u64) -> Result<Format, Trouble> {
    match (
        number::<2>(head, 4),
        number::<2>(head, 12),
        number::<2>(head, 14),
        number::<8>(head, 16),
    ) {
        (Some(platform), Some(major), Some(minor), Some(stated)) if stated <= size => Ok(
            Format::Metallib((platform == 0x8001).then_some(Version(major as u32, minor as u32))),
        ),
        _ => Err(Trouble::damaged(format!("it is cut short at {size} bytes"))),
    }
}

pub fn is_loader_cache(head: &[u8]) -> bool {
    head.starts_with(CACHE) || head.starts_with(OLD_CACHE)
}

/// Before glibc 2.32, a table in an older format came first.
pub fn loader_cache(file: &[u8]) -> Result<Format, Trouble> {
    let entries = || {
        let old_table = if file.starts_with(OLD_CACHE) {
            16 + number::<4>(file, 12)? as usize * 12
        } else {
            0
        };
        let cache = file
            .get(old_table.next_multiple_of(8)..)
            .filter(|cache| cache.starts_with(CACHE))?;
        let mut budget = file.len() * 4;
        let mut text = |at| {
            let text = c_string(cache, number::<4>(cache, at)?)?;
            budget = budget.checked_sub(text.len())?;
            Some(path::from_bytes(text))
        };
        let mut entries = Vec::new();
        for at in (0..number::<4>(cache, 20)? as usize).map(|index| 48 + index * 24) {
            let needs_cpu_features = number::<8>(cache, at + 16)? != 0;
            entries.push((needs_cpu_features, (text(at + 4)?, text(at + 8)?)));
        }
        entries.sort_by_key(|(needs_cpu_features, _)| *needs_cpu_features);
        Some(entries.into_iter().map(|(_, entry)| entry).collect())
    };
    entries()
        .map(Format::LoaderCache)
        .ok_or_else(|| Trouble::damaged("its table of libraries cannot be read"))
}

/// The search paths in a `.rocm_kpack_ref` section: a MessagePack map, in which they are an array of strings.
pub fn kpack_reference(section: &[u8]) -> GpuCode {
    const KEY: &[u8] = b"kpack_search_paths";
    let paths = || {
        let (count, mut rest) = match &section[memmem::find(section, KEY)? + KEY.len()..] {
            [short @ 0x91..=0x9f, rest @ ..] => (u16::from(short & 0xf), rest),
            [0xdc, 0, count @ 1..=255, rest @ ..] => (u16::from(*count), rest),
            _ => return None,
        };
        let path = |_| {
            let text;
            (text, rest) = match rest {
                [short @ 0xa0..=0xbf, rest @ ..] => rest.split_at_checked((short & 0x1f).into())?,
                [0xd9, length, rest @ ..] => rest.split_at_checked((*length).into())?,
                [0xda, high, low, rest @ ..] => {
                    rest.split_at_checked(u16::from_be_bytes([*high, *low]).into())?
                }
                _ => return None,
            };
            Some(path::from_bytes(text))
        };
        (0..count).map(path).collect()
    };
    match paths() {
        Some(kpacks) => GpuCode {
            kpacks,
            ..GpuCode::default()
        },
        None => GpuCode::troubled(Trouble::unsupported(
            "its kpack reference is in no known format",
        )),
    }
}
