//! The dynamic section of an ELF file: what the loader reads.

use std::ops::Range;

use object::Endianness;
use object::elf::{self, DynamicTag};
use object::read::elf::{Dyn, FileHeader};

use super::bytes::{Bytes, MAX_TABLE, MIB, count_in};
use super::layout::{Elf32, Elf64, Layout, Section};
use super::strings::Strings;
use super::symbol_table;
use crate::facts::{Elf, Trouble};

const MAX_ENTRIES: u64 = 4096;

/// The tags that point to the tables of symbols.
const TABLES: [DynamicTag; 7] = [
    elf::DT_STRTAB,
    elf::DT_SYMTAB,
    elf::DT_HASH,
    elf::DT_GNU_HASH,
    elf::DT_VERSYM,
    elf::DT_VERDEF,
    elf::DT_VERNEED,
];

pub struct Dynamic<'a> {
    pub layout: &'a Layout,
    pub file: &'a Bytes<'a>,
    entries: Vec<(DynamicTag, u64)>,
}

impl<'a> Dynamic<'a> {
    /// A static program has no entries.
    pub fn read(layout: &'a Layout, file: &'a Bytes<'a>) -> Result<Self, Trouble> {
        let endian = layout.header.endian;
        let entries = match &layout.dynamic {
            None => Vec::new(),
            Some(range) if layout.header.is_64 => read_entries::<Elf64>(file, range, endian)?,
            Some(range) => read_entries::<Elf32>(file, range, endian)?,
        };
        Ok(Self {
            layout,
            file,
            entries,
        })
    }

    /// Where a tag is repeated, the last one counts.
    fn value(&self, wanted: DynamicTag) -> Option<u64> {
        let (_, value) = self.entries.iter().rfind(|(tag, _)| *tag == wanted)?;
        Some(*value)
    }

    /// Where in the file the table with this tag begins, if there is one.
    pub fn table(&self, tag: DynamicTag) -> Result<Option<u64>, Trouble> {
        let Some(address) = self.value(tag) else {
            return Ok(None);
        };
        match self.layout.locate(address) {
            Some(range) => Ok(Some(range.start)),
            None => Err(Trouble::damaged("its dynamic section points outside it")),
        }
    }

    /// Ranges that are sure to hold the tables.
    pub fn table_ranges(&self) -> Vec<Range<u64>> {
        // Only the strings have a stated size, and no other table is much larger.
        let strings_size = self.value(elf::DT_STRSZ).unwrap_or(0).min(MAX_TABLE);
        let largest = strings_size * 4 + MIB;
        TABLES
            .into_iter()
            .filter_map(|tag| self.layout.locate(self.value(tag)?))
            .map(|range| range.start..range.end.min(range.start.saturating_add(largest)))
            .collect()
    }

    /// Fills in what the dynamic section and its tables say.
    pub fn describe(&self, sections: &[Section], facts: &mut Elf) -> Result<(), Trouble> {
        let Some(start) = self.table(elf::DT_STRTAB)? else {
            return Ok(());
        };
        let size = self.value(elf::DT_STRSZ).unwrap_or(0);
        let strings = Strings::new(self.file.get(start, size, "string table")?);

        let text = |tag| self.value(tag).map(|it| strings.path(it)).transpose();
        facts.soname = text(elf::DT_SONAME)?;
        facts.rpath = text(elf::DT_RPATH)?;
        facts.runpath = text(elf::DT_RUNPATH)?;
        for &(tag, offset) in &self.entries {
            if matches!(tag, elf::DT_NEEDED | elf::DT_FILTER) {
                facts.needed.push(strings.path(offset)?);
            }
        }

        if self.value(elf::DT_FLAGS).unwrap_or(0) & elf::DF_STATIC_TLS.0 != 0 {
            facts.static_tls = self.layout.tls_size;
        }

        let flags = self.value(elf::DT_FLAGS_1).unwrap_or(0);
        facts.forbids_dlopen = flags & elf::DF_1_NOOPEN.0 != 0;
        facts.shuns_default_folders = flags & elf::DF_1_NODEFLIB.0 != 0;
        let is_marked_pie = flags & elf::DF_1_PIE.0 != 0;
        // An interpreter is not enough: libc has one too, so that it can print its version.
        let is_unmarked_pie = facts.interpreter.is_some() && facts.soname.is_none();
        facts.is_program |= is_marked_pie || is_unmarked_pie;

        symbol_table::describe(self, &strings, sections, facts)
    }
}

fn read_entries<E: FileHeader<Endian = Endianness>>(
    file: &Bytes,
    range: &Range<u64>,
    endian: Endianness,
) -> Result<Vec<(DynamicTag, u64)>, Trouble> {
    let count = count_in::<E::Dyn>(range).min(MAX_ENTRIES);
    let records = file.records::<E::Dyn>(range.start, count, "dynamic section")?;
    let entries: Vec<_> = records
        .iter()
        .map(|entry| (entry.tag(endian), entry.val(endian)))
        .take_while(|(tag, _)| *tag != elf::DT_NULL)
        .collect();
    if entries.len() as u64 == MAX_ENTRIES {
        let why = format!("its dynamic section has over {MAX_ENTRIES} entries");
        return Err(Trouble::unsupported(why));
    }
    Ok(entries)
}
