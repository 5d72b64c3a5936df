//! The string table of an ELF file's dynamic section.

use std::borrow::Cow;
use std::cell::Cell;

use dunnage_store::path;
use memchr::memchr2;

use super::bytes::{MAX_TABLE, c_string};
use crate::facts::Trouble;

// Strings may overlap, so a small table could spell out any amount of text. It may give this much.
const BUDGET_PER_BYTE: u64 = 8;
const MINIMUM_BUDGET: u64 = 4096;

pub struct Strings<'a> {
    table: Cow<'a, [u8]>,
    /// How many more bytes of text may be taken from it.
    budget: Cell<u64>,
}

impl<'a> Strings<'a> {
    pub fn new(table: Cow<'a, [u8]>) -> Self {
        let budget = MINIMUM_BUDGET + table.len() as u64 * BUDGET_PER_BYTE;
        Self {
            table,
            budget: Cell::new(budget.min(MAX_TABLE)),
        }
    }

    /// The name of a file, or a search path.
    pub fn path(&self, offset: u64) -> Result<String, Trouble> {
        self.bytes(offset).map(path::from_bytes)
    }

    /// The name of a symbol or version, escaped so that it holds neither a space nor `@`. Go's
    /// names have spaces.
    pub fn word(&self, offset: u32) -> Result<Cow<'_, str>, Trouble> {
        let bytes = self.bytes(offset.into())?;
        if let Ok(name) = str::from_utf8(bytes)
            && memchr2(b' ', b'@', bytes).is_none()
        {
            return Ok(Cow::Borrowed(name));
        }
        let name = path::from_bytes(bytes);
        Ok(Cow::Owned(name.replace(' ', "%20").replace('@', "%40")))
    }

    /// Takes `length` bytes from the budget.
    pub fn spend(&self, length: usize) -> Result<(), Trouble> {
        let Some(left) = self.budget.get().checked_sub(length as u64) else {
            let why = "its names add up to far more than their table";
            return Err(Trouble::unsupported(why));
        };
        self.budget.set(left);
        Ok(())
    }

    fn bytes(&self, offset: u64) -> Result<&[u8], Trouble> {
        let Some(text) = c_string(&self.table, offset) else {
            return Err(Trouble::damaged("a name is outside its string table"));
        };
        self.spend(text.len() + 1)?;
        Ok(text)
    }
}
