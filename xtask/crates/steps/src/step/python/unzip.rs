//! Unpacks a wheel into the store, on every core.
//!
//! A zip describes each entry twice: before its data, and in a directory at the end. Where the two
//! disagree, a scanner and an installer can see different files, so such a wheel is refused.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use dunnage_oci::layer::Deflated;
use dunnage_store::{Content, Context, Entry, Result, Store, Tree, bad_input, disk, path, text};
use flate2::bufread::DeflateDecoder;
use flate2::{CrcReader, CrcWriter};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use zip::{CompressionMethod, ZipArchive};

const DAMAGED: &str = "the wheel is damaged";

/// A wheel that grows by more than this factor, to more than this size, is taken for a bomb.
const MAX_GROWTH: u64 = 200;
const HARMLESS_SIZE: u64 = 100_000_000;

const ENTRY_SIGNATURE: &[u8; 4] = b"PK\x03\x04";
const HEADER_SIZE: u64 = 30;
/// The flag of an entry whose checksum and sizes follow its data.
const HAS_DESCRIPTOR: u64 = 1 << 3;
/// With or without a signature, and with sizes of 32 or 64 bits.
const DESCRIPTOR_SIZES: [u64; 4] = [12, 16, 20, 24];
/// In place of a size that is in a Zip64 field.
const SEE_ZIP64: u64 = u32::MAX as u64;

/// Smaller files compress better together than each does in the wheel.
const WORTH_PASSING_ON: u64 = 32 << 10;

type Archive<'a> = ZipArchive<SharedFile<'a>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Unzipped {
    /// By their paths in the wheel.
    pub files: Tree,
    pub deflated: Vec<Deflated>,
}

/// An entry as the directory has it.
struct Listed {
    index: usize,
    name: String,
    raw_name: Vec<u8>,
    start: u64,
    data_start: u64,
    is_stored: bool,
    crc: u64,
    compressed_size: u64,
    size: u64,
    is_folder: bool,
    is_executable: bool,
}

/// An entry as the header before its data has it.
struct Header {
    raw_name: Vec<u8>,
    is_stored: bool,
    has_descriptor: bool,
    crc: u64,
    compressed_size: u64,
    size: u64,
    data_start: u64,
}

/// `file` holds `wheel`.
pub(super) fn into_store(store: &Store, file: &File, wheel: Content) -> Result<Unzipped> {
    let length = wheel.size;
    let reader = SharedFile {
        file,
        length,
        position: 0,
    };
    let mut archive = ZipArchive::new(reader.clone()).or_bad_input(DAMAGED)?;
    let mut entries = list(&mut archive)?;
    require_headers_agree(file, &entries, archive.central_directory_start())?;

    let total = entries
        .iter()
        .map(|it| it.size)
        .fold(0, u64::saturating_add);
    if total > HARMLESS_SIZE && total / MAX_GROWTH > length {
        let total = text::bytes(total);
        return Err(bad_input!(
            "it would unpack to {total}, over {MAX_GROWTH} times its size"
        ));
    }
    disk::require_space(store.root(), total)?;

    entries.retain(|entry| !entry.is_folder);
    entries.sort_by_key(|entry| Reverse(entry.size));
    let mut places = Tree::new();
    for entry in &entries {
        claim(&mut places, entry)?;
    }

    // A bridge hands the entries out in order, so the largest start first.
    let stored = entries.iter().par_bridge().map(|entry| {
        let stored = put(store, reader.clone(), entry).map_err(|it| it.within(&entry.name))?;
        Ok((entry.index, stored))
    });
    let stored: HashMap<_, _> = stored.collect::<Result<_>>()?;

    let worth_passing_on = entries.iter().filter(|entry| entry.is_worth_passing_on());
    let deflated = worth_passing_on.map(|entry| Deflated {
        file: stored[&entry.index].content,
        file_crc: entry.crc as u32,
        archive: wheel,
        start: entry.data_start,
        length: entry.compressed_size,
        stream_crc: stored[&entry.index].stream_crc,
    });
    Ok(Unzipped {
        files: places.map(|index| stored[index].content),
        deflated: deflated.collect(),
    })
}

impl Listed {
    /// A stream that saves little may have been written with no effort at all.
    fn is_worth_passing_on(&self) -> bool {
        let saves_enough = self.compressed_size < self.size - self.size / 64;
        !self.is_stored && self.size >= WORTH_PASSING_ON && saves_enough
    }
}

/// In the order of the file.
fn list(archive: &mut Archive) -> Result<Vec<Listed>> {
    let mut entries = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).or_bad_input(DAMAGED)?;
        let is_stored = entry.compression() == CompressionMethod::STORE;
        if !is_stored && entry.compression() != CompressionMethod::DEFLATE {
            return Err(bad_input!(
                "`{}` is neither stored nor deflated",
                entry.name()
            ));
        }
        entries.push(Listed {
            index,
            name: entry.name().into(),
            raw_name: entry.name_raw().into(),
            start: entry.header_start(),
            data_start: entry.data_start().expect("opening an entry finds its data"),
            is_stored,
            crc: entry.crc32().into(),
            compressed_size: entry.compressed_size(),
            size: entry.size(),
            is_folder: entry.is_dir(),
            is_executable: entry.unix_mode().is_some_and(|mode| mode & 0o111 != 0),
        });
    }
    entries.sort_by_key(|entry| entry.start);
    Ok(entries)
}

fn claim(places: &mut Tree<usize>, entry: &Listed) -> Result<()> {
    let name = &entry.name;
    if name.starts_with('/') || path::names(name).any(|part| part == "..") {
        return Err(bad_input!("`{name}` climbs out of the wheel"));
    }
    let place = path::normalize(name)?;
    if place == "/" || name.contains(char::is_control) {
        return Err(bad_input!("{name:?} cannot be the name of a file"));
    }
    let is_file = |above| places.get(above).is_some_and(|it| !it.is_folder());
    if places.get(&place).is_some() || path::ancestors(&place).any(is_file) {
        return Err(bad_input!("`{name}` collides with another of its entries"));
    }
    places.insert(place, Entry::file(entry.index, entry.is_executable));
    Ok(())
}

/// Walks the file from its start, as a reader of a stream would, and must meet just the `entries`.
fn require_headers_agree(file: &File, entries: &[Listed], directory_start: u64) -> Result<()> {
    let disagree = |about: &[u8]| {
        let about = String::from_utf8_lossy(about);
        bad_input!("its directory and its entries disagree about {about:?}")
    };
    let by_name: HashMap<_, _> = entries.iter().map(|it| (&it.raw_name, it)).collect();

    let mut position = 0;
    let mut met = 0;
    while position < directory_start {
        let header = Header::read(file, position).or_bad_input(DAMAGED)?;
        let Some(listed) = by_name.get(&header.raw_name) else {
            return Err(disagree(&header.raw_name));
        };
        // Some tools write a file twice. That is harmless only if it is the same both times.
        let is_repeat = listed.start != position;
        if !header.agrees_with(listed) || (is_repeat && header.has_descriptor) {
            return Err(disagree(&header.raw_name));
        }
        if !is_repeat {
            met += 1;
        }

        position = header.data_start.saturating_add(listed.compressed_size);
        if header.has_descriptor {
            let next = entries.get(met).map_or(directory_start, |it| it.start);
            if !DESCRIPTOR_SIZES.contains(&next.saturating_sub(position)) {
                return Err(disagree(&header.raw_name));
            }
            position = next;
        }
    }
    if met != entries.len() || position != directory_start {
        return Err(bad_input!("{DAMAGED}: its entries overlap"));
    }
    Ok(())
}

impl Header {
    fn read(file: &File, start: u64) -> io::Result<Self> {
        let mut bytes = [0; HEADER_SIZE as usize];
        file.read_exact_at(&mut bytes, start)?;
        if !bytes.starts_with(ENTRY_SIGNATURE) {
            return Err(io::Error::other(format!("no entry starts at byte {start}")));
        }
        let number = |at: usize, width: usize| {
            let digits = bytes[at..at + width].iter().rev();
            digits.fold(0, |number, byte| number << 8 | u64::from(*byte))
        };

        let name_length = number(26, 2);
        let extra_length = number(28, 2);
        let mut raw_name = vec![0; name_length as usize];
        file.read_exact_at(&mut raw_name, start + HEADER_SIZE)?;
        Ok(Self {
            raw_name,
            has_descriptor: number(6, 2) & HAS_DESCRIPTOR != 0,
            is_stored: number(8, 2) == 0,
            crc: number(14, 4),
            compressed_size: number(18, 4),
            size: number(22, 4),
            data_start: start + HEADER_SIZE + name_length + extra_length,
        })
    }

    fn agrees_with(&self, listed: &Listed) -> bool {
        let same_size = |ours, listed| ours == listed || ours == SEE_ZIP64;
        let same_data = self.crc == listed.crc
            && same_size(self.size, listed.size)
            && same_size(self.compressed_size, listed.compressed_size);
        self.is_stored == listed.is_stored && (self.has_descriptor || same_data)
    }
}

struct Stored {
    content: Content,
    /// Of the entry as the wheel holds it.
    stream_crc: u32,
}

fn put(store: &Store, wheel: SharedFile, entry: &Listed) -> Result<Stored> {
    // A small file is hashed first, so that it is not written if the store has it.
    if entry.size <= disk::BUFFER as u64 {
        let mut bytes = Vec::with_capacity(entry.size as usize);
        let stream_crc = extract(wheel, entry, &mut bytes).or_bad_input(DAMAGED)?;
        let content = store.put(&bytes)?;
        return Ok(Stored {
            content,
            stream_crc,
        });
    }
    let mut writer = store.blob_writer()?;
    let stream_crc = extract(wheel, entry, &mut writer).or_bad_input(DAMAGED)?;
    let content = writer.finish()?;
    Ok(Stored {
        content,
        stream_crc,
    })
}

/// Writes the file to `output`, and returns the checksum of the entry as the wheel holds it.
fn extract(mut wheel: SharedFile, entry: &Listed, output: impl Write) -> io::Result<u32> {
    wheel.position = entry.data_start;
    let stream = CrcReader::new(wheel.take(entry.compressed_size));
    let capacity = entry.compressed_size.min(disk::BUFFER as u64) as usize;
    let mut stream = BufReader::with_capacity(capacity, stream);

    // One byte more is enough to show that the entry is too long.
    let limit = entry.size.saturating_add(1);
    let mut output = CrcWriter::new(output);
    let mut copy = |data: &mut dyn Read| {
        let mut data = data.take(limit);
        disk::copy_about(limit, &mut data, &mut output).map(|()| limit - data.limit())
    };
    let size = match entry.is_stored || entry.compressed_size == 0 {
        true => copy(&mut stream)?,
        false => copy(&mut DeflateDecoder::new(&mut stream))?,
    };

    let has_bytes_left = stream.read(&mut [0])? > 0;
    if size != entry.size || has_bytes_left {
        return Err(io::Error::other("the entry is not of its stated size"));
    }
    if u64::from(output.crc().sum()) != entry.crc {
        return Err(io::Error::other("the entry does not have its checksum"));
    }
    Ok(stream.get_ref().crc().sum())
}

/// A reader with a position of its own, so that threads can share one open file.
#[derive(Clone)]
struct SharedFile<'a> {
    file: &'a File,
    length: u64,
    position: u64,
}

impl Read for SharedFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for SharedFile<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.length.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
