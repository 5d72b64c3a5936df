//! Writes small files in memory, for tests.

use crate::read::{DEFAULT_ALIGNMENT, MAGIC};
use crate::value::type_id;
use crate::{Tensor, Value};

const VERSION: u32 = 3;

#[derive(Clone, Default)]
pub struct Writer {
    metadata: Vec<(String, Value)>,
    /// Each with the number of matrices that its rows make.
    tensors: Vec<(String, Tensor, usize)>,
}

impl Writer {
    /// Sets `key`, replacing an earlier value. Numbers are written 32 bits wide, as llama.cpp
    /// expects.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.remove(key);
        self.metadata.push((key.into(), value.into()));
        self
    }

    pub fn remove(&mut self, key: &str) {
        self.metadata.retain(|(other, _)| other != key);
    }

    /// Adds the tensor `name`, replacing an earlier one.
    pub fn tensor(&mut self, name: &str, tensor: Tensor) -> &mut Self {
        self.stack(name, tensor, 1)
    }

    /// The same for a tensor of three dimensions, whose rows are those of several matrices.
    pub fn stack(&mut self, name: &str, tensor: Tensor, matrices: usize) -> &mut Self {
        self.tensors.retain(|(other, ..)| other != name);
        self.tensors.push((name.into(), tensor, matrices));
        self
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        put_u32(&mut out, VERSION);
        put_count(&mut out, self.tensors.len());
        put_count(&mut out, self.metadata.len());

        for (key, value) in &self.metadata {
            put_text(&mut out, key);
            put_u32(&mut out, type_of(value));
            put_value(&mut out, value);
        }

        let mut offset = 0;
        for (name, tensor, matrices) in &self.tensors {
            put_text(&mut out, name);
            put_dimensions(&mut out, tensor, *matrices);
            put_u32(&mut out, tensor.format as u32);
            put_count(&mut out, offset);
            offset += tensor.bytes().len().next_multiple_of(DEFAULT_ALIGNMENT);
        }
        pad(&mut out);

        for (_, tensor, _) in &self.tensors {
            out.extend(tensor.bytes());
            pad(&mut out);
        }
        out
    }
}

fn pad(out: &mut Vec<u8>) {
    out.resize(out.len().next_multiple_of(DEFAULT_ALIGNMENT), 0);
}

/// A single row is written as a vector, with one dimension.
fn put_dimensions(out: &mut Vec<u8>, tensor: &Tensor, matrices: usize) {
    let dimensions: &[usize] = match (tensor.rows, matrices) {
        (1, _) => &[tensor.columns],
        (rows, 1) => &[tensor.columns, rows],
        (rows, _) => &[tensor.columns, rows / matrices, matrices],
    };
    put_u32(out, dimensions.len() as u32);
    for &size in dimensions {
        put_count(out, size);
    }
}

fn put_u32(out: &mut Vec<u8>, number: u32) {
    out.extend(number.to_le_bytes());
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u64).to_le_bytes());
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    put_count(out, text.len());
    out.extend(text.as_bytes());
}

fn type_of(value: &Value) -> u32 {
    match value {
        Value::Unsigned(_) => type_id::U32,
        Value::Signed(_) => type_id::I32,
        Value::Float(_) => type_id::F32,
        Value::Bool(_) => type_id::BOOL,
        Value::Text(_) => type_id::STRING,
        Value::Array(_) => type_id::ARRAY,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Unsigned(n) => put_u32(out, u32::try_from(*n).expect("a 32-bit value")),
        Value::Signed(n) => out.extend(i32::try_from(*n).expect("a 32-bit value").to_le_bytes()),
        Value::Float(x) => out.extend((*x as f32).to_le_bytes()),
        Value::Bool(b) => out.push((*b).into()),
        Value::Text(text) => put_text(out, text),
        Value::Array(items) => {
            let item_type = items.first().map_or(type_id::STRING, type_of);
            put_u32(out, item_type);
            put_count(out, items.len());
            for item in items {
                put_value(out, item);
            }
        }
    }
}
