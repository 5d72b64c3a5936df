//! The load commands of a Mach-O file.
//!
//! A universal file has a slice for each architecture. A thin file is one slice.

use std::ops::Range;

use dunnage_store::path;
use object::read::macho::{LoadCommandVariant as Command, MachHeader};
use object::{LittleEndian as LE, macho};

use super::HEAD_SIZE;
use super::bytes::{Bytes, MIB};
use crate::facts::{MachO, Trouble, Version};

const THIN: &[u8] = b"\xcf\xfa\xed\xfe";
const UNIVERSAL: &[u8] = b"\xca\xfe\xba\xbe";

// Where the header of a universal file has the number of slices, and the offset of each.
const SLICE_COUNT: usize = 4;
const FIRST_SLICE_OFFSET: usize = 16;
const SLICE_RECORD_SIZE: usize = 20;

/// A Java class begins like a universal file, but has a version of 45 or more in place of the
/// number of slices.
const MAX_SLICES: u32 = 16;

/// The limit for the header and load commands of one slice.
const MAX_COMMANDS: u64 = MIB;

pub fn recognises(head: &[u8]) -> bool {
    !slice_starts(head).is_empty()
}

fn slice_starts(head: &[u8]) -> Vec<u64> {
    if head.starts_with(THIN) {
        return vec![0];
    }
    let word = |offset: usize| Some(u32::from_be_bytes(*head.get(offset..)?.first_chunk()?));
    match word(SLICE_COUNT) {
        Some(count @ 1..=MAX_SLICES) if head.starts_with(UNIVERSAL) => (0..count as usize)
            .filter_map(|slice| word(FIRST_SLICE_OFFSET + slice * SLICE_RECORD_SIZE))
            .map(u64::from)
            .collect(),
        _ => Vec::new(),
    }
}

/// The parts of the file that [`read`] needs.
pub fn header_ranges(head: &[u8]) -> Vec<Range<u64>> {
    let starts = slice_starts(head).into_iter().chain([0]);
    starts.map(|start| start..start + MAX_COMMANDS).collect()
}

/// `None` is a file that is never loaded.
pub fn read(file: &Bytes) -> Result<Option<MachO>, Trouble> {
    let head = file.get(0, file.len().min(HEAD_SIZE as u64), "header")?;
    let mut slices = Vec::new();
    for start in slice_starts(&head) {
        if let Some(slice) = read_slice(file, start)? {
            slices.push(slice);
        }
    }

    let machines = slices.iter().flat_map(|it| it.machines.clone()).collect();
    // The arm64 slice stands for the file. Without one, the last does.
    let chosen = slices.into_iter().max_by_key(|it| it.runs_on("arm64"));
    Ok(chosen.map(|slice| MachO { machines, ..slice }))
}

/// `None` is a slice that is not 64-bit, or that is never loaded.
fn read_slice(file: &Bytes, start: u64) -> Result<Option<MachO>, Trouble> {
    if *file.get(start, THIN.len() as u64, "header")? != *THIN {
        return Ok(None);
    }
    let header: macho::MachHeader64<LE> = file.record(start, "header")?;
    let is_program = match header.filetype(LE) {
        macho::MH_EXECUTE => true,
        macho::MH_DYLIB | macho::MH_BUNDLE => false,
        _ => return Ok(None),
    };
    let machine = match header.cputype(LE) {
        macho::CPU_TYPE_ARM64 => "arm64".into(),
        macho::CPU_TYPE_X86_64 => "amd64".into(),
        other => format!("processor {:#x}", other.0),
    };
    let mut facts = MachO {
        machines: vec![machine],
        is_program,
        ..MachO::default()
    };

    let length = size_of_val(&header) as u64 + u64::from(header.sizeofcmds(LE));
    let bytes = file.get(start, length.min(MAX_COMMANDS), "load commands")?;
    let Ok(slice_size) = read_commands(&header, &bytes, &mut facts) else {
        return Err(Trouble::damaged("it has a bad load command"));
    };
    if start.saturating_add(slice_size) > file.len() {
        return Err(Trouble::cut_short(file.len()));
    }
    Ok(Some(facts))
}

/// Fills in what the load commands say, and returns where in the slice the last segment ends.
fn read_commands(
    header: &macho::MachHeader64<LE>,
    bytes: &[u8],
    facts: &mut MachO,
) -> object::Result<u64> {
    let mut end = 0;
    let mut commands = header.load_commands(LE, bytes, 0)?;
    while let Some(command) = commands.next()? {
        let text = |name| command.string(LE, name).map(path::from_bytes);
        match command.variant()? {
            Command::Dylib(_) if command.cmd() == macho::LC_LOAD_WEAK_DYLIB => {}
            Command::Dylib(library) => facts.needed.push(text(library.dylib.name)?),
            Command::IdDylib(library) => facts.install_name = Some(text(library.dylib.name)?),
            Command::Rpath(rpath) => facts.rpaths.push(text(rpath.path)?),
            Command::BuildVersion(build, _) if facts.minimum_os.is_none() => {
                facts.minimum_os = Some(unpack(build.minos.get(LE)));
            }
            Command::VersionMin(minimum) => {
                facts.minimum_os = Some(unpack(minimum.version.get(LE)));
            }
            Command::LinkeditData(data) if command.cmd() == macho::LC_CODE_SIGNATURE => {
                facts.is_signed = data.datasize.get(LE) > 0;
            }
            Command::Segment64(segment, _) => {
                let offset = segment.fileoff.get(LE);
                let size = segment.filesize.get(LE);
                end = offset.saturating_add(size).max(end);
            }
            _ => {}
        }
    }
    Ok(end)
}

/// A packed version has 16 bits of major, 8 of minor and 8 of patch.
fn unpack(packed: macho::Version) -> Version {
    Version(packed.0 >> 16, (packed.0 >> 8) & 0xff)
}
