//! The formats whose first bytes hold all that is worth knowing.

use dunnage_store::path;
use object::elf::{self, FileHeader64, SectionHeader64};
use object::{LittleEndian as LE, pod};

use super::bytes::number;
use crate::facts::{Format, Trouble, Version};
use crate::gpu::{AMD_PROCESSOR_BITS, Code, Encoding, GpuCode};

/// From this ABI version on, a cubin has its compute capability in the second byte of its flags.
const CUBIN_ABI_WITH_MOVED_CAPABILITY: u8 = 8;

// The offsets of the fields in a metallib's header.
const METALLIB_PLATFORM: usize = 4;
const METALLIB_OS_MAJOR: usize = 12;
const METALLIB_OS_MINOR: usize = 14;
const METALLIB_SIZE: usize = 16;

const METALLIB_FOR_MACOS: u64 = 0x8001;

/// How much of a script Linux reads after the `#!`.
const SCRIPT_LINE: usize = 253;

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

/// `size` is that of the whole file. An ELF file that gets here is for a GPU.
pub fn read(head: &[u8], size: u64) -> Result<Option<Format>, Trouble> {
    let may_be_ptx =
        head.starts_with(b"//\n") || head.starts_with(b"//\r") || head.starts_with(b".v");
    if head.starts_with(&elf::ELFMAG) {
        let (code, version) = code_object(head, size)?;
        Ok(Some(kernels(code, version, size)))
    } else if head.starts_with(b"MTLB") {
        let format = metallib(head, size).ok_or_else(|| Trouble::cut_short(size))?;
        Ok(Some(format))
    } else if let Some(rest) = head.strip_prefix(b"#!") {
        Ok(script_line(rest).map(Format::Script))
    } else if head.starts_with(LFS_POINTER) {
        Ok(Some(Format::LfsPointer))
    } else if may_be_ptx {
        Ok(ptx(head).map(|(code, version)| kernels(code, Some(version), size)))
    } else {
        Ok(None)
    }
}

/// A file of one code object.
fn kernels(code: Code, version: Option<Version>, size: u64) -> Format {
    let mut gpu = GpuCode::default();
    if let Some(version) = version {
        let encoding = Encoding {
            version,
            is_zstd: false,
        };
        gpu.encodings.insert(code.clone(), encoding);
    }
    gpu.bytes.insert(code.clone(), size);
    gpu.fatbins.push((vec![code], 1));
    Format::Kernels(gpu)
}

/// A cubin with its version, as a fatbin would state it, or an AMD code object.
fn code_object(head: &[u8], size: u64) -> Result<(Code, Option<Version>), Trouble> {
    let Some(header) = whole_header(head, size) else {
        return Err(Trouble::cut_short(size));
    };
    let flags = u64::from(header.e_flags.get(LE).0);
    let abi_version = header.e_ident.abi_version;

    if header.e_machine.get(LE) == elf::EM_CUDA {
        let capability = if abi_version >= CUBIN_ABI_WITH_MOVED_CAPABILITY {
            (flags >> 8) & 0xff
        } else {
            flags & 0xff
        };
        let version = Version(1, abi_version.into());
        return Ok((Code::new(format!("sm_{capability}")), Some(version)));
    }
    let code = Code::from_amd_flags(flags, abi_version).ok_or_else(|| {
        let processor = flags & AMD_PROCESSOR_BITS;
        let why = format!("it is for an unknown AMD processor ({processor:#x})");
        Trouble::unsupported(why)
    })?;
    Ok((code, None))
}

/// The header of a code object, if the file reaches the end of the section headers, which are last.
fn whole_header(head: &[u8], size: u64) -> Option<&FileHeader64<LE>> {
    let (header, _) = pod::from_bytes::<FileHeader64<LE>>(head).ok()?;
    let length = u64::from(header.e_shnum.get(LE)) * size_of::<SectionHeader64<LE>>() as u64;
    let end = header.e_shoff.get(LE).saturating_add(length);
    (end <= size).then_some(header)
}

/// `None` if the file is shorter than its header says.
fn metallib(head: &[u8], size: u64) -> Option<Format> {
    if number::<8>(head, METALLIB_SIZE)? > size {
        return None;
    }
    if number::<2>(head, METALLIB_PLATFORM)? != METALLIB_FOR_MACOS {
        return Some(Format::Metallib(None));
    }
    let major = number::<2>(head, METALLIB_OS_MAJOR)? as u32;
    let minor = number::<2>(head, METALLIB_OS_MINOR)? as u32;
    Some(Format::Metallib(Some(Version(major, minor))))
}

/// The line after `#!`, without the blanks around it. As in Linux, a carriage return is no blank.
fn script_line(after_mark: &[u8]) -> Option<String> {
    let read = &after_mark[..after_mark.len().min(SCRIPT_LINE)];
    let line = read.split(|byte| matches!(byte, b'\n' | 0)).next()?;
    let line = path::from_bytes(line);
    let line = line.trim_matches([' ', '\t']);
    (!line.is_empty()).then(|| line.into())
}

/// PTX begins with the directives `.version` and `.target`, after any comments.
fn ptx(head: &[u8]) -> Option<(Code, Version)> {
    let text = str::from_utf8(head).ok()?;
    let mut directives = text.lines().filter(|line| line.starts_with('.'));
    let version = directives.next()?.strip_prefix(".version")?;
    let version = Version::parse(version.split_whitespace().next()?)?;
    let targets = directives.next()?.strip_prefix(".target")?;
    let first = targets.trim().split([',', ' ']).next()?;
    let capability = first.strip_prefix("sm_")?;
    Some((Code::new(format!("compute_{capability}")), version))
}
