//! Writes small files in memory, for tests.

use crate::read::DEFAULT_ALIGNMENT;
use crate::{Tensor, Value};

#[derive(Clone, Default)]
pub struct Writer {
    metadata: Vec<(String, Value)>,
    tensors: Vec<(String, Tensor)>,
}

impl Writer {
    /// Sets `key`, replacing an earlier value. Numbers are written 32 bits wide, as llama.cpp expects.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.metadata.retain(|(other, _)| other != key);
        self.metadata.push((key.into(), value.into()));
        self
    }

    /// Adds the tensor `name`, replacing an earlier one.
    pub fn tensor(&mut self, name: &str, tensor: Tensor) -> &mut Self {
        self.tensors.retain(|(other, _)| other != name);
        self.tensors.push((name.into(), tensor));
        self
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = b"GGUF\x03\0\0\0".to_vec();
        put_count(&mut out, self.tensors.len());
        put_count(&mut out, self.metadata.len());
        for (key, value) in &self.metadata {
            put_text(&mut out, key);
            out.extend(type_id(value).to_le_bytes());
            put_value(&mut out, value);
        }
        let mut offset = 0;
        for (name, tensor) in &self.tensors {
            put_text(&mut out, name);
            let dimensions = &[tensor.columns, tensor.rows][..if tensor.rows == 1 { 1 } else { 2 }];
            out.extend((dimensions.len() as u32).to_le_bytes());
            dimensions
                .iter()
                .for_each(|&size| put_count(&mut out, size));
            out.extend((tensor.format as u32).to_le_bytes());
            put_count(&mut out, offset);
            offset += tensor.bytes().len().next_multiple_of(DEFAULT_ALIGNMENT);
        }
        let pad = |out: &mut Vec<u8>| out.resize(out.len().next_multiple_of(DEFAULT_ALIGNMENT), 0);
        pad(&mut out);
        for (_, tensor) in &self.tensors {
            out.extend(tensor.bytes());
            pad(&mut out);
        }
        out
    }
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u64).to_le_bytes());
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    put_count(out, text.len());
    out.extend(text.as_bytes());
}

fn type_id(value: &Value) -> u32 {
    match value {
        Value::Unsigned(_) => 4,
        Value::Signed(_) => 5,
        Value::Float(_) => 6,
        Value::Bool(_) => 7,
        Value::Text(_) => 8,
        Value::Array(_) => 9,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Unsigned(n) => out.extend(u32::try_from(*n).expect("a 32-bit value").to_le_bytes()),
        Value::Signed(n) => out.extend(i32::try_from(*n).expect("a 32-bit value").to_le_bytes()),
        Value::Float(x) => out.extend((*x as f32).to_le_bytes()),
        Value::Bool(b) => out.push((*b).into()),
        Value::Text(text) => put_text(out, text),
        Value::Array(items) => {
            out.extend(items.first().map_or(8, type_id).to_le_bytes());
            put_count(out, items.len());
            items.iter().for_each(|item| put_value(out, item));
        }
    }
}
