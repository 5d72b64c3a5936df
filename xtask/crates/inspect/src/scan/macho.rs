//! The load commands of a Mach-O file.

use std::ops::Range;

use dunnage_store::path;
use object::read::macho::{LoadCommandVariant as Command, MachHeader};
use object::{LittleEndian as LE, macho};

use super::bytes::Bytes;
use crate::facts::{MachO, Trouble, Version};

const THIN: &[u8] = b"\xcf\xfa\xed\xfe";
const UNIVERSAL: &[u8] = b"\xca\xfe\xba\xbe";
/// The limit for the header and load commands of one architecture.
const MAX_COMMANDS: u64 = 1 << 20;

pub fn recognises(head: &[u8]) -> bool {
    !starts(head).is_empty()
}

/// Where the part for each architecture begins.
fn starts(head: &[u8]) -> Vec<u64> {
    let word = |at: usize| Some(u32::from_be_bytes(*head.get(at..)?.first_chunk()?));
    match word(4) {
        _ if head.starts_with(THIN) => vec![0],
        // A Java class has the same magic number, and then a version of 45 or more.
        Some(count @ 1..=16) if head.starts_with(UNIVERSAL) => (0..count as usize)
            .filter_map(|part| word(16 + part * 20).map(u64::from))
            .collect(),
        _ => Vec::new(),
    }
}

pub fn header_ranges(head: &[u8]) -> Vec<Range<u64>> {
    starts(head)
        .into_iter()
        .chain([0])
        .map(|start| start..start + MAX_COMMANDS)
        .collect()
}

/// `None` is a file that is never loaded.
pub fn read(file: &Bytes) -> Result<Option<MachO>, Trouble> {
    let mut parts = Vec::new();
    for start in starts(&file.get(0, file.len().min(super::HEAD as u64), "header")?) {
        if *file.get(start, 4, "header")? == *THIN {
            parts.extend(part(file, start)?);
        }
    }
    let machines = parts
        .iter()
        .flat_map(|part| part.machines.clone())
        .collect();
    Ok(parts
        .into_iter()
        .max_by_key(|part| part.machines == ["arm64"])
        .map(|part| MachO { machines, ..part }))
}

fn part(file: &Bytes, start: u64) -> Result<Option<MachO>, Trouble> {
    let header: macho::MachHeader64<LE> = file.record(start, "header")?;
    if ![macho::MH_EXECUTE, macho::MH_DYLIB, macho::MH_BUNDLE].contains(&header.filetype(LE)) {
        return Ok(None);
    }
    let machine = match header.cputype(LE) {
        macho::CPU_TYPE_ARM64 => "arm64".into(),
        macho::CPU_TYPE_X86_64 => "amd64".into(),
        other => format!("processor {:#x}", other.0),
    };
    let mut facts = MachO {
        machines: vec![machine],
        is_program: header.filetype(LE) == macho::MH_EXECUTE,
        ..MachO::default()
    };
    let length = (size_of_val(&header) as u64 + u64::from(header.sizeofcmds(LE))).min(MAX_COMMANDS);
    let end = commands(
        &header,
        &file.get(start, length, "load commands")?,
        &mut facts,
    )
    .map_err(|_| Trouble::damaged("it has a bad load command"))?;
    if start.saturating_add(end) > file.len() {
        return Err(Trouble::damaged(format!(
            "it is cut short at {} bytes",
            file.len()
        )));
    }
    Ok(Some(facts))
}

/// Returns where the last segment ends.
fn commands(
    header: &macho::MachHeader64<LE>,
    bytes: &[u8],
    facts: &mut MachO,
) -> object::Result<u64> {
    let version = |packed: macho::Version| Some(Version(packed.0 >> 16, packed.0 >> 8 & 0xff));
    let (mut commands, mut end) = (header.load_commands(LE, bytes, 0)?, 0);
    while let Some(command) = commands.next()? {
        let text = |name| command.string(LE, name).map(path::from_bytes);
        match command.variant()? {
            Command::Dylib(_) if command.cmd() == macho::LC_LOAD_WEAK_DYLIB => {}
            Command::Dylib(library) => facts.needed.push(text(library.dylib.name)?),
            Command::IdDylib(library) => facts.install_name = Some(text(library.dylib.name)?),
            Command::Rpath(rpath) => facts.rpaths.push(text(rpath.path)?),
            Command::BuildVersion(build, _) => {
                facts.minimum_os = facts.minimum_os.or(version(build.minos.get(LE)))
            }
            Command::VersionMin(minimum) => facts.minimum_os = version(minimum.version.get(LE)),
            Command::LinkeditData(data) if command.cmd() == macho::LC_CODE_SIGNATURE => {
                facts.is_signed = data.datasize.get(LE) > 0;
            }
            Command::Segment64(segment, _) => {
                end = segment
                    .fileoff
                    .get(LE)
                    .saturating_add(segment.filesize.get(LE))
                    .max(end);
            }
            _ => {}
        }
    }
    Ok(end)
}
