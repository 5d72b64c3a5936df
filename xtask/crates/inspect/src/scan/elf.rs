//! The outline of an ELF file: header, segments and sections, of either class and byte order.

use std::ops::Range;

use dunnage_store::path;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Endianness, elf};

use super::bytes::{Bytes, c_string, number};
use super::containers::Walker;
use super::dynamic::Dynamic;
use crate::facts::{Elf, Trouble};
use crate::gpu::GpuCode;

pub type Elf32 = elf::FileHeader32<Endianness>;
pub type Elf64 = elf::FileHeader64<Endianness>;

/// Real files have about a dozen.
const MAX_SEGMENTS: u64 = 1024;

pub struct Header {
    pub is_64: bool,
    pub endian: Endianness,
    kind: elf::FileType,
    machine: elf::Machine,
    segments: (u64, u64),
    pub sections: Range<u64>,
    section_names: usize,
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
    name: u64,
    pub kind: elf::SectionType,
    is_code: bool,
    pub range: Range<u64>,
}

/// Whether it is ELF for a processor, as against a GPU.
pub fn is_host_code(head: &[u8]) -> bool {
    head.starts_with(&elf::ELFMAG) && !matches!(number::<2>(head, 18), Some(190 | 224))
}

/// `None` is a file that is never loaded: an object file, a core dump or debugging information.
pub fn read(file: &Bytes, walker: Walker) -> Result<Option<Elf>, Trouble> {
    let header = Header::read(file)?;
    if ![elf::ET_EXEC, elf::ET_DYN].contains(&header.kind) {
        return Ok(None);
    }
    let layout = Layout::read(header, file)?;
    // The loader reads no section header, so a file is sound without them.
    let sections = layout.sections(file).unwrap_or_default();
    if sections
        .iter()
        .any(|section| section.is_code && section.kind == elf::SHT_NOBITS)
        && !sections
            .iter()
            .any(|section| section.is_code && section.kind == elf::SHT_PROGBITS)
    {
        return Ok(None);
    }
    if let Some(end) = layout
        .segments
        .iter()
        .map(|segment| segment.range.end)
        .max()
        .filter(|end| *end > file.len())
    {
        return Err(Trouble::damaged(format!(
            "it is cut short at {} of at least {end} bytes",
            file.len()
        )));
    }

    let is_program = layout.header.kind == elf::ET_EXEC;
    let mut facts = Elf {
        machine: layout.header.machine_name(),
        size: file.len(),
        is_program,
        ..Elf::default()
    };
    if let Some(range) = &layout.interpreter {
        let text = file.get(
            range.start,
            (range.end - range.start).min(4096),
            "interpreter",
        )?;
        let name = c_string(&text, 0)
            .ok_or_else(|| Trouble::damaged("the name of its interpreter has no end"))?;
        facts.interpreter = Some(path::from_bytes(name));
    }
    Dynamic::read(&layout, file)?.describe(&sections, &mut facts)?;
    if facts
        .soname
        .as_ref()
        .is_some_and(|name| name.starts_with("ld-linux") || name.starts_with("ld64.so"))
    {
        facts.default_folders = default_folders(&file.whole()?);
    }
    facts.gpu = gpu_code(&layout, &sections, file, walker);
    Ok(Some(facts))
}

fn gpu_code(
    layout: &Layout,
    sections: &[Section],
    file: &Bytes,
    walker: Walker,
) -> Option<GpuCode> {
    let names = sections
        .get(layout.header.section_names)
        .filter(|names| names.kind == elf::SHT_STRTAB);
    let Some(names) = names.and_then(|names| names.contents(file).ok()) else {
        return walker.finish(file, None);
    };
    let named = |name: &'static str| {
        let names = &names;
        let has_name = move |section: &&Section| {
            let rest = names
                .get(section.name as usize..)
                .and_then(|rest| rest.strip_prefix(name.as_bytes()));
            rest.is_some_and(|rest| rest.starts_with(b"\0"))
        };
        sections
            .iter()
            .filter(|section| section.kind != elf::SHT_NOBITS)
            .find(has_name)
    };
    if let Some(reference) = named(".rocm_kpack_ref") {
        return Some(
            reference
                .contents(file)
                .map_or_else(GpuCode::troubled, |text| {
                    super::small::kpack_reference(&text)
                }),
        );
    }
    let mut ranges: Vec<_> = [".nv_fatbin", ".hip_fatbin"]
        .into_iter()
        .filter_map(named)
        .map(|s| s.range.clone())
        .collect();
    ranges.sort_by_key(|range| range.start);
    walker.finish(file, Some(&ranges))
}

/// glibc's loader holds its default folders as a run of strings that begin and end with a slash.
fn default_folders(loader: &[u8]) -> Vec<String> {
    let is_folder =
        |text: &[u8]| matches!(text, [b'/', _, .., b'/']) && text.iter().all(u8::is_ascii_graphic);
    // Whatever constant lies before the first string need not end in a NUL.
    let from_slash = |text: &[u8]| memchr::memchr(b'/', text).map_or(0, |slash| text.len() - slash);
    let mut runs: Vec<Vec<&[u8]>> = vec![Vec::new()];
    for text in loader.split(|byte| *byte == 0) {
        let run = runs.last_mut().expect("there is always a run");
        let text = if run.is_empty() {
            &text[text.len() - from_slash(text)..]
        } else {
            text
        };
        if is_folder(text) && memchr::memmem::find(text, b"lib").is_some() {
            run.push(&text[..text.len() - 1]);
        } else if !run.is_empty() {
            runs.push(Vec::new());
        }
    }
    runs.into_iter()
        .max_by_key(Vec::len)
        .unwrap_or_default()
        .into_iter()
        .take(16)
        .map(path::from_bytes)
        .collect()
}

fn span(offset: impl Into<u64>, length: impl Into<u64>) -> Range<u64> {
    let offset = offset.into();
    offset..offset.saturating_add(length.into())
}

impl Header {
    pub fn read(file: &Bytes) -> Result<Self, Trouble> {
        if file.get(4, 1, "header")?[0] == 2 {
            Self::read_as::<Elf64>(file)
        } else {
            Self::read_as::<Elf32>(file)
        }
    }

    fn read_as<E: FileHeader<Endian = Endianness>>(file: &Bytes) -> Result<Self, Trouble> {
        let header: E = file.record(0, "header")?;
        let endian = header.endian().ok().filter(|_| header.is_supported());
        let endian =
            endian.ok_or_else(|| Trouble::damaged("its header is not that of any ELF file"))?;
        let section_bytes =
            u64::from(header.e_shnum(endian)) * size_of::<E::SectionHeader>() as u64;
        Ok(Self {
            is_64: header.is_type_64(),
            endian,
            kind: header.e_type(endian),
            machine: header.e_machine(endian),
            segments: (header.e_phoff(endian).into(), header.e_phnum(endian).into()),
            sections: span(header.e_shoff(endian), section_bytes),
            section_names: header.e_shstrndx(endian).0.into(),
        })
    }

    fn machine_name(&self) -> String {
        match (self.machine, self.is_64, self.endian) {
            (elf::EM_X86_64, true, Endianness::Little) => "amd64".into(),
            (elf::EM_AARCH64, true, Endianness::Little) => "arm64".into(),
            (elf::EM_386, false, Endianness::Little) => "386".into(),
            (elf::EM_ARM, false, Endianness::Little) => "arm".into(),
            (elf::EM_PPC64, true, Endianness::Little) => "ppc64le".into(),
            (elf::EM_RISCV, true, Endianness::Little) => "riscv64".into(),
            (elf::EM_S390, true, Endianness::Big) => "s390x".into(),
            (other, is_64, _) => format!("{}-bit machine {}", if is_64 { 64 } else { 32 }, other.0),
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
        let ((offset, count), endian) = (header.segments, header.endian);
        if count > MAX_SEGMENTS {
            return Err(Trouble::damaged(format!("it claims {count} segments")));
        }
        let mut layout = Self {
            header,
            segments: Vec::new(),
            dynamic: None,
            interpreter: None,
        };
        for segment in file.records::<E::ProgramHeader>(offset, count, "program headers")? {
            let range = span(segment.p_offset(endian), segment.p_filesz(endian));
            match segment.p_type(endian) {
                _ if range.is_empty() => {}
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
        let (range, endian) = (&self.header.sections, self.header.endian);
        let count = (range.end - range.start) / size_of::<E::SectionHeader>() as u64;
        let headers = file.records::<E::SectionHeader>(range.start, count, "section headers")?;
        let section = |header: &E::SectionHeader| Section {
            name: header.sh_name(endian).into(),
            kind: header.sh_type(endian),
            is_code: header.sh_flags(endian).contains(elf::SHF_EXECINSTR),
            range: span(header.sh_offset(endian), header.sh_size(endian)),
        };
        Ok(headers.iter().map(section).collect())
    }

    /// The part of the file from a loaded address to the end of its segment.
    pub fn locate(&self, address: u64) -> Option<Range<u64>> {
        self.segments.iter().rev().find_map(|segment| {
            let start = segment
                .range
                .start
                .checked_add(address.checked_sub(segment.address)?)?;
            segment
                .range
                .contains(&start)
                .then_some(start..segment.range.end)
        })
    }
}

impl Section {
    pub fn is_table(&self) -> bool {
        [
            elf::SHT_DYNSYM,
            elf::SHT_STRTAB,
            elf::SHT_GNU_VERSYM,
            elf::SHT_GNU_VERDEF,
            elf::SHT_GNU_VERNEED,
        ]
        .contains(&self.kind)
            && self.range.end - self.range.start < super::bytes::MAX_TABLE / 4
    }

    fn contents<'a>(&self, file: &Bytes<'a>) -> Result<std::borrow::Cow<'a, [u8]>, Trouble> {
        file.get(
            self.range.start,
            self.range.end - self.range.start,
            "sections",
        )
    }
}
