//! Reads images in a tar. Members are read where they lie, so nothing is unpacked.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use dunnage_store::{Context, Entry, Result, Store, Tree, disk, path, progress};
use tar::EntryType;

use crate::BlobReader;
use crate::layer::{Compression, LooseFile, decompress};

#[derive(Clone)]
pub(super) enum Member {
    InTar {
        offset: u64,
        size: u64,
    },
    /// A document that the tar lacks, made in memory.
    Made(Vec<u8>),
}

pub struct Archive {
    file: Arc<File>,
    members: Tree<Member>,
}

impl Archive {
    /// Opens a tar. One that was compressed whole, as in `docker save | gzip`, is first expanded in
    /// the store.
    pub fn at(file: &Path, store: &Store) -> Result<Self> {
        let file = File::open(file).or_bad_input("cannot open it")?;
        let mut start = [0; Compression::MAGIC_LENGTH];
        file.read_exact_at(&mut start, 0)
            .or_bad_input("not an archive")?;
        if Compression::sniff(&start).is_none() {
            return Self::new(file);
        }

        let _spinner = progress::waiting("expanding the archive");
        let mut plain = store.anonymous_file()?;
        decompress(file)
            .and_then(|reader| disk::copy(reader, &mut plain))
            .or_bad_input("cannot expand it")?;
        Self::new(plain)
    }

    pub fn new(file: File) -> Result<Self> {
        let members = list_members(&file).or_bad_input("not a tar archive")?;
        Ok(Self {
            file: Arc::new(file),
            members,
        })
    }

    pub(super) fn member(&self, name: &str) -> Option<&Member> {
        let (_, entry) = self.members.resolve(name)?;
        entry.as_file()
    }

    pub(super) fn loose_file(&self, name: &str) -> Option<LooseFile> {
        let &Member::InTar { offset, .. } = self.member(name)? else {
            return None;
        };
        let stat = disk::Stat::from(&self.file.metadata().ok()?);
        Some(LooseFile { stat, offset })
    }

    pub(super) fn add(&mut self, name: &str, member: Member) {
        self.members
            .insert(format!("/{name}"), Entry::file(member, false));
    }

    pub(super) fn open(&self, name: &str) -> Option<BlobReader> {
        match self.member(name)?.clone() {
            Member::InTar { offset, size } => {
                let file = self.file.clone();
                Some(Box::new(ReadAt { file, offset }.take(size)))
            }
            Member::Made(bytes) => Some(Box::new(io::Cursor::new(bytes))),
        }
    }
}

fn list_members(mut file: &File) -> io::Result<Tree<Member>> {
    file.rewind()?;
    let mut members = Tree::new();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let name = path::normalize(&path::from_bytes(&entry.path_bytes()))?;
        let target = path::from_bytes(&entry.link_name_bytes().unwrap_or_default());
        let member = Member::InTar {
            offset: entry.raw_file_position(),
            size: entry.size(),
        };
        match entry.header().entry_type() {
            EntryType::Regular => members.insert(name, Entry::file(member, false)),
            EntryType::Symlink => members.insert(name, Entry::link(target)),
            // A hard link's target is named from the root.
            EntryType::Link => members.insert(name, Entry::link(format!("/{target}"))),
            _ => {}
        }
    }
    Ok(members)
}

/// Reads without moving the position that the threads share.
struct ReadAt {
    file: Arc<File>,
    offset: u64,
}

impl Read for ReadAt {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
