//! The outline of an ELF file: header, segments and sections, of either class and byte order.

use std::borrow::Cow;
use std::ops::Range;

use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Endianness, elf};

use super::bytes::{Bytes, count_in, length_of};
use crate::facts::Trouble;

pub type Elf32 = elf::FileHeader32<Endianness>;
pub type Elf64 = elf::FileHeader64<Endianness>;

/// The offset of the byte that says whether a file is 32-bit or 64-bit.
const CLASS: u64 = 4;

/// Real files have about a dozen.
const MAX_SEGMENTS: u64 = 1024;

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
}

pub struct Layout {
    pub header: Header,
    /// Those that are loaded.
    pub segments: Vec<Segment>,
    pub dynamic: Option<Range<u64>>,
    pub interpreter: Option<Range<u64>>,
}

pub struct Segment {
    pub range: Range<u64>,
    address: u64,
    pub is_writable: bool,
}

pub struct Section {
    name_offset: usize,
    pub kind: elf::SectionType,
    pub is_code: bool,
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
        })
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
        };
        for segment in segments {
            let range = span(segment.p_offset(endian), segment.p_filesz(endian));
            if range.is_empty() {
                continue;
            }
            match segment.p_type(endian) {
                elf::PT_DYNAMIC => layout.dynamic = Some(range),
                elf::PT_INTERP => layout.interpreter = Some(range),
                elf::PT_LOAD => layout.segments.push(Segment {
                    range,
                    address: segment.p_vaddr(endian).into(),
                    is_writable: segment.p_flags(endian).contains(elf::PF_W),
                }),
                _ => {}
            }
        }
        Ok(layout)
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

    pub fn contents<'a>(&self, file: &Bytes<'a>) -> Result<Cow<'a, [u8]>, Trouble> {
        file.get(self.range.start, length_of(&self.range), "sections")
    }
}
