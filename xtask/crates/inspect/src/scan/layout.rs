//! The outline of an ELF file: header, segments and sections, of either class and byte order.

use std::borrow::Cow;
use std::ops::Range;

use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Endianness, elf};

use super::bytes::{Bytes, count_in, length_of};
use super::notes;
use crate::facts::{Flaw, Trouble};

pub type Elf32 = elf::FileHeader32<Endianness>;
pub type Elf64 = elf::FileHeader64<Endianness>;

/// The offset of the byte that says whether a file is 32-bit or 64-bit.
const CLASS: u64 = 4;

/// Real files have about a dozen.
const MAX_SEGMENTS: u64 = 1024;

/// Real files have up to three.
const MAX_NOTE_SEGMENTS: usize = 16;

// The sizes that a page has on Linux.
const SMALLEST_PAGE: u64 = 4 << 10;
const LARGEST_PAGE: u64 = 64 << 10;

/// The last ABI version that glibc takes in a file for GNU.
const LAST_GNU_ABI_VERSION: u8 = 3;

pub struct Header {
    pub is_64: bool,
    pub endian: Endianness,
    pub kind: elf::FileType,
    machine: elf::Machine,
    program_headers_start: u64,
    segment_count: u64,
    pub section_headers: Range<u64>,
    /// The index of the section that holds the names of the sections.
    names_section: usize,
    flaw: Option<Flaw>,
}

pub struct Layout {
    pub header: Header,
    /// Those that are loaded.
    pub segments: Vec<Segment>,
    pub dynamic: Option<Range<u64>>,
    pub interpreter: Option<Range<u64>>,
    /// Each segment of notes, with its alignment.
    pub notes: Vec<(Range<u64>, u64)>,
    /// `None` if no segment says.
    has_executable_stack: Option<bool>,
    pub tls_size: u64,
}

pub struct Segment {
    pub range: Range<u64>,
    address: u64,
    alignment: u64,
    pub is_writable: bool,
}

pub struct Section {
    name_offset: usize,
    pub kind: elf::SectionType,
    pub is_code: bool,
    pub is_loaded: bool,
    pub range: Range<u64>,
}

fn span(offset: impl Into<u64>, length: impl Into<u64>) -> Range<u64> {
    let offset = offset.into();
    offset..offset.saturating_add(length.into())
}

impl Header {
    pub fn read(file: &Bytes) -> Result<Self, Trouble> {
        let class: u8 = file.record(CLASS, "header")?;
        if class == elf::ELFCLASS64.0 {
            Self::read_as::<Elf64>(file)
        } else {
            Self::read_as::<Elf32>(file)
        }
    }

    fn read_as<E: FileHeader<Endian = Endianness>>(file: &Bytes) -> Result<Self, Trouble> {
        let header: E = file.record(0, "header")?;
        let endian = match header.endian() {
            Ok(endian) if header.is_supported() => endian,
            _ => return Err(Trouble::damaged("its header is not that of any ELF file")),
        };
        let section_count = u64::from(header.e_shnum(endian));
        let section_headers_size = section_count * size_of::<E::SectionHeader>() as u64;
        Ok(Self {
            is_64: header.is_type_64(),
            endian,
            kind: header.e_type(endian),
            machine: header.e_machine(endian),
            program_headers_start: header.e_phoff(endian).into(),
            segment_count: header.e_phnum(endian).into(),
            section_headers: span(header.e_shoff(endian), section_headers_size),
            names_section: header.e_shstrndx(endian).0.into(),
            flaw: Self::flaw_in(&header, endian),
        })
    }

    /// Follows `open_verify` in glibc's `dl-load.c`.
    fn flaw_in<E: FileHeader<Endian = Endianness>>(header: &E, endian: Endianness) -> Option<Flaw> {
        if usize::from(header.e_phentsize(endian)) != size_of::<E::ProgramHeader>() {
            return Some(Flaw::BadSegments);
        }
        let ident = header.e_ident();
        let last_abi_version = match ident.os_abi {
            elf::ELFOSABI_SYSV => 0,
            elf::ELFOSABI_GNU => LAST_GNU_ABI_VERSION,
            _ => return Some(Flaw::OtherSystem),
        };
        let is_odd = ident.abi_version > last_abi_version
            || ident.padding.iter().any(|byte| *byte != 0)
            || header.e_version(endian) != 1;
        is_odd.then_some(Flaw::OddHeader)
    }

    /// As OCI names it.
    pub fn machine_name(&self) -> String {
        match (self.machine, self.is_64, self.endian) {
            (elf::EM_X86_64, true, Endianness::Little) => "amd64".into(),
            (elf::EM_AARCH64, true, Endianness::Little) => "arm64".into(),
            (elf::EM_386, false, Endianness::Little) => "386".into(),
            (elf::EM_ARM, false, Endianness::Little) => "arm".into(),
            (elf::EM_PPC64, true, Endianness::Little) => "ppc64le".into(),
            (elf::EM_RISCV, true, Endianness::Little) => "riscv64".into(),
            (elf::EM_S390, true, Endianness::Big) => "s390x".into(),
            (other, true, _) => format!("64-bit machine {}", other.0),
            (other, false, _) => format!("32-bit machine {}", other.0),
        }
    }
}

impl Layout {
    pub fn read(header: Header, file: &Bytes) -> Result<Self, Trouble> {
        if header.is_64 {
            Self::read_as::<Elf64>(header, file)
        } else {
            Self::read_as::<Elf32>(header, file)
        }
    }

    fn read_as<E: FileHeader<Endian = Endianness>>(
        header: Header,
        file: &Bytes,
    ) -> Result<Self, Trouble> {
        let endian = header.endian;
        let count = header.segment_count;
        if count > MAX_SEGMENTS {
            return Err(Trouble::damaged(format!("it claims {count} segments")));
        }
        let segments: Vec<E::ProgramHeader> =
            file.records(header.program_headers_start, count, "program headers")?;

        let mut layout = Self {
            header,
            segments: Vec::new(),
            dynamic: None,
            interpreter: None,
            notes: Vec::new(),
            has_executable_stack: None,
            tls_size: 0,
        };
        for segment in segments {
            let range = span(segment.p_offset(endian), segment.p_filesz(endian));
            let alignment = segment.p_align(endian).into();
            match segment.p_type(endian) {
                elf::PT_GNU_STACK => {
                    layout.has_executable_stack = Some(segment.p_flags(endian).contains(elf::PF_X));
                }
                elf::PT_TLS => layout.tls_size = segment.p_memsz(endian).into(),
                _ if range.is_empty() => {}
                elf::PT_NOTE if length_of(&range) <= notes::MAX_SIZE => {
                    layout.notes.push((range, alignment))
                }
                elf::PT_DYNAMIC => layout.dynamic = Some(range),
                elf::PT_INTERP => layout.interpreter = Some(range),
                elf::PT_LOAD => layout.segments.push(Segment {
                    range,
                    address: segment.p_vaddr(endian).into(),
                    alignment,
                    is_writable: segment.p_flags(endian).contains(elf::PF_W),
                }),
                _ => {}
            }
        }
        layout.notes.truncate(MAX_NOTE_SEGMENTS);
        Ok(layout)
    }

    /// The gravest reason for a loader to refuse it.
    pub fn flaw(&self) -> Option<Flaw> {
        let is_misaligned = |segment: &Segment| segment.largest_mappable_page() < SMALLEST_PAGE;
        if self.segments.is_empty() || self.header.flaw == Some(Flaw::BadSegments) {
            Some(Flaw::BadSegments)
        } else if self.segments.iter().any(is_misaligned) {
            Some(Flaw::Misaligned)
        } else if self.header.kind == elf::ET_DYN && self.dynamic.is_none() {
            Some(Flaw::NoDynamicSection)
        } else {
            self.header.flaw
        }
    }

    /// On x86, a file that does not say gets an executable stack.
    pub fn needs_executable_stack(&self) -> bool {
        let is_x86 = matches!(self.header.machine, elf::EM_X86_64 | elf::EM_386);
        self.has_executable_stack.unwrap_or(is_x86)
    }

    /// The largest page that it is aligned for, if hosts with its processor may have larger ones.
    pub fn largest_page(&self) -> Option<u64> {
        if !matches!(self.header.machine, elf::EM_AARCH64 | elf::EM_PPC64) {
            return None;
        }
        let largest_for =
            |segment: &Segment| segment.largest_mappable_page().min(segment.alignment);
        let largest = self.segments.iter().map(largest_for).min()?;
        (largest < LARGEST_PAGE).then_some(largest.max(SMALLEST_PAGE))
    }

    pub fn sections(&self, file: &Bytes) -> Result<Vec<Section>, Trouble> {
        if self.header.is_64 {
            self.sections_as::<Elf64>(file)
        } else {
            self.sections_as::<Elf32>(file)
        }
    }

    fn sections_as<E: FileHeader<Endian = Endianness>>(
        &self,
        file: &Bytes,
    ) -> Result<Vec<Section>, Trouble> {
        let endian = self.header.endian;
        let range = &self.header.section_headers;
        let count = count_in::<E::SectionHeader>(range);
        let headers = file.records::<E::SectionHeader>(range.start, count, "section headers")?;
        let section = |header: &E::SectionHeader| Section {
            name_offset: header.sh_name(endian) as usize,
            kind: header.sh_type(endian),
            is_code: header.sh_flags(endian).contains(elf::SHF_EXECINSTR),
            is_loaded: header.sh_flags(endian).contains(elf::SHF_ALLOC),
            range: span(header.sh_offset(endian), header.sh_size(endian)),
        };
        Ok(headers.iter().map(section).collect())
    }

    /// The table that holds the names of the sections, if it is at hand.
    pub fn section_names<'a>(
        &self,
        sections: &[Section],
        file: &Bytes<'a>,
    ) -> Option<Cow<'a, [u8]>> {
        let section = sections.get(self.header.names_section)?;
        if section.kind != elf::SHT_STRTAB {
            return None;
        }
        section.contents(file).ok()
    }

    /// The part of the file from a loaded address to the end of its segment.
    pub fn locate(&self, address: u64) -> Option<Range<u64>> {
        // Where segments overlap, a later one is mapped over an earlier one.
        let mut segments = self.segments.iter().rev();
        segments.find_map(|segment| segment.locate(address))
    }
}

impl Segment {
    /// A segment is mapped by whole pages, so its offset and address must be alike within one.
    fn largest_mappable_page(&self) -> u64 {
        let distance = self.address.wrapping_sub(self.range.start);
        1 << (distance | LARGEST_PAGE).trailing_zeros()
    }

    fn locate(&self, address: u64) -> Option<Range<u64>> {
        let offset = address.checked_sub(self.address)?;
        if offset >= length_of(&self.range) {
            return None;
        }
        Some(self.range.start + offset..self.range.end)
    }
}

impl Section {
    /// Whether it is one of the tables of symbols, names or versions.
    pub fn is_table(&self) -> bool {
        matches!(
            self.kind,
            elf::SHT_DYNSYM
                | elf::SHT_STRTAB
                | elf::SHT_GNU_VERSYM
                | elf::SHT_GNU_VERDEF
                | elf::SHT_GNU_VERNEED
        )
    }

    /// `names` is what [`Layout::section_names`] gives.
    pub fn has_name(&self, name: &str, names: &[u8]) -> bool {
        // Looking for the end of the name first could mean a long search in a damaged table.
        let text = names.get(self.name_offset..).unwrap_or_default();
        text.starts_with(name.as_bytes()) && text.get(name.len()) == Some(&0)
    }

    pub fn name_starts_with(&self, prefix: &str, names: &[u8]) -> bool {
        let text = names.get(self.name_offset..).unwrap_or_default();
        text.starts_with(prefix.as_bytes())
    }

    pub fn contents<'a>(&self, file: &Bytes<'a>) -> Result<Cow<'a, [u8]>, Trouble> {
        file.get(self.range.start, length_of(&self.range), "sections")
    }
}
