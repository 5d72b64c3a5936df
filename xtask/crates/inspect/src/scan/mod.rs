//! From the bytes of a file to its [`Facts`], as they stream past or through a memory map.

mod bundle;
mod bytes;
mod containers;
mod dynamic;
mod elf;
mod fatbin;
mod kept;
mod macho;
mod small;

use std::fs::File;
use std::io::{self, Read};

use dunnage_store::disk::HostFile;
use dunnage_store::{Context, FileScanner, Result, path};

use self::bytes::Bytes;
use self::containers::Walker;
use self::kept::{Kept, Plan};
use crate::facts::{Facts, Format, Trouble};

/// A file's kind shows in this many bytes.
const HEAD: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Elf,
    MachO,
    /// A fatbin or an offload bundle on its own.
    Containers,
    LoaderCache,
    MuslPath,
    /// The head holds all there is to know, if anything.
    Other,
}

impl Kind {
    fn of(head: &[u8], is_musl_path: bool) -> Self {
        match head {
            _ if is_musl_path => Self::MuslPath,
            _ if elf::is_host_code(head) => Self::Elf,
            _ if macho::recognises(head) => Self::MachO,
            _ if containers::recognises(head) => Self::Containers,
            _ if small::is_loader_cache(head) => Self::LoaderCache,
            _ => Self::Other,
        }
    }

    /// `walked` has seen the whole file, or is to be given the parts that matter.
    fn read(self, head: &[u8], file: &Bytes, walked: Walker) -> Result<Option<Format>, Trouble> {
        Ok(match self {
            Self::Elf => elf::read(file, walked)?.map(|elf| Format::Elf(elf.into())),
            Self::MachO => macho::read(file)?.map(Format::MachO),
            Self::Containers => walked
                .finish(file, Some(std::slice::from_ref(&(0..file.len()))))
                .map(Format::Kernels),
            Self::LoaderCache => Some(small::loader_cache(&file.whole()?)?),
            Self::MuslPath => Some(Format::MuslPath(path::from_bytes(&file.whole()?))),
            Self::Other => small::from_head(head, file.len())?,
        })
    }
}

fn is_musl_path(path: &str) -> bool {
    path.ends_with(".path") && path::file_name(path).starts_with("ld-musl-")
}

/// Learns the [`Facts`] of a file that passes once, and keeps only the blocks that they can be in.
pub struct Scanner {
    size: u64,
    is_musl_path: bool,
    head: Vec<u8>,
    stage: Stage,
}

enum Stage {
    Head,
    Ignoring,
    Reading(Box<(Kind, Kept, Walker)>),
}

impl Scanner {
    fn classify(&mut self) {
        let kind = Kind::of(&self.head, self.is_musl_path);
        let plan = match kind {
            Kind::Other => return self.stage = Stage::Ignoring,
            Kind::Elf => Plan::elf(),
            Kind::MachO => Plan::Ranges(macho::header_ranges(&self.head)),
            Kind::Containers => Plan::Ranges(Vec::new()),
            Kind::LoaderCache | Kind::MuslPath => {
                Plan::Ranges(std::iter::once(0..bytes::MAX_WHOLE).collect())
            }
        };
        self.stage = Stage::Reading(
            (
                kind,
                Kept::new(self.size, plan),
                Walker::for_stream(self.size),
            )
                .into(),
        );
        self.stage.feed(&self.head);
    }
}

impl Stage {
    fn feed(&mut self, mut bytes: &[u8]) {
        let Self::Reading(reading) = self else { return };
        let (kind, kept, walker) = &mut **reading;
        while !bytes.is_empty() {
            // Whatever the size of the pieces, what to keep is decided at the same offsets.
            let (piece, rest) = bytes.split_at(kept.left_in_block().min(bytes.len()));
            kept.feed(piece, walker.is_in_container());
            if matches!(kind, Kind::Elf | Kind::Containers) {
                walker.feed(piece);
            }
            bytes = rest;
        }
    }
}

impl FileScanner for Scanner {
    type Facts = Facts;
    const VERSION: &'static str = "facts-2";

    fn begin(path: &str, size: u64) -> Self {
        Self {
            size,
            is_musl_path: is_musl_path(path),
            head: Vec::new(),
            stage: Stage::Head,
        }
    }

    fn feed(&mut self, mut bytes: &[u8]) {
        if matches!(self.stage, Stage::Head) {
            let (head, rest) = bytes.split_at(bytes.len().min(HEAD - self.head.len()));
            self.head.extend_from_slice(head);
            if self.head.len() == HEAD {
                self.classify();
            }
            bytes = rest;
        }
        self.stage.feed(bytes);
    }

    fn finish(mut self) -> Facts {
        if matches!(self.stage, Stage::Head) {
            self.classify();
        }
        let Stage::Reading(reading) = self.stage else {
            return Facts::new(small::from_head(&self.head, self.size));
        };
        let (kind, kept, walker) = *reading;
        Facts::new(kind.read(&self.head, &kept.bytes(), walker))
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

/// The facts that a [`Scanner`] gives, less the checksum of GPU code, from the few pages that hold them.
pub fn scan_file(path_in_tree: &str, file: &HostFile) -> Result<Facts> {
    let name = file.path.display();
    let mut head = Vec::with_capacity(HEAD);
    let opened = File::open(&file.path).or_bad_input(&name)?;
    (&opened)
        .take(HEAD as u64)
        .read_to_end(&mut head)
        .or_bad_input(&name)?;
    let kind = Kind::of(&head, is_musl_path(path_in_tree));
    if kind == Kind::Other {
        return Ok(Facts::new(small::from_head(&head, file.stat.size)));
    }
    // SAFETY: the map is only read, with every offset checked. A file that another process cuts short meanwhile ends
    // this one with SIGBUS, before anything has been written.
    let map = unsafe { memmap2::Mmap::map(&opened) }.or_failed(&name)?;
    Ok(Facts::new(kind.read(
        &head,
        &Bytes::Mapped(&map),
        Walker::for_map(),
    )))
}
