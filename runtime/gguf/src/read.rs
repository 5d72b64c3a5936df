//! The header parser. A count in the file may be false, so it never sizes an allocation.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::value::type_id;
use crate::{Bytes, Error, Format, Gguf, Result, Tensor, Value};

pub(crate) const MAGIC: &[u8] = b"GGUF";
pub(crate) const DEFAULT_ALIGNMENT: usize = 32;

const MAX_ENTRIES: usize = 1 << 16;
/// Over all arrays together. The largest vocabularies, with their merges and scores, have about
/// 1.5 million.
const MAX_ARRAY_ITEMS: usize = 1 << 23;
const MAX_TEXT_BYTES: usize = 1 << 26;
const MAX_DIMENSIONS: usize = 4;
const MAX_DIMENSION_SIZE: usize = i32::MAX as usize;

fn damaged(what: impl std::fmt::Display) -> Error {
    Error(format!(
        "{what}; the file is damaged or incomplete, so download or convert it again"
    ))
}

pub(crate) fn parse(file: Bytes) -> Result<Gguf> {
    let mut header = Header::open(&file)?;
    let tensor_count = header.count("tensors", MAX_ENTRIES)?;
    let key_count = header.count("metadata keys", MAX_ENTRIES)?;

    let mut model = Gguf {
        metadata: header.metadata(key_count)?,
        tensors: BTreeMap::new(),
    };
    let mut infos = Vec::new();
    for _ in 0..tensor_count {
        infos.push(header.tensor_info()?);
    }

    let alignment = alignment(&model)?;
    let header_bytes = file.len() - header.rest.len();
    let data_start = header_bytes.next_multiple_of(alignment);
    for info in infos {
        let tensor = info.locate(&file, data_start, alignment)?;
        let name = info.name;
        if model.tensors.contains_key(&name) {
            return Err(damaged(format!("the tensor {name:?} appears twice")));
        }
        model.tensors.insert(name, tensor);
    }
    Ok(model)
}

fn alignment(model: &Gguf) -> Result<usize> {
    let Some(alignment) = model.get::<u32>("general.alignment")? else {
        return Ok(DEFAULT_ALIGNMENT);
    };
    if !alignment.is_power_of_two() {
        return Err(damaged(format!(
            "the alignment {alignment} is not a power of two"
        )));
    }
    Ok(alignment as usize)
}

/// What the header says of a tensor.
struct TensorInfo {
    name: String,
    format: Format,
    columns: usize,
    rows: usize,
    /// From the start of the data, which follows the header.
    offset: usize,
}

impl TensorInfo {
    fn locate(&self, file: &Bytes, data_start: usize, alignment: usize) -> Result<Tensor> {
        let name = &self.name;
        if !self.offset.is_multiple_of(alignment) {
            return Err(damaged(format!("the tensor {name:?} is not aligned")));
        }

        match self.range(data_start) {
            Some(range) if range.end <= file.len() => Ok(Tensor {
                format: self.format,
                columns: self.columns,
                rows: self.rows,
                file: file.clone(),
                range,
            }),
            _ => Err(damaged(format!(
                "the tensor {name:?} ends past the file's end"
            ))),
        }
    }

    /// Where the tensor lies in the file, or `None` if that overflows.
    fn range(&self, data_start: usize) -> Option<Range<usize>> {
        let size = self.format.bytes(self.columns).checked_mul(self.rows)?;
        let start = data_start.checked_add(self.offset)?;
        let end = start.checked_add(size)?;
        Some(start..end)
    }
}

/// Reads a header from front to back.
struct Header<'a> {
    rest: &'a [u8],
    /// What remains of [`MAX_ARRAY_ITEMS`].
    items_left: usize,
}

impl<'a> Header<'a> {
    /// Checks the magic number and the version.
    fn open(file: &'a [u8]) -> Result<Self> {
        let Some(rest) = file.strip_prefix(MAGIC) else {
            return Err(Error(
                "not a GGUF file: it does not start with \"GGUF\"; convert the model first".into(),
            ));
        };

        let mut header = Self {
            rest,
            items_left: MAX_ARRAY_ITEMS,
        };
        let version = header.u32()?;
        if !matches!(version, 2 | 3) {
            return Err(Error(format!(
                "GGUF version {version} is not supported; use a little-endian version 2 or 3 file"
            )));
        }
        Ok(header)
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest
            .split_off(..count)
            .ok_or_else(|| damaged("the header ends early"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("take returns N bytes"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        let count = u64::from_le_bytes(self.bytes()?);
        if count > limit as u64 {
            return Err(damaged(format!(
                "the header claims {count} {what}, over the limit of {limit}"
            )));
        }
        Ok(count as usize)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.count("bytes of text", MAX_TEXT_BYTES)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn metadata(&mut self, key_count: usize) -> Result<BTreeMap<String, Value>> {
        let mut metadata = BTreeMap::new();
        for _ in 0..key_count {
            let key = self.text()?;
            let value_type = self.u32()?;
            let value = self.value(value_type)?;
            if metadata.contains_key(&key) {
                return Err(damaged(format!("the key {key:?} appears twice")));
            }
            metadata.insert(key, value);
        }
        Ok(metadata)
    }

    fn value(&mut self, value_type: u32) -> Result<Value> {
        Ok(match value_type {
            type_id::U8 => Value::Unsigned(u8::from_le_bytes(self.bytes()?).into()),
            type_id::I8 => Value::Signed(i8::from_le_bytes(self.bytes()?).into()),
            type_id::U16 => Value::Unsigned(u16::from_le_bytes(self.bytes()?).into()),
            type_id::I16 => Value::Signed(i16::from_le_bytes(self.bytes()?).into()),
            type_id::U32 => Value::Unsigned(self.u32()?.into()),
            type_id::I32 => Value::Signed(i32::from_le_bytes(self.bytes()?).into()),
            type_id::F32 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            type_id::BOOL => Value::Bool(self.bytes()? != [0]),
            type_id::STRING => Value::Text(self.text()?),
            type_id::ARRAY => Value::Array(self.array()?),
            type_id::U64 => Value::Unsigned(u64::from_le_bytes(self.bytes()?)),
            type_id::I64 => Value::Signed(i64::from_le_bytes(self.bytes()?)),
            type_id::F64 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => {
                return Err(damaged(format!(
                    "a metadata value has the unknown type {value_type}"
                )));
            }
        })
    }

    fn array(&mut self) -> Result<Vec<Value>> {
        let item_type = self.u32()?;
        if item_type == type_id::ARRAY {
            return Err(Error(
                "the metadata has an array of arrays, which is not supported".into(),
            ));
        }

        let count = self.count("array items", self.items_left)?;
        self.items_left -= count;
        (0..count).map(|_| self.value(item_type)).collect()
    }

    fn tensor_info(&mut self) -> Result<TensorInfo> {
        let name = self.text()?;
        let rank = self.u32()? as usize;
        if !(1..=MAX_DIMENSIONS).contains(&rank) {
            return Err(damaged(format!(
                "the tensor {name:?} has {rank} dimensions"
            )));
        }

        let columns = self.count("weights in a row", MAX_DIMENSION_SIZE)?;
        let mut rows = 1usize;
        for _ in 1..rank {
            rows = rows.saturating_mul(self.count("rows", MAX_DIMENSION_SIZE)?);
        }

        let id = self.u32()?;
        let Some(format) = Format::from_id(id) else {
            let known = Format::ALL.map(Format::name).join(", ");
            return Err(Error(format!(
                "the tensor {name:?} has ggml type {id}, which is not supported; \
                 use a file in {known}"
            )));
        };
        if columns == 0 || !columns.is_multiple_of(format.block_weights()) {
            return Err(damaged(format!(
                "rows of {name:?} are not whole {format} blocks"
            )));
        }

        let offset = self.count("bytes of offset", isize::MAX as usize)?;
        Ok(TensorInfo {
            name,
            format,
            columns,
            rows,
            offset,
        })
    }
}
