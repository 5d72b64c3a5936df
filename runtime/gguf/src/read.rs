//! The header parser. Nothing is allocated on the word of a count in the file.

use std::collections::BTreeMap;

use crate::{Bytes, Error, Format, Gguf, Result, Tensor, Value};

pub(crate) const DEFAULT_ALIGNMENT: usize = 32;
const MAX_ENTRIES: usize = 1 << 16;
/// Over all arrays together. The largest vocabularies, with their merges and scores, have about 1.5 million.
const MAX_ARRAY_ITEMS: usize = 1 << 23;
const MAX_TEXT_BYTES: usize = 1 << 26;
const MAX_DIMENSIONS: usize = 4;

fn damaged(what: impl std::fmt::Display) -> Error {
    Error(format!(
        "{what}; the file is damaged or incomplete, so download or convert it again"
    ))
}

pub(crate) fn parse(file: Bytes) -> Result<Gguf> {
    let Some(rest) = file.strip_prefix(b"GGUF") else {
        return Err(Error(
            "not a GGUF file: it does not start with \"GGUF\"; convert the model first".into(),
        ));
    };
    let mut header = Header {
        rest,
        items_left: MAX_ARRAY_ITEMS,
    };
    let version = header.u32()?;
    if !matches!(version, 2 | 3) {
        return Err(Error(format!(
            "GGUF version {version} is not supported; use a little-endian version 2 or 3 file"
        )));
    }
    let tensor_count = header.count("tensors", MAX_ENTRIES)?;
    let key_count = header.count("metadata keys", MAX_ENTRIES)?;

    let mut model = Gguf {
        metadata: BTreeMap::new(),
        tensors: BTreeMap::new(),
    };
    for _ in 0..key_count {
        let (key, kind) = (header.text()?, header.u32()?);
        if model
            .metadata
            .insert(key.clone(), header.value(kind)?)
            .is_some()
        {
            return Err(damaged(format_args!("the key {key:?} appears twice")));
        }
    }
    let entries = (0..tensor_count)
        .map(|_| header.entry())
        .collect::<Result<Vec<_>>>()?;

    let alignment = model
        .get::<u32>("general.alignment")?
        .map_or(DEFAULT_ALIGNMENT, |a| a as usize);
    if !alignment.is_power_of_two() {
        return Err(damaged(format_args!(
            "the alignment {alignment} is not a power of two"
        )));
    }
    let data_start = (file.len() - header.rest.len()).next_multiple_of(alignment);
    for Entry {
        name,
        format,
        columns,
        rows,
        offset,
    } in entries
    {
        if !offset.is_multiple_of(alignment) {
            return Err(damaged(format_args!("the tensor {name:?} is not aligned")));
        }
        let range = || {
            let start = data_start.checked_add(offset)?;
            let end = start.checked_add(format.bytes(columns).checked_mul(rows)?)?;
            (end <= file.len()).then_some(start..end)
        };
        let range = range()
            .ok_or_else(|| damaged(format_args!("the tensor {name:?} ends past the file's end")))?;
        if model
            .tensors
            .insert(
                name.clone(),
                Tensor {
                    format,
                    columns,
                    rows,
                    file: file.clone(),
                    range,
                },
            )
            .is_some()
        {
            return Err(damaged(format_args!("the tensor {name:?} appears twice")));
        }
    }
    Ok(model)
}

struct Entry {
    name: String,
    format: Format,
    columns: usize,
    rows: usize,
    offset: usize,
}

struct Header<'a> {
    rest: &'a [u8],
    items_left: usize,
}

impl<'a> Header<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest
            .split_off(..count)
            .ok_or_else(|| damaged("the header ends early"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("take returns N bytes"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        match u64::from_le_bytes(self.array()?) {
            count if count <= limit as u64 => Ok(count as usize),
            count => Err(damaged(format_args!(
                "the header claims {count} {what}, over the limit of {limit}"
            ))),
        }
    }

    fn text(&mut self) -> Result<String> {
        let length = self.count("bytes of text", MAX_TEXT_BYTES)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => Value::Unsigned(u8::from_le_bytes(self.array()?).into()),
            1 => Value::Signed(i8::from_le_bytes(self.array()?).into()),
            2 => Value::Unsigned(u16::from_le_bytes(self.array()?).into()),
            3 => Value::Signed(i16::from_le_bytes(self.array()?).into()),
            4 => Value::Unsigned(self.u32()?.into()),
            5 => Value::Signed(i32::from_le_bytes(self.array()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.array()?).into()),
            7 => Value::Bool(self.array()? != [0]),
            8 => Value::Text(self.text()?),
            9 => {
                let item_kind = self.u32()?;
                if item_kind == 9 {
                    return Err(Error(
                        "the metadata has an array of arrays, which is not supported".into(),
                    ));
                }
                let count = self.count("array items", self.items_left)?;
                self.items_left -= count;
                Value::Array(
                    (0..count)
                        .map(|_| self.value(item_kind))
                        .collect::<Result<_>>()?,
                )
            }
            10 => Value::Unsigned(u64::from_le_bytes(self.array()?)),
            11 => Value::Signed(i64::from_le_bytes(self.array()?)),
            12 => Value::Float(f64::from_le_bytes(self.array()?)),
            _ => {
                return Err(damaged(format_args!(
                    "a metadata value has the unknown type {kind}"
                )));
            }
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.text()?;
        let rank = self.u32()? as usize;
        if !(1..=MAX_DIMENSIONS).contains(&rank) {
            return Err(damaged(format_args!(
                "the tensor {name:?} has {rank} dimensions"
            )));
        }
        let columns = self.count("weights in a row", i32::MAX as usize)?;
        let mut rows = 1usize;
        for _ in 1..rank {
            rows = rows.saturating_mul(self.count("rows", i32::MAX as usize)?);
        }
        let id = self.u32()?;
        let format = Format::from_id(id).ok_or_else(|| {
            let known = Format::ALL.map(Format::name).join(", ");
            Error(format!("the tensor {name:?} has ggml type {id}, which is not supported; use a file in {known}"))
        })?;
        if columns == 0 || !columns.is_multiple_of(format.block_weights()) {
            return Err(damaged(format_args!(
                "rows of {name:?} are not whole {format} blocks"
            )));
        }
        Ok(Entry {
            name,
            format,
            columns,
            rows,
            offset: self.count("bytes of offset", isize::MAX as usize)?,
        })
    }
}
