//! Rotary position embeddings. Back ends turn adjacent pairs of values, by angles from a table.

use gguf::Tensor;
use rayon::prelude::*;

use crate::architecture::Keys;
use crate::{Error, Result, Shape};

const DEFAULT_BASE: f32 = 10_000.0;

/// Which values of a head turn together, in a model's file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pairs {
    Adjacent,
    /// A value of the first half with its counterpart in the second, as in GPT-NeoX.
    Halves,
}

#[derive(Clone, Copy)]
pub(crate) struct Rope {
    pub base: f32,
    /// What linear scaling divides every frequency by.
    pub stretch: f32,
    /// How many of a head's values turn.
    pub rotated: usize,
}

impl Rope {
    pub fn read(keys: Keys, shape: &Shape) -> Result<Self> {
        let rope = Self {
            base: keys.get("rope.freq_base")?.unwrap_or(DEFAULT_BASE),
            stretch: read_stretch(keys)?,
            rotated: keys.get("rope.dimension_count")?.unwrap_or(shape.head_size),
        };
        if rope.rotated > shape.head_size || !rope.rotated.is_multiple_of(2) {
            return Err(rope.invalid());
        }
        Ok(rope)
    }

    fn invalid(self) -> Error {
        let Self { base, rotated, .. } = self;
        Error::Model(format!(
            "the model's RoPE settings (base {base}, {rotated} dimensions) are invalid"
        ))
    }

    /// Radians per position, for each pair of a head. Llama 3 stretches each by a factor of its own.
    pub fn frequencies(self, head_size: usize, factors: Option<&[f32]>) -> Result<Vec<f64>> {
        // Pairs beyond the rotated values do not turn.
        let mut frequencies = vec![0.0; head_size / 2];
        for (pair, frequency) in frequencies.iter_mut().enumerate().take(self.rotated / 2) {
            let factor = factors.map_or(1.0, |factors| factors[pair]);
            let exponent = -2.0 * pair as f64 / self.rotated as f64;
            *frequency = f64::from(self.base).powf(exponent) / f64::from(self.stretch * factor);
        }

        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            return Err(self.invalid());
        }
        Ok(frequencies)
    }

    /// For each place in a head, the value that goes there so that pairs become adjacent. The product
    /// of a query and a key does not change when both are reordered alike.
    pub fn adjacent_order(self, pairs: Pairs, head_size: usize) -> Vec<usize> {
        let source = |place: usize| match pairs {
            Pairs::Halves if place < self.rotated => place / 2 + place % 2 * (self.rotated / 2),
            _ => place,
        };
        (0..head_size).map(source).collect()
    }
}

fn read_stretch(keys: Keys) -> Result<f32> {
    let factor = keys.factor("rope.scaling.factor")?;
    let legacy_factor = keys.factor("rope.scale_linear")?;

    match keys.get("rope.scaling.type")?.unwrap_or("linear") {
        "none" => Ok(1.0),
        "linear" => Ok(factor.or(legacy_factor).unwrap_or(1.0)),
        other => Err(Error::Model(format!(
            "RoPE scaling of type {other:?} is not supported"
        ))),
    }
}

/// The cosine and sine of each pair's angle: `[position][pair][2]`.
pub(crate) fn table(frequencies: &[f64], context: usize) -> Vec<f32> {
    let mut table = vec![[0.0; 2]; context * frequencies.len()];
    let rows = table.par_chunks_mut(frequencies.len()).enumerate();
    rows.for_each(|(position, row)| {
        for (entry, frequency) in row.iter_mut().zip(frequencies) {
            let (sin, cos) = (frequency * position as f64).sin_cos();
            *entry = [cos as f32, sin as f32];
        }
    });
    table.into_flattened()
}

/// Puts each head's values in `order`.
pub(crate) fn reorder_values(values: &[f32], order: &[usize]) -> Vec<f32> {
    let heads = values.chunks(order.len());
    heads
        .flat_map(|head| order.iter().map(|&source| head[source]))
        .collect()
}

/// Puts each head's rows in `order`.
pub(crate) fn reorder_rows(matrix: &Tensor, order: &[usize]) -> Tensor {
    if order.is_sorted() {
        return matrix.clone();
    }

    let mut bytes = vec![0; matrix.bytes().len()];
    let rows = bytes.par_chunks_mut(matrix.format.bytes(matrix.columns));
    rows.enumerate().for_each(|(row, bytes)| {
        let place = row % order.len();
        bytes.copy_from_slice(matrix.row(row - place + order[place]));
    });
    Tensor::new(matrix.format, matrix.columns, bytes)
}
