//! Reads a `.deb` into the store.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufReader, Read};

use dunnage_store::{Content, Context, Entry, Kind, Result, Store, bad_input, disk, path, text};
use tar::EntryType;

use super::control::Paragraph;
use crate::extract;

/// A package may unpack to this many times its size, plus `FREE_SIZE`. Real ones stay under 50.
const MAX_EXPANSION: u64 = 200;
const FREE_SIZE: u64 = 256 << 20;
const MAX_CONTROL_FILE_SIZE: u64 = 32 << 20;
const PERMISSION_BITS: u32 = 0o7777;

pub struct Deb {
    pub control: Paragraph,
    /// The other files of `control.tar`, such as `postinst` and `md5sums`.
    pub control_files: BTreeMap<String, Entry>,
    /// In the archive's order, by the paths that it gives.
    pub entries: Vec<(String, Entry)>,
}

impl Deb {
    pub fn read(blob: Content, store: &Store) -> Result<Self> {
        let limit = FREE_SIZE + blob.size.saturating_mul(MAX_EXPANSION);
        let mut members = ar::Archive::new(extract::open_verified(store, blob)?);
        let mut control_entries = None;
        let mut entries = None;
        while let Some(member) = members.next_entry() {
            let member = member.or_bad_input("it is not a Debian package")?;
            let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
            let slot = match name.split_once(".tar") {
                Some(("control", _)) => &mut control_entries,
                Some(("data", _)) => &mut entries,
                _ => continue,
            };
            *slot = Some(read_tar(member, limit, store).or_bad_input(name)?);
        }
        let (Some(control_entries), Some(entries)) = (control_entries, entries) else {
            return Err(bad_input!("it lacks control.tar or data.tar"));
        };

        let mut control_files = BTreeMap::new();
        for (name, entry) in control_entries {
            match entry.as_file() {
                Some(file) if file.size > MAX_CONTROL_FILE_SIZE => {
                    return Err(bad_input!("its control file {name} is too large"));
                }
                Some(_) => control_files.insert(path::file_name(&name).into(), entry),
                None => continue,
            };
        }
        let mut deb = Self {
            control: Paragraph::default(),
            control_files,
            entries,
        };
        deb.control = Paragraph::parse(&deb.control_text("control", store)?)?;
        deb.control_files.remove("control");
        Ok(deb)
    }

    pub fn name(&self) -> &str {
        self.control.get("Package")
    }

    /// Empty if the package has no such file.
    pub fn control_text(&self, name: &str, store: &Store) -> Result<String> {
        match self.control_files.get(name).and_then(Entry::as_file) {
            Some(content) => Ok(String::from_utf8_lossy(&store.read_blob(*content)?).into()),
            None => Ok(String::new()),
        }
    }
}

fn read_tar(
    member: impl Read + Send,
    limit: u64,
    store: &Store,
) -> io::Result<Vec<(String, Entry)>> {
    let plain = extract::decompress(BufReader::with_capacity(disk::BUFFER, member))?;
    let mut archive = tar::Archive::new(plain.take(limit));
    let too_large = || bad_input!("it unpacks to more than {}", text::bytes(limit));

    let mut entries: Vec<(String, Entry)> = Vec::new();
    let mut positions = HashMap::new();
    for item in archive.entries()? {
        let mut item = item?;
        let name = path::normalize(&path::from_bytes(&item.path_bytes()))?;
        if name.contains('\n') || path::names(&name).any(|it| it.starts_with(".wh.")) {
            return Err(bad_input!("an image cannot hold the name {name:?}").into());
        }
        if item.raw_file_position().saturating_add(item.size()) > limit {
            return Err(too_large().into());
        }

        let target = path::from_bytes(&item.link_name_bytes().unwrap_or_default());
        let mut mode = item.header().mode()? & PERMISSION_BITS;
        let owner = (item.header().uid()?, item.header().gid()?);
        let kind = match item.header().entry_type() {
            EntryType::Directory => Kind::Folder,
            EntryType::Symlink => {
                mode = 0o777;
                Kind::Link(target)
            }
            EntryType::Link => {
                let position: Option<&usize> = positions.get(&path::normalize(&target)?);
                let position = position.ok_or_else(|| bad_input!("{name} links to no file"))?;
                entries[*position].1.kind.clone()
            }
            EntryType::Regular | EntryType::Continuous => {
                let content = store.put_stream(&mut item, None)?;
                if content.size != item.size() {
                    return Err(bad_input!("{name} is cut short").into());
                }
                positions.insert(name.clone(), entries.len());
                Kind::File(content)
            }
            _ => return Err(bad_input!("{name} is not a file, a folder or a link").into()),
        };
        let entry = Entry {
            owner,
            ..Entry::new(kind, mode)
        };
        entries.push((name, entry));
    }

    // The compressor's checksum comes after the end of the tar.
    let mut rest = archive.into_inner();
    io::copy(&mut rest, &mut io::sink())?;
    if rest.limit() == 0 {
        return Err(too_large().into());
    }
    Ok(entries)
}
