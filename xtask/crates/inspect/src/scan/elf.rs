//! The facts of an ELF program or library.

use std::ops::Range;

use dunnage_store::Content;
use dunnage_store::path;
use memchr::{memchr, memmem};
use object::elf;

use super::bytes::{Bytes, c_string, length_of, number};
use super::dynamic::Dynamic;
use super::found::Sections;
use super::layout::{Header, Layout, Section};
use super::walker::Walker;
use super::{kpack, notes};
use crate::facts::{Elf, Rocr, Trouble, Version};
use crate::gpu::GpuCode;

/// The offset of `e_machine` in a header of either class.
const MACHINE: usize = 18;

/// Linux takes no longer name for an interpreter.
const MAX_INTERPRETER: u64 = 4096;

/// Real loaders have up to four.
const MAX_DEFAULT_FOLDERS: usize = 16;

/// The sections that compilers fill with fatbins and nothing else.
const FATBIN_SECTIONS: [&str; 2] = [".nv_fatbin", ".hip_fatbin"];

/// How the names begin of the large sections that are not searched for GPU code. Searching them
/// would mean reading all of every library, and `__nv_relfatbin` holds code only for a linker.
const ORDINARY_SECTIONS: [&str; 10] = [
    ".rodata",
    ".lrodata",
    ".data",
    ".ldata",
    ".eh_frame",
    ".gcc_except",
    ".got",
    ".gopclntab",
    ".noptrdata",
    "__nv_relfatbin",
];

/// Whether it is ELF for a processor, and not for a GPU.
pub fn recognises(head: &[u8]) -> bool {
    let machine = number::<2>(head, MACHINE).map(|number| elf::Machine(number as u16));
    head.starts_with(&elf::ELFMAG) && !matches!(machine, Some(elf::EM_CUDA | elf::EM_AMDGPU))
}

/// `None` is a file that is never loaded: an object file, a core dump or debugging information.
pub fn read(file: &Bytes, walker: Walker) -> Result<Option<Elf>, Trouble> {
    let header = Header::read(file)?;
    if !matches!(header.kind, elf::ET_EXEC | elf::ET_DYN) {
        return Ok(None);
    }
    let layout = Layout::read(header, file)?;
    // The loader reads no section header, so a file is sound without them.
    let sections = layout.sections(file).unwrap_or_default();
    if is_debugging_information(&sections) {
        return Ok(None);
    }

    let size = file.len();
    if let Some(end) = layout.segments.iter().map(|it| it.range.end).max()
        && end > size
    {
        let why = format!("it is cut short at {size} of at least {end} bytes");
        return Err(Trouble::damaged(why));
    }

    let mut facts = Elf {
        machine: layout.header.machine_name(),
        size,
        is_program: layout.header.kind == elf::ET_EXEC,
        flaw: layout.flaw(),
        needs_executable_stack: layout.needs_executable_stack(),
        largest_page: layout.largest_page(),
        ..Elf::default()
    };
    notes::describe(&layout, file, &mut facts);
    if let Some(range) = &layout.interpreter {
        facts.interpreter = Some(interpreter(file, range)?);
    }
    Dynamic::read(&layout, file)?.describe(&sections, &mut facts)?;
    if facts.soname.as_deref().is_some_and(names_glibc_loader) {
        let loader = file.whole()?;
        facts.default_folders = default_folders(&loader);
        facts.glibc_release = version_after(&loader, b" release version ").and_then(Version::parse);
    }
    facts.gpu = gpu_code(&layout, &sections, file, walker);
    Ok(Some(facts))
}

/// [`read`] for ROCr.
pub fn read_rocr(file: &Bytes, walker: Walker) -> Result<Option<Elf>, Trouble> {
    let Some(mut facts) = read(file, walker)? else {
        return Ok(None);
    };
    let whole = file.whole()?;
    facts.rocr = Some(Rocr {
        version: version_after(&whole, b"ROCR BUILD ID: \"").map(String::from),
        reads_cwsr_size: memmem::find(&whole, b"cwsr_size\0").is_some(),
        digest: Content::of(&whole).digest,
    });
    Ok(Some(facts))
}

/// The digits and dots that follow the first `label` in a file.
fn version_after<'a>(file: &'a [u8], label: &[u8]) -> Option<&'a str> {
    const LONGEST: usize = 32;
    let rest = &file[memmem::find(file, label)? + label.len()..];
    let mut words = rest.split(|byte| !byte.is_ascii_digit() && *byte != b'.');
    let version = words.next().filter(|it| (1..LONGEST).contains(&it.len()))?;
    str::from_utf8(version).ok()
}

/// Such a file has the headers of its program's code sections, but none of their bytes.
fn is_debugging_information(sections: &[Section]) -> bool {
    let has_code_section = |kind| sections.iter().any(|it| it.is_code && it.kind == kind);
    has_code_section(elf::SHT_NOBITS) && !has_code_section(elf::SHT_PROGBITS)
}

fn interpreter(file: &Bytes, range: &Range<u64>) -> Result<String, Trouble> {
    let length = length_of(range).min(MAX_INTERPRETER);
    let text = file.get(range.start, length, "interpreter")?;
    match c_string(&text, 0) {
        Some(name) => Ok(path::from_bytes(name)),
        None => Err(Trouble::damaged("the name of its interpreter has no end")),
    }
}

fn gpu_code(
    layout: &Layout,
    sections: &[Section],
    file: &Bytes,
    walker: Walker,
) -> Option<GpuCode> {
    let Some(names) = layout.section_names(sections, file) else {
        return walker.finish(file, None);
    };
    let section_named = |name: &str| {
        let mut with_bytes = sections.iter().filter(|it| it.kind != elf::SHT_NOBITS);
        with_bytes.find(|section| section.has_name(name, &names))
    };

    if let Some(reference) = section_named(".rocm_kpack_ref") {
        return Some(match reference.contents(file) {
            Ok(contents) => kpack::read(&contents),
            Err(trouble) => GpuCode::troubled(trouble),
        });
    }

    let mut searched = Sections::default();
    for section in FATBIN_SECTIONS.into_iter().filter_map(section_named) {
        searched.of_fatbins.push(section.range.clone());
    }
    for section in sections {
        let is_data = section.kind == elf::SHT_PROGBITS && section.is_loaded && !section.is_code;
        let mut known = ORDINARY_SECTIONS.iter().chain(&FATBIN_SECTIONS);
        if is_data && !known.any(|name| section.name_starts_with(name, &names)) {
            searched.add_other(section.range.clone());
        }
    }
    walker.finish(file, Some(&searched))
}

fn names_glibc_loader(soname: &str) -> bool {
    soname.starts_with("ld-linux") || soname.starts_with("ld64.so")
}

/// glibc's loader holds its default folders as a run of strings that begin and end with a slash.
/// The longest such run is taken.
fn default_folders(loader: &[u8]) -> Vec<String> {
    let mut runs = Vec::new();
    let mut run = Vec::new();
    for mut text in loader.split(|byte| *byte == 0) {
        // Whatever constant lies before the first string need not end in a NUL.
        if run.is_empty()
            && let Some(slash) = memchr(b'/', text)
        {
            text = &text[slash..];
        }
        if let Some(folder) = library_folder(text) {
            run.push(folder);
        } else if !run.is_empty() {
            runs.push(std::mem::take(&mut run));
        }
    }
    runs.push(run);

    let longest = runs.into_iter().max_by_key(Vec::len).unwrap_or_default();
    let folders = longest.into_iter().take(MAX_DEFAULT_FOLDERS);
    folders.map(path::from_bytes).collect()
}

/// `/usr/lib` for the text `/usr/lib/`.
fn library_folder(text: &[u8]) -> Option<&[u8]> {
    let folder = text.strip_suffix(b"/")?;
    let is_library_folder = folder.starts_with(b"/")
        && folder.iter().all(u8::is_ascii_graphic)
        && memmem::find(folder, b"lib").is_some();
    is_library_folder.then_some(folder)
}
