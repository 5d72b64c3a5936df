//! The change that one tar entry's headers stand for.

use std::collections::BTreeMap;
use std::io::{self, Read};

use dunnage_store::{Entry, Kind, Result, bad_input, path};
use tar::{EntryType, Header};

use super::Change;
use super::entries::TAR_BLOCK;

pub(super) const WHITEOUT: &str = ".wh.";
pub(super) const XATTR: &str = "SCHILY.xattr.";
const OPAQUE: &str = ".wh..wh..opq";

/// What the headers say of a regular file.
#[derive(Clone, Copy)]
pub(super) struct FileHeader {
    pub size: u64,
    /// Whole seconds since 1970.
    pub modified: u64,
}

/// A path and what happens to it.
type NamedChange = (String, Change<FileHeader>);

/// `headers` are the bytes of the entry's extension headers, then of its own. An entry for the
/// root or for the archive as a whole changes nothing.
pub(super) fn describe(
    entry: &tar::Entry<impl Read>,
    headers: &[u8],
) -> io::Result<Option<NamedChange>> {
    let header = entry.header();
    if header.entry_type() == EntryType::XGlobalHeader {
        return Ok(None);
    }
    let name = path::normalize(&path::from_bytes(&entry.path_bytes()))?;
    if name == "/" {
        return Ok(None);
    }
    if let Some(whiteout) = whiteout(&name)? {
        return Ok(Some(whiteout));
    }

    let fields = header.as_old();
    let mode = zero_if_blank(&fields.mode, || header.mode())? & 0o7777;
    if header.entry_type() == EntryType::Link {
        let target = path::normalize(&link_target(entry))?;
        return Ok(Some((name, Change::Alias(target))));
    }

    let extended = Extended::parse(headers, &name)?;
    let mut described = match kind_of(entry, &name, extended.modified)? {
        Kind::Link(target) => Entry::link(target),
        kind => Entry::new(kind, mode),
    };
    let user = zero_if_blank(&fields.uid, || header.uid())?;
    let group = zero_if_blank(&fields.gid, || header.gid())?;
    described.owner = (
        extended.user.unwrap_or(user),
        extended.group.unwrap_or(group),
    );
    described.xattrs = extended.xattrs;
    Ok(Some((name, Change::Put(described))))
}

fn whiteout(name: &str) -> Result<Option<NamedChange>> {
    let folder = path::parent(name);
    let file = path::file_name(name);
    if file == OPAQUE {
        return Ok(Some((folder.into(), Change::Empty)));
    }
    match file.strip_prefix(WHITEOUT) {
        Some("" | "." | "..") => Err(bad_input!("`{name}` is a whiteout of nothing")),
        Some(hidden) => Ok(Some((path::join(folder, hidden), Change::Remove))),
        None => Ok(None),
    }
}

fn link_target(entry: &tar::Entry<impl Read>) -> String {
    path::from_bytes(&entry.link_name_bytes().unwrap_or_default())
}

fn kind_of(
    entry: &tar::Entry<impl Read>,
    name: &str,
    pax_time: Option<u64>,
) -> io::Result<Kind<FileHeader>> {
    let header = entry.header();
    Ok(match header.entry_type() {
        EntryType::Symlink => Kind::Link(link_target(entry)),
        EntryType::Directory => Kind::Folder,
        // The oldest tars have no type for folders.
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File(FileHeader {
                size: entry.size(),
                modified: pax_time.or(header.mtime().ok()).unwrap_or(0),
            })
        }
        EntryType::Char => device("char", header)?,
        EntryType::Block => device("block", header)?,
        EntryType::Fifo => Kind::Special("fifo".into()),
        other => return Err(bad_input!("`{name}` is of the unknown tar type {other:?}").into()),
    })
}

fn device(kind: &str, header: &Header) -> io::Result<Kind<FileHeader>> {
    let major = header.device_major()?.unwrap_or(0);
    let minor = header.device_minor()?.unwrap_or(0);
    Ok(Kind::Special(format!("{kind} {major}:{minor}")))
}

/// Makes `header` that of a device or a pipe, which [`Kind::Special`] describes as `what`.
pub(super) fn set_special(header: &mut Header, what: &str) -> io::Result<()> {
    let (kind, numbers) = what.split_once(' ').unwrap_or((what, "0:0"));
    header.set_entry_type(match kind {
        "char" => EntryType::Char,
        "block" => EntryType::Block,
        "fifo" => EntryType::Fifo,
        _ => return Err(bad_input!("a layer cannot hold a {what}").into()),
    });
    let (major, minor) = numbers.split_once(':').unwrap_or_default();
    header.set_device_major(major.parse().map_err(io::Error::other)?)?;
    header.set_device_minor(minor.parse().map_err(io::Error::other)?)
}

/// A field that was left blank is zero, as Go's tar reads it.
fn zero_if_blank<T: Default>(field: &[u8], parse: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if field.iter().all(|byte| matches!(byte, 0 | b' ')) {
        Ok(T::default())
    } else {
        parse()
    }
}

/// What an entry's PAX records say, besides the names and the size that the tar crate takes.
#[derive(Default)]
struct Extended {
    xattrs: BTreeMap<String, String>,
    modified: Option<u64>,
    user: Option<u64>,
    group: Option<u64>,
}

impl Extended {
    /// The tar crate cuts PAX records at line breaks, so it cannot read a value that holds one, as
    /// the capabilities `cap_dac_override,cap_fowner` do. They are parsed here instead.
    fn parse(headers: &[u8], name: &str) -> io::Result<Self> {
        let records = pax_records(headers)?;
        let mut rest = records.as_slice();
        let mut extended = Self::default();
        while !rest.is_empty() {
            let Some((key, value)) = take_pax_record(&mut rest) else {
                return Err(bad_input!("a PAX header is damaged").into());
            };
            if let Some(attribute) = key.strip_prefix(XATTR) {
                extended.xattrs.insert(attribute.into(), hex::encode(value));
            } else if key == "mtime" {
                extended.modified = whole_part(value);
            } else if key == "uid" {
                extended.user = whole_part(value);
            } else if key == "gid" {
                extended.group = whole_part(value);
            } else if key.starts_with("GNU.sparse.") {
                let error = bad_input!("`{name}` is a PAX sparse file, which layers must not hold");
                return Err(error.into());
            }
        }
        Ok(extended)
    }
}

fn whole_part(decimal: &[u8]) -> Option<u64> {
    let whole = str::from_utf8(decimal).ok()?.split('.').next()?;
    whole.parse().ok()
}

/// The data of the PAX headers among an entry's `headers`.
fn pax_records(headers: &[u8]) -> io::Result<Vec<u8>> {
    let extensions = &headers[..headers.len().saturating_sub(TAR_BLOCK)];
    let mut records = Vec::new();
    for extension in tar::Archive::new(extensions).entries()?.raw(true) {
        let mut extension = extension?;
        match extension.header().entry_type() {
            EntryType::XHeader => {
                extension.read_to_end(&mut records)?;
            }
            // This is the entry's own header. The blocks after it are its map of holes.
            EntryType::GNUSparse => break,
            _ => {}
        }
    }
    Ok(records)
}

/// Takes one `LENGTH KEY=VALUE\n` off the front. The length is that of the whole record.
fn take_pax_record<'a>(records: &mut &'a [u8]) -> Option<(String, &'a [u8])> {
    let space = records.iter().position(|byte| *byte == b' ')?;
    let length: usize = str::from_utf8(&records[..space]).ok()?.parse().ok()?;
    let record = records.split_off(..length)?;

    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((path::from_bytes(&pair[..equals]), &pair[equals + 1..]))
}
