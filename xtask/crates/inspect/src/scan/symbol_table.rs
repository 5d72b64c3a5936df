//! The dynamic symbols of an ELF file, and their versions.

use std::borrow::Cow;
use std::collections::BTreeMap;

use object::elf::{self, Verdaux, Verdef, Vernaux, Verneed, Versym};
use object::read::elf::{FileHeader, Sym};
use object::{Endianness, Pod, U32};

use super::bytes::{Bytes, count_in};
use super::dynamic::Dynamic;
use super::layout::{Elf32, Elf64, Section};
use super::strings::Strings;
use crate::facts::{Elf, Trouble};
use crate::symbols::{Symbol, Symbols};

const MAX_SYMBOLS: u64 = 1 << 20;

/// A symbol's version is a 15-bit number.
const MAX_VERSIONS: usize = 1 << 15;

/// The size of a bucket, a chain link or a header field in a hash table.
const HASH_WORD: u64 = 4;

/// Fills in the versions, exports and imports of a file.
pub fn describe(
    dynamic: &Dynamic,
    strings: &Strings,
    sections: &[Section],
    facts: &mut Elf,
) -> Result<(), Trouble> {
    let header = &dynamic.layout.header;
    let mut table = SymbolTable {
        dynamic,
        file: dynamic.file,
        endian: header.endian,
        strings,
        versions: BTreeMap::new(),
    };
    table.read_defined_versions(facts)?;
    table.read_required_versions(facts)?;
    if header.is_64 {
        table.read_symbols::<Elf64>(sections, facts)
    } else {
        table.read_symbols::<Elf32>(sections, facts)
    }
}

struct SymbolTable<'a> {
    dynamic: &'a Dynamic<'a>,
    file: &'a Bytes<'a>,
    endian: Endianness,
    strings: &'a Strings<'a>,
    /// By the number that symbols refer to them with.
    versions: BTreeMap<u16, SymbolVersion<'a>>,
}

struct SymbolVersion<'a> {
    name: Cow<'a, str>,
    /// The file requires it of a library, and does not define it.
    is_required: bool,
}

impl SymbolTable<'_> {
    fn read_defined_versions(&mut self, facts: &mut Elf) -> Result<(), Trouble> {
        let endian = self.endian;
        let Some(start) = self.dynamic.table(elf::DT_VERDEF)? else {
            return Ok(());
        };
        let definitions = self.linked_list(start, |it: &Verdef<_>| it.vd_next.get(endian))?;
        for (offset, definition) in definitions {
            // The base entry names the file itself.
            if definition.vd_flags.get(endian).contains(elf::VER_FLG_BASE) {
                continue;
            }
            let names_start = offset + u64::from(definition.vd_aux.get(endian));
            let own_name: Verdaux<_> = self.file.record(names_start, "symbol versions")?;
            let name = self.strings.word(own_name.vda_name.get(endian))?;
            facts.versions.push(name.to_string());

            let number = definition.vd_ndx.get(endian).0;
            let version = SymbolVersion {
                name,
                is_required: false,
            };
            self.versions.insert(number, version);
        }
        Ok(())
    }

    fn read_required_versions(&mut self, facts: &mut Elf) -> Result<(), Trouble> {
        let endian = self.endian;
        let Some(start) = self.dynamic.table(elf::DT_VERNEED)? else {
            return Ok(());
        };
        let libraries = self.linked_list(start, |it: &Verneed<_>| it.vn_next.get(endian))?;
        for (offset, library) in libraries {
            let library_name = self.strings.path(library.vn_file.get(endian).into())?;
            let required = facts.required_versions.entry(library_name).or_default();

            let first = offset + u64::from(library.vn_aux.get(endian));
            let needs = self.linked_list(first, |it: &Vernaux<_>| it.vna_next.get(endian))?;
            for (_, need) in needs {
                let name = self.strings.word(need.vna_name.get(endian))?;
                if !need.vna_flags.get(endian).contains(elf::VER_FLG_WEAK) {
                    required.push(name.to_string());
                }

                let number = need.vna_other(endian).index().0;
                let version = SymbolVersion {
                    name,
                    is_required: true,
                };
                self.versions.insert(number, version);
            }
        }
        Ok(())
    }

    /// The records from `start`, with their offsets. Each says how far on the next one is, and the
    /// last says 0.
    fn linked_list<T: Pod>(
        &self,
        start: u64,
        distance_to_next: impl Fn(&T) -> u32,
    ) -> Result<Vec<(u64, T)>, Trouble> {
        let mut records = Vec::new();
        let mut offset = start;
        while records.len() < MAX_VERSIONS {
            let record: T = self.file.record(offset, "symbol versions")?;
            records.push((offset, record));
            match distance_to_next(&record) {
                0 => return Ok(records),
                distance => offset += u64::from(distance),
            }
        }
        Err(Trouble::damaged("its list of symbol versions has no end"))
    }

    fn read_symbols<E: FileHeader<Endian = Endianness>>(
        &self,
        sections: &[Section],
        facts: &mut Elf,
    ) -> Result<(), Trouble> {
        let endian = self.endian;
        let Some(start) = self.dynamic.table(elf::DT_SYMTAB)? else {
            return Ok(());
        };
        let count = self.count_symbols::<E>(start, sections)?;
        if count > MAX_SYMBOLS {
            let why = format!("it has over {MAX_SYMBOLS} dynamic symbols");
            return Err(Trouble::unsupported(why));
        }
        let entries = self.file.records::<E::Sym>(start, count, "symbol table")?;
        let versyms: Vec<Versym<Endianness>> = match self.dynamic.table(elf::DT_VERSYM)? {
            Some(start) => self.file.records(start, count, "symbol versions")?,
            None => Vec::new(),
        };

        // The names are read first, as a symbol only borrows its name.
        let visible = entries
            .iter()
            .enumerate()
            .filter(|(_, entry)| entry.st_bind() != elf::STB_LOCAL && entry.st_name(endian) != 0);
        let names = visible
            .clone()
            .map(|(_, entry)| self.strings.word(entry.st_name(endian)))
            .collect::<Result<Vec<_>, _>>()?;

        let mut exports = Vec::new();
        let mut imports = Vec::new();
        for ((index, entry), name) in visible.zip(&names) {
            let versym = versyms.get(index).map(|versym| versym.0.get(endian));
            let version = versym.and_then(|versym| self.versions.get(&versym.index().0));
            let mut symbol = Symbol {
                name,
                version: version.map(|version| &*version.name),
                is_default: false,
            };
            // The version is spelt out for each symbol. Sound files repeat it often, so only a
            // quarter of it is charged.
            self.strings.spend(symbol.version.map_or(0, str::len) / 4)?;

            // A program's copy of a library's variable is defined, but at a version it requires.
            let is_import =
                entry.is_undefined(endian) || version.is_some_and(|version| version.is_required);
            facts.imports_tls |= is_import && entry.st_type() == elf::STT_TLS;
            if !is_import {
                symbol.is_default = !versym.is_some_and(|versym| versym.is_hidden());
                exports.push(symbol);
            } else if entry.st_bind() != elf::STB_WEAK {
                imports.push(symbol);
            }
        }
        facts.exports = Symbols::new(exports);
        facts.imports = Symbols::new(imports);
        Ok(())
    }

    /// The dynamic section does not say how many there are. A section header or a hash table does.
    fn count_symbols<E: FileHeader>(
        &self,
        start: u64,
        sections: &[Section],
    ) -> Result<u64, Trouble> {
        let is_the_table = |it: &&Section| it.kind == elf::SHT_DYNSYM && it.range.start == start;
        if let Some(section) = sections.iter().find(is_the_table) {
            Ok(count_in::<E::Sym>(&section.range))
        } else if let Some(table) = self.dynamic.table(elf::DT_HASH)? {
            // Its second field is the number of chain links, and each symbol has one.
            self.hash_word(table, 1)
        } else if let Some(table) = self.dynamic.table(elf::DT_GNU_HASH)? {
            self.count_in_gnu_hash(table, size_of::<E::Word>() as u64)
        } else {
            Ok(0)
        }
    }

    /// The table has a header of four words, a Bloom filter, the buckets, and then a chain link for
    /// each symbol that is hashed. So the end of the last chain is the last symbol.
    fn count_in_gnu_hash(&self, table: u64, filter_word_size: u64) -> Result<u64, Trouble> {
        let bucket_count = self.hash_word(table, 0)?;
        let first_hashed = self.hash_word(table, 1)?;
        let filter_size = self.hash_word(table, 2)? * filter_word_size;
        let buckets_start = table + 4 * HASH_WORD + filter_size;
        let chains_start = buckets_start + bucket_count * HASH_WORD;

        // A bucket holds the first symbol of its chain, or 0 if it is empty.
        let buckets: Vec<U32<Endianness>> =
            self.file
                .records(buckets_start, bucket_count, "hash table")?;
        let firsts = buckets.iter().map(|bucket| bucket.get(self.endian));
        let mut last = u64::from(firsts.max().unwrap_or(0));
        if last == 0 || last < first_hashed {
            return Ok(first_hashed);
        }

        while last <= MAX_SYMBOLS {
            let link = self.hash_word(chains_start, last - first_hashed)?;
            let ends_chain = link & 1 == 1;
            if ends_chain {
                break;
            }
            last += 1;
        }
        Ok(last + 1)
    }

    fn hash_word(&self, start: u64, index: u64) -> Result<u64, Trouble> {
        let word: U32<Endianness> = self.file.record(start + index * HASH_WORD, "hash table")?;
        Ok(word.get(self.endian).into())
    }
}
