//! glibc's `ld.so.cache`: a header, a table of entries, and the strings that they point to.

use dunnage_store::path;

use super::bytes::{c_string, number};
use crate::facts::{Format, Trouble};

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const ENTRY_COUNT: usize = 20;
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;

// The offsets of the fields in an entry.
const NAME: usize = 4;
const PATH: usize = 8;
const HWCAPS: usize = 16;

// Before glibc 2.32, a table in an older format came first.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_ENTRY_COUNT: usize = 12;
const OLD_HEADER_SIZE: usize = 16;
const OLD_ENTRY_SIZE: usize = 12;

/// Strings may overlap, so a small file could spell out any amount of text. A real one stays under
/// this many times its size.
const MAX_TEXT_PER_BYTE: usize = 4;

pub fn recognises(head: &[u8]) -> bool {
    head.starts_with(MAGIC) || head.starts_with(OLD_MAGIC)
}

pub fn read(file: &[u8]) -> Result<Format, Trouble> {
    match entries(file) {
        Some(entries) => Ok(Format::LoaderCache(entries)),
        None => Err(Trouble::damaged("its table of libraries cannot be read")),
    }
}

/// The name and path of each library. Those that run on any processor come first.
fn entries(file: &[u8]) -> Option<Vec<(String, String)>> {
    let cache = skip_old_table(file)?;
    if !cache.starts_with(MAGIC) {
        return None;
    }

    let mut budget = file.len() * MAX_TEXT_PER_BYTE;
    let mut string_at = |field: usize| {
        let text = c_string(cache, number::<4>(cache, field)?)?;
        budget = budget.checked_sub(text.len())?;
        Some(path::from_bytes(text))
    };

    let mut for_any_processor = Vec::new();
    let mut for_some_processors = Vec::new();
    for index in 0..number::<4>(cache, ENTRY_COUNT)? as usize {
        let entry = HEADER_SIZE + index * ENTRY_SIZE;
        let library = (string_at(entry + NAME)?, string_at(entry + PATH)?);
        if number::<8>(cache, entry + HWCAPS)? == 0 {
            for_any_processor.push(library);
        } else {
            for_some_processors.push(library);
        }
    }
    for_any_processor.append(&mut for_some_processors);
    Some(for_any_processor)
}

fn skip_old_table(file: &[u8]) -> Option<&[u8]> {
    if !file.starts_with(OLD_MAGIC) {
        return Some(file);
    }
    let count = number::<4>(file, OLD_ENTRY_COUNT)? as usize;
    let end = OLD_HEADER_SIZE + count * OLD_ENTRY_SIZE;
    file.get(end.next_multiple_of(8)..)
}
