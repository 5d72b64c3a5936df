//! The entries of a layer's tar as changes, within limits.

use std::cell::RefCell;
use std::io::{self, Read};

use dunnage_store::{Entry, Kind, bad_input, path, text};
use tar::EntryType;

use super::Change;

pub(super) const WHITEOUT: &str = ".wh.";
pub(super) const XATTR: &str = "SCHILY.xattr.";
const OPAQUE: &str = ".wh..wh..opq";

const MAX_ENTRIES: usize = 2_000_000;
/// For the headers of one entry, which are held in memory, and for the padding after the last.
const MAX_OVERHEAD: usize = 4 << 20;

/// The zeros that fill the last tar block of an entry with `size` bytes of data.
pub(crate) fn padding(size: u64) -> &'static [u8] {
    &[0; 512][..(size.wrapping_neg() % 512) as usize]
}

/// How far a layer may expand: room for a large file of zeros, and beyond that far more than real data shrinks.
fn max_expanded(compressed: u64) -> u64 {
    compressed.saturating_mul(100).saturating_add(10 << 30)
}

/// Keeps a copy of what is read while `overhead` is `Some`, which is between one entry's data and the next's.
struct Tapped<'a, R> {
    plain: R,
    overhead: &'a RefCell<Option<Vec<u8>>>,
}

impl<R: Read> Read for Tapped<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.plain.read(buffer)?;
        if let Some(overhead) = &mut *self.overhead.borrow_mut() {
            overhead.extend(&buffer[..count]);
            if overhead.len() > MAX_OVERHEAD {
                return Err(bad_input!(
                    "over {} of headers or padding in a row",
                    text::bytes(MAX_OVERHEAD as u64)
                )
                .into());
            }
        }
        Ok(count)
    }
}

pub(super) fn parse(
    plain: impl Read,
    compressed_size: u64,
    mut on_entry: impl FnMut(String, Change<u64>, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let (overhead, limit, mut expanded) = (
        RefCell::new(Some(Vec::new())),
        max_expanded(compressed_size),
        0_u64,
    );
    let mut archive = tar::Archive::new(Tapped {
        plain,
        overhead: &overhead,
    });
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = match entry {
            // `umoci insert` leaves out the padding after the last file, and every runtime accepts that.
            Err(error) if error.to_string().contains("unexpected EOF during skip") => break,
            entry => entry?,
        };
        let before = overhead.take().unwrap_or_default();
        expanded = expanded
            .saturating_add(entry.size())
            .saturating_add(before.len() as u64);
        if expanded > limit {
            return Err(bad_input!(
                "it expands to over {}, the limit for its size",
                text::bytes(limit)
            )
            .into());
        }
        if count == MAX_ENTRIES {
            return Err(bad_input!("it has over {MAX_ENTRIES} entries").into());
        }
        if let Some((name, change)) = describe(&entry, &before[before.len() % 512..])? {
            on_entry(name, change, &mut entry)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        overhead.replace(Some(Vec::new()));
    }
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

fn describe(
    entry: &tar::Entry<impl Read>,
    headers: &[u8],
) -> io::Result<Option<(String, Change<u64>)>> {
    let header = entry.header();
    if header.entry_type() == EntryType::XGlobalHeader {
        return Ok(None);
    }
    let written = path::from_bytes(&entry.path_bytes());
    let name = path::normalize(&written)?;
    let folder = path::parent(&name);
    match path::file_name(&name) {
        "" => return Ok(None),
        OPAQUE => return Ok(Some((folder.into(), Change::Empty))),
        file => match file.strip_prefix(WHITEOUT) {
            Some("" | "." | "..") => {
                return Err(bad_input!("`{name}` is a whiteout of nothing").into());
            }
            Some(hidden) => return Ok(Some((path::join(folder, hidden), Change::Remove))),
            None => {}
        },
    }
    let target = path::from_bytes(&entry.link_name_bytes().unwrap_or_default());
    let device = |kind: &str| -> io::Result<_> {
        let (major, minor) = (
            header.device_major()?.unwrap_or(0),
            header.device_minor()?.unwrap_or(0),
        );
        Ok(Kind::Special(format!("{kind} {major}:{minor}")))
    };
    let (kind, mode) = match (
        header.entry_type(),
        number(&header.as_old().mode, || header.mode())? & 0o7777,
    ) {
        (EntryType::Link, _) => return Ok(Some((name, Change::Alias(path::normalize(&target)?)))),
        (EntryType::Symlink, _) => (Kind::Link(target), 0o777),
        (EntryType::Directory, mode) => (Kind::Folder, mode),
        (EntryType::Regular, mode) if written.ends_with('/') => (Kind::Folder, mode),
        (EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse, mode) => {
            (Kind::File(entry.size()), mode)
        }
        (EntryType::Char, mode) => (device("char")?, mode),
        (EntryType::Block, mode) => (device("block")?, mode),
        (EntryType::Fifo, mode) => (Kind::Special("fifo".into()), mode),
        (other, _) => {
            return Err(bad_input!("`{name}` is of the unknown tar type {other:?}").into());
        }
    };
    let owner = (
        number(&header.as_old().uid, || header.uid())?,
        number(&header.as_old().gid, || header.gid())?,
    );
    let mut described = Entry {
        owner,
        ..Entry::new(kind, mode)
    };
    for (key, value) in pax_records(headers)? {
        if let Some(attribute) = key.strip_prefix(XATTR) {
            described
                .xattrs
                .insert(attribute.into(), hex::encode(value));
        } else if key.starts_with("GNU.sparse.") {
            return Err(
                bad_input!("`{name}` is a PAX sparse file, which layers must not hold").into(),
            );
        }
    }
    Ok(Some((name, Change::Put(described))))
}

/// A field that was left blank is zero, as Go's tar reads it.
fn number<T: Default>(field: &[u8], parse: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if field.iter().all(|byte| matches!(byte, 0 | b' ')) {
        Ok(T::default())
    } else {
        parse()
    }
}

/// The PAX records among an entry's headers. The tar crate cuts them at line breaks, and so cannot read a value that
/// holds one, as the capabilities `cap_dac_override,cap_fowner` do.
fn pax_records(headers: &[u8]) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut bytes = Vec::new();
    for extension in tar::Archive::new(&headers[..headers.len().saturating_sub(512)])
        .entries()?
        .raw(true)
    {
        match extension? {
            mut pax if pax.header().entry_type() == EntryType::XHeader => {
                pax.read_to_end(&mut bytes)?
            }
            other if other.header().entry_type() == EntryType::GNUSparse => break,
            _ => continue,
        };
    }
    let (mut rest, mut records) = (&bytes[..], Vec::new());
    while !rest.is_empty() {
        let mut next = || {
            let space = rest.iter().position(|byte| *byte == b' ')?;
            let length: usize = str::from_utf8(&rest[..space]).ok()?.parse().ok()?;
            let record = rest
                .split_off(..length)?
                .get(space + 1..)?
                .strip_suffix(b"\n")?;
            let equals = record.iter().position(|byte| *byte == b'=')?;
            Some((
                path::from_bytes(&record[..equals]),
                record[equals + 1..].to_vec(),
            ))
        };
        records.push(next().ok_or_else(|| bad_input!("a PAX header is damaged"))?);
    }
    Ok(records)
}
