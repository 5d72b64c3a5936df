//! From the bytes of a file to its [`Facts`], as they stream past or through a memory map.

mod bundle;
mod bytes;
mod dynamic;
mod elf;
mod fatbin;
mod found;
mod head;
mod kept;
mod kpack;
mod layout;
mod loader_cache;
mod macho;
mod named;
mod notes;
mod strings;
mod symbol_table;
mod walker;

use std::fs::File;
use std::io::{self, Read};

use dunnage_store::disk::HostFile;
use dunnage_store::{Context, FileScanner, Result, path};

use self::bytes::{Bytes, MAX_WHOLE};
use self::found::Sections;
use self::kept::{KeptBlocks, Selection};
use self::named::Named;
use self::walker::Walker;
use crate::facts::{Facts, Format, Trouble};
use crate::packages::Database;

/// A file's kind shows in this many bytes.
const HEAD_SIZE: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum FileKind {
    Elf,
    RocmRuntime,
    MachO,
    /// A fatbin or an offload bundle on its own.
    Fatbins,
    LoaderCache,
    LoaderSettings,
    Accounts,
    Packages(Database),
    /// The head holds all there is to know, if anything.
    Other,
}

impl FileKind {
    fn of(head: &[u8], named: Named, size: u64) -> Self {
        if named == Named::LoaderSettings {
            Self::LoaderSettings
        } else if named == Named::Accounts {
            Self::Accounts
        } else if let Named::Packages(database) = named {
            Self::Packages(database)
        } else if named == Named::RocmRuntime && size <= MAX_WHOLE && elf::recognises(head) {
            Self::RocmRuntime
        } else if elf::recognises(head) {
            Self::Elf
        } else if macho::recognises(head) {
            Self::MachO
        } else if walker::recognises(head) {
            Self::Fatbins
        } else if loader_cache::recognises(head) {
            Self::LoaderCache
        } else {
            Self::Other
        }
    }

    /// The blocks of a stream that [`Self::read`] will need. `None` where the head is enough.
    fn blocks_to_keep(self, head: &[u8]) -> Option<Selection> {
        match self {
            Self::Elf => Some(Selection::elf()),
            Self::MachO => Some(Selection::Ranges(macho::header_ranges(head))),
            // The walker reads them as they pass.
            Self::Fatbins => Some(Selection::Ranges(Vec::new())),
            Self::RocmRuntime
            | Self::LoaderCache
            | Self::LoaderSettings
            | Self::Accounts
            | Self::Packages(_) => Some(Selection::whole_file()),
            Self::Other => None,
        }
    }

    /// For a stream, `walker` has seen the whole file. For a map, it has seen nothing yet.
    fn read(self, head: &[u8], file: &Bytes, walker: Walker) -> Result<Option<Format>, Trouble> {
        let format = match self {
            Self::Elf => elf::read(file, walker)?.map(|elf| Format::Elf(Box::new(elf))),
            Self::RocmRuntime => {
                elf::read_rocr(file, walker)?.map(|elf| Format::Elf(Box::new(elf)))
            }
            Self::MachO => macho::read(file)?.map(Format::MachO),
            Self::Fatbins => {
                let whole_file = 0..file.len();
                walker
                    .finish(file, Some(&Sections::only(whole_file)))
                    .map(Format::Kernels)
            }
            Self::LoaderCache => Some(loader_cache::read(&file.whole()?)?),
            Self::LoaderSettings => Some(Format::LoaderSettings(path::from_bytes(&file.whole()?))),
            Self::Accounts => Some(named::accounts(&file.whole()?)),
            // A database that is too large keeps nothing from loading, so it is no trouble.
            Self::Packages(database) => {
                let text = file.whole().ok();
                text.map(|text| Format::Packages(database.read(&text)))
            }
            Self::Other => head::read(head, file.len())?,
        };
        Ok(format)
    }
}

/// Learns the [`Facts`] of a file that passes once, and keeps only the blocks that they can be in.
pub struct Scanner {
    size: u64,
    named: Named,
    head: Vec<u8>,
    /// Set once the head is whole, if the rest of the file matters.
    body: Option<Box<Body>>,
}

/// What is gathered of a file whose head does not say it all.
struct Body {
    kind: FileKind,
    kept: KeptBlocks,
    walker: Walker,
}

impl Scanner {
    fn start_body(&mut self) {
        let kind = FileKind::of(&self.head, self.named, self.size);
        let Some(selection) = kind.blocks_to_keep(&self.head) else {
            return;
        };
        let mut body = Box::new(Body {
            kind,
            kept: KeptBlocks::new(self.size, selection),
            walker: Walker::for_stream(self.size),
        });
        body.feed(&self.head);
        self.body = Some(body);
    }
}

impl Body {
    fn feed(&mut self, mut bytes: &[u8]) {
        let may_hold_gpu_code = matches!(
            self.kind,
            FileKind::Elf | FileKind::RocmRuntime | FileKind::Fatbins
        );
        while !bytes.is_empty() {
            // Whatever the size of the pieces, what to keep is decided at the same offsets.
            let length = bytes.len().min(self.kept.left_in_block());
            let (piece, rest) = bytes.split_at(length);
            self.kept.feed(piece, self.walker.is_in_fatbin());
            if may_hold_gpu_code {
                self.walker.feed(piece);
            }
            bytes = rest;
        }
    }
}

impl FileScanner for Scanner {
    type Facts = Facts;
    const VERSION: &'static str = "facts-6";

    fn begin(path: &str, size: u64) -> Self {
        Self {
            size,
            named: Named::of(path),
            head: Vec::new(),
            body: None,
        }
    }

    fn feed(&mut self, mut bytes: &[u8]) {
        if self.head.len() < HEAD_SIZE {
            let length = bytes.len().min(HEAD_SIZE - self.head.len());
            let (head, rest) = bytes.split_at(length);
            self.head.extend_from_slice(head);
            if self.head.len() == HEAD_SIZE {
                self.start_body();
            }
            bytes = rest;
        }
        if let Some(body) = &mut self.body {
            body.feed(bytes);
        }
    }

    fn finish(mut self) -> Facts {
        // A short file never fills the head.
        if self.head.len() < HEAD_SIZE {
            self.start_body();
        }
        let format = match self.body {
            Some(body) => body.kind.read(&self.head, &body.kept.bytes(), body.walker),
            None => head::read(&self.head, self.size),
        };
        Facts::new(format)
    }
}

impl io::Write for Scanner {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.feed(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The facts that a [`Scanner`] gives, but without the checksum of GPU code, so that only the few
/// pages that hold them are read.
pub fn scan_file(path_in_tree: &str, file: &HostFile) -> Result<Facts> {
    let name = file.path.display();
    let opened = File::open(&file.path).or_bad_input(&name)?;
    let mut head = Vec::with_capacity(HEAD_SIZE);
    let mut start = (&opened).take(HEAD_SIZE as u64);
    start.read_to_end(&mut head).or_bad_input(&name)?;

    let kind = FileKind::of(&head, Named::of(path_in_tree), file.stat.size);
    if kind == FileKind::Other {
        return Ok(Facts::new(head::read(&head, file.stat.size)));
    }

    // SAFETY: the map is only read, with every offset checked. If another process cuts the file
    // short meanwhile, this one ends with SIGBUS, before anything has been written.
    let map = unsafe { memmap2::Mmap::map(&opened) }.or_failed(&name)?;
    let format = kind.read(&head, &Bytes::Mapped(&map), Walker::for_map());
    Ok(Facts::new(format))
}
