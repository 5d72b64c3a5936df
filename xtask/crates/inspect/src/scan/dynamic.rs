//! The dynamic section and the tables that it points to: what the loader reads.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use dunnage_store::path;
use object::read::elf::{Dyn, FileHeader, Sym};
use object::{Endianness, U32, elf};

use super::bytes::{Bytes, MAX_TABLE, c_string};
use super::elf::{Elf32, Elf64, Layout, Section};
use crate::facts::{Elf, Trouble};
use crate::symbols::{Symbol, Symbols};

const MAX_ENTRIES: u64 = 4096;
const MAX_SYMBOLS: u64 = 1 << 20;
/// A symbol's version is a 15-bit number.
const MAX_VERSIONS: usize = 1 << 15;

pub struct Dynamic<'a> {
    layout: &'a Layout,
    file: &'a Bytes<'a>,
    endian: Endianness,
    entries: Vec<(elf::DynamicTag, u64)>,
}

/// The string table. Strings may overlap, so a small one could spell out any amount: there is a budget.
struct Strings<'a> {
    table: Cow<'a, [u8]>,
    budget: Cell<u64>,
}

/// What a version's number stands for.
struct Version<'a> {
    name: Cow<'a, str>,
    is_required: bool,
}

impl<'a> Dynamic<'a> {
    /// A static program has no entries.
    pub fn read(layout: &'a Layout, file: &'a Bytes<'a>) -> Result<Self, Trouble> {
        let mut dynamic = Self {
            layout,
            file,
            endian: layout.header.endian,
            entries: Vec::new(),
        };
        if let Some(range) = &layout.dynamic {
            dynamic.entries = if layout.header.is_64 {
                dynamic.entries::<Elf64>(range)?
            } else {
                dynamic.entries::<Elf32>(range)?
            };
        }
        Ok(dynamic)
    }

    fn entries<E: FileHeader<Endian = Endianness>>(
        &self,
        at: &Range<u64>,
    ) -> Result<Vec<(elf::DynamicTag, u64)>, Trouble> {
        let count = (at.end - at.start) / size_of::<E::Dyn>() as u64;
        let records =
            self.file
                .records::<E::Dyn>(at.start, count.min(MAX_ENTRIES), "dynamic section")?;
        let entries = records
            .iter()
            .map(|entry| (entry.tag(self.endian), entry.val(self.endian)));
        let entries: Vec<_> = entries
            .take_while(|(tag, _)| *tag != elf::DT_NULL)
            .collect();
        if entries.len() as u64 == MAX_ENTRIES {
            return Err(Trouble::unsupported(format!(
                "its dynamic section has over {MAX_ENTRIES} entries"
            )));
        }
        Ok(entries)
    }

    fn value(&self, wanted: elf::DynamicTag) -> Option<u64> {
        self.entries
            .iter()
            .rfind(|(tag, _)| *tag == wanted)
            .map(|(_, value)| *value)
    }

    /// Where in the file the table with this tag begins, if there is one.
    fn table(&self, tag: elf::DynamicTag) -> Result<Option<u64>, Trouble> {
        let located = self
            .value(tag)
            .map(|address| self.layout.locate(address).map(|range| range.start));
        located
            .map(|start| {
                start.ok_or_else(|| Trouble::damaged("its dynamic section points outside it"))
            })
            .transpose()
    }

    /// Ranges that are sure to hold the tables. Only the strings have a stated size, and no other is much larger.
    pub fn table_ranges(&self) -> Vec<Range<u64>> {
        let most = self.value(elf::DT_STRSZ).unwrap_or(0).min(MAX_TABLE) * 4 + (1 << 20);
        [
            elf::DT_STRTAB,
            elf::DT_SYMTAB,
            elf::DT_HASH,
            elf::DT_GNU_HASH,
            elf::DT_VERSYM,
            elf::DT_VERDEF,
            elf::DT_VERNEED,
        ]
        .into_iter()
        .filter_map(|tag| self.layout.locate(self.value(tag)?))
        .map(|range| range.start..range.end.min(range.start.saturating_add(most)))
        .collect()
    }

    pub fn describe(&self, sections: &[Section], facts: &mut Elf) -> Result<(), Trouble> {
        let Some(start) = self.table(elf::DT_STRTAB)? else {
            return Ok(());
        };
        let table = self.file.get(
            start,
            self.value(elf::DT_STRSZ).unwrap_or(0),
            "string table",
        )?;
        let strings = Strings {
            budget: Cell::new((table.len() as u64 * 8 + 4096).min(MAX_TABLE)),
            table,
        };
        let text = |tag| {
            self.value(tag)
                .map(|offset| strings.bytes(offset).map(path::from_bytes))
                .transpose()
        };
        (facts.soname, facts.rpath, facts.runpath) = (
            text(elf::DT_SONAME)?,
            text(elf::DT_RPATH)?,
            text(elf::DT_RUNPATH)?,
        );
        for (_, offset) in self
            .entries
            .iter()
            .filter(|(tag, _)| [elf::DT_NEEDED, elf::DT_FILTER].contains(tag))
        {
            facts.needed.push(path::from_bytes(strings.bytes(*offset)?));
        }
        let flags = self.value(elf::DT_FLAGS_1).unwrap_or(0);
        facts.shuns_default_folders = flags & elf::DF_1_NODEFLIB.0 != 0;
        // libc has an interpreter too, so that it can print its version.
        facts.is_program |=
            flags & elf::DF_1_PIE.0 != 0 || (facts.interpreter.is_some() && facts.soname.is_none());

        let mut versions = BTreeMap::new();
        self.defined_versions(&strings, &mut versions, facts)?;
        self.required_versions(&strings, &mut versions, facts)?;
        (facts.exports, facts.imports) = if self.layout.header.is_64 {
            self.symbols::<Elf64>(sections, &strings, &versions)?
        } else {
            self.symbols::<Elf32>(sections, &strings, &versions)?
        };
        Ok(())
    }

    /// A list of records from `start`, each of which says how far on the next one is.
    fn chain<T: object::Pod>(
        &self,
        start: Option<u64>,
        next: impl Fn(&T) -> u32,
    ) -> Result<Vec<(u64, T)>, Trouble> {
        let (mut records, mut at) = (Vec::new(), start);
        while let Some(offset) = at {
            if records.len() == MAX_VERSIONS {
                return Err(Trouble::damaged("its list of symbol versions has no end"));
            }
            let record: T = self.file.record(offset, "symbol versions")?;
            at = Some(next(&record))
                .filter(|step| *step != 0)
                .map(|step| offset + u64::from(step));
            records.push((offset, record));
        }
        Ok(records)
    }

    fn defined_versions<'s>(
        &self,
        strings: &'s Strings,
        versions: &mut BTreeMap<u16, Version<'s>>,
        facts: &mut Elf,
    ) -> Result<(), Trouble> {
        let e = self.endian;
        for (at, definition) in self.chain(self.table(elf::DT_VERDEF)?, |d: &elf::Verdef<_>| {
            d.vd_next.get(e)
        })? {
            if !definition.vd_flags.get(e).contains(elf::VER_FLG_BASE) {
                let first: elf::Verdaux<_> = self
                    .file
                    .record(at + u64::from(definition.vd_aux.get(e)), "symbol versions")?;
                let name = strings.word(first.vda_name.get(e))?;
                facts.versions.push(name.to_string());
                versions.insert(
                    definition.vd_ndx.get(e).0,
                    Version {
                        name,
                        is_required: false,
                    },
                );
            }
        }
        Ok(())
    }

    fn required_versions<'s>(
        &self,
        strings: &'s Strings,
        versions: &mut BTreeMap<u16, Version<'s>>,
        facts: &mut Elf,
    ) -> Result<(), Trouble> {
        let e = self.endian;
        for (at, library) in self.chain(self.table(elf::DT_VERNEED)?, |n: &elf::Verneed<_>| {
            n.vn_next.get(e)
        })? {
            let file = path::from_bytes(strings.bytes(library.vn_file.get(e).into())?);
            let required = facts.required_versions.entry(file).or_default();
            let first = at + u64::from(library.vn_aux.get(e));
            for (_, version) in self.chain(Some(first), |v: &elf::Vernaux<_>| v.vna_next.get(e))? {
                let name = strings.word(version.vna_name.get(e))?;
                if !version.vna_flags.get(e).contains(elf::VER_FLG_WEAK) {
                    required.push(name.to_string());
                }
                versions.insert(
                    version.vna_other(e).index().0,
                    Version {
                        name,
                        is_required: true,
                    },
                );
            }
        }
        Ok(())
    }

    /// The exports and the imports.
    fn symbols<E: FileHeader<Endian = Endianness>>(
        &self,
        sections: &[Section],
        strings: &Strings,
        versions: &BTreeMap<u16, Version>,
    ) -> Result<(Symbols, Symbols), Trouble> {
        let Some(start) = self.table(elf::DT_SYMTAB)? else {
            return Ok(Default::default());
        };
        let count = match sections
            .iter()
            .find(|section| section.kind == elf::SHT_DYNSYM && section.range.start == start)
        {
            Some(section) => (section.range.end - start) / size_of::<E::Sym>() as u64,
            None => self.count_by_hash_table(size_of::<E::Word>() as u64)?,
        };
        if count > MAX_SYMBOLS {
            return Err(Trouble::unsupported(format!(
                "it has over {MAX_SYMBOLS} dynamic symbols"
            )));
        }
        let table = self.file.records::<E::Sym>(start, count, "symbol table")?;
        let numbers: Vec<elf::Versym<Endianness>> = match self.table(elf::DT_VERSYM)? {
            Some(start) => self.file.records(start, count, "symbol versions")?,
            None => Vec::new(),
        };
        let is_visible = |symbol: &E::Sym| {
            symbol.st_bind() != elf::STB_LOCAL && symbol.st_name(self.endian) != 0
        };
        let visible = || {
            table
                .iter()
                .enumerate()
                .filter(|(_, symbol)| is_visible(symbol))
        };
        let names = visible()
            .map(|(_, symbol)| strings.word(symbol.st_name(self.endian)))
            .collect::<Result<Vec<_>, _>>()?;

        let (mut exports, mut imports) = (Vec::new(), Vec::new());
        for ((index, entry), name) in visible().zip(&names) {
            let number = numbers.get(index).map(|number| number.0.get(self.endian));
            let version = number.and_then(|number| versions.get(&number.index().0));
            let symbol = Symbol {
                name,
                version: version.map(|version| &*version.name),
                is_default: false,
            };
            strings.spend(symbol.version.map_or(0, str::len) / 4)?;
            // A program's copy of a library's variable is defined, but at a version that it requires.
            if !entry.is_undefined(self.endian)
                && !version.is_some_and(|version| version.is_required)
            {
                exports.push(Symbol {
                    is_default: !number.is_some_and(|number| number.is_hidden()),
                    ..symbol
                });
            } else if entry.st_bind() != elf::STB_WEAK {
                imports.push(symbol);
            }
        }
        Ok((Symbols::new(exports), Symbols::new(imports)))
    }

    fn count_by_hash_table(&self, word_size: u64) -> Result<u64, Trouble> {
        let e = self.endian;
        let word = |at| {
            self.file
                .record::<U32<Endianness>>(at, "hash table")
                .map(|word| u64::from(word.get(e)))
        };
        if let Some(start) = self.table(elf::DT_HASH)? {
            return word(start + 4);
        }
        let Some(start) = self.table(elf::DT_GNU_HASH)? else {
            return Ok(0);
        };
        let (bucket_count, first_hashed) = (word(start)?, word(start + 4)?);
        let buckets = start + 16 + word(start + 8)? * word_size;
        let starts = self
            .file
            .records::<U32<Endianness>>(buckets, bucket_count, "hash table")?;
        let last = starts
            .iter()
            .map(|start| u64::from(start.get(e)))
            .max()
            .filter(|last| *last >= first_hashed.max(1));
        let Some(mut last) = last else {
            return Ok(first_hashed);
        };
        // The lowest bit ends a chain, and the last chain ends the table.
        while last <= MAX_SYMBOLS
            && word(buckets + (bucket_count + last - first_hashed) * 4)? & 1 == 0
        {
            last += 1;
        }
        Ok(last + 1)
    }
}

impl Strings<'_> {
    fn spend(&self, bytes: usize) -> Result<(), Trouble> {
        let left = self.budget.get().checked_sub(bytes as u64);
        self.budget.set(left.ok_or_else(|| {
            Trouble::unsupported("its names add up to far more than their table")
        })?);
        Ok(())
    }

    fn bytes(&self, offset: u64) -> Result<&[u8], Trouble> {
        let text = c_string(&self.table, offset)
            .ok_or_else(|| Trouble::damaged("a name is outside its string table"))?;
        self.spend(text.len() + 1)?;
        Ok(text)
    }

    /// A name as [`Symbols`] can hold it. Go's have spaces.
    fn word(&self, offset: u32) -> Result<Cow<'_, str>, Trouble> {
        let bytes = self.bytes(offset.into())?;
        Ok(match str::from_utf8(bytes) {
            Ok(name) if memchr::memchr2(b' ', b'@', bytes).is_none() => name.into(),
            _ => path::from_bytes(bytes)
                .replace(' ', "%20")
                .replace('@', "%40")
                .into(),
        })
    }
}
