//! GGUF model files: a reader that trusts no length in the file, the weight formats, and a small
//! writer.

mod format;
mod read;
mod value;
mod write;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

pub use format::{Format, GROUP, Group, KFactors};
pub use value::{FromValue, Value};
pub use write::Writer;

/// Why a file cannot be used, in words for the user.
#[derive(Debug)]
pub struct Error(String);

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

type Bytes = Arc<dyn Deref<Target = [u8]> + Send + Sync>;

/// A parsed file. Every tensor is known to lie inside it.
pub struct Gguf {
    metadata: BTreeMap<String, Value>,
    tensors: BTreeMap<String, Tensor>,
}

impl Gguf {
    /// Maps the file and reads its header. Weights are paged in when they are used.
    pub fn open(path: &Path) -> Result<Self> {
        let parsed = map_file(path).and_then(read::parse);
        parsed.map_err(|cause| Error(format!("{}: {cause}", path.display())))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        read::parse(Arc::new(bytes))
    }

    /// The value of `key`, if the file has it. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.metadata.get(key) else {
            return Ok(None);
        };
        match T::from_value(value) {
            Some(converted) => Ok(Some(converted)),
            None => Err(Error(format!(
                "the model's {key} is not {}",
                T::DESCRIPTION
            ))),
        }
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?
            .ok_or_else(|| Error(format!("the model's metadata lacks {key}")))
    }

    pub fn metadata(&self) -> &BTreeMap<String, Value> {
        &self.metadata
    }

    pub fn tensors(&self) -> &BTreeMap<String, Tensor> {
        &self.tensors
    }
}

fn map_file(path: &Path) -> Result<Bytes> {
    let unreadable = |cause: std::io::Error| Error(cause.to_string());

    // Checked before opening, which would wait forever on a pipe.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error(
            "not a regular file; name the .gguf file itself".into(),
        ));
    }

    let file = std::fs::File::open(path).map_err(unreadable)?;
    // SAFETY: the map is read-only, and a model file is not rewritten while it is being served.
    let map = unsafe { memmap2::Mmap::map(&file) }.map_err(unreadable)?;
    Ok(Arc::new(map))
}

/// Rows of weights. Cheap to clone, and keeps the file mapped.
#[derive(Clone)]
pub struct Tensor {
    pub format: Format,
    /// Weights in a row: the first dimension.
    pub columns: usize,
    /// The product of the other dimensions.
    pub rows: usize,
    file: Bytes,
    range: Range<usize>,
}

impl Tensor {
    /// A tensor over `bytes`, which must be whole rows.
    pub fn new(format: Format, columns: usize, bytes: Vec<u8>) -> Self {
        let row_bytes = format.bytes(columns);
        assert!(columns.is_multiple_of(format.block_weights()));
        assert!(bytes.len().is_multiple_of(row_bytes));

        Self {
            format,
            columns,
            rows: bytes.len() / row_bytes,
            range: 0..bytes.len(),
            file: Arc::new(bytes),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }

    pub fn row(&self, index: usize) -> &[u8] {
        let size = self.format.bytes(self.columns);
        &self.bytes()[index * size..][..size]
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.format.dequantize(self.bytes(), &mut values);
        values
    }
}
