//! Rotary position embeddings. Back ends turn adjacent pairs of values, by angles from a table.

use std::f64::consts::TAU;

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
    /// What scaling divides the frequencies by.
    pub stretch: f32,
    pub yarn: Option<Yarn>,
    /// How many of a head's values turn.
    pub rotated: usize,
}

/// YaRN stretches only the slow pairs, and makes attention sharper. This follows llama.cpp.
#[derive(Clone, Copy)]
pub(crate) struct Yarn {
    original_context: usize,
    /// A pair that turns this often in the original context is not stretched at all.
    fast_turns: f32,
    /// One that turns only this often is stretched in full.
    slow_turns: f32,
    attention_factor: f32,
}

/// How the pairs of a head turn.
pub(crate) struct Rotation {
    /// Radians per position, for each pair.
    frequencies: Vec<f64>,
    /// Multiplies each pair.
    magnitudes: Vec<f64>,
}

impl Rope {
    pub fn read(keys: Keys, shape: &Shape) -> Result<Self> {
        let rope = Self {
            base: keys.get("rope.freq_base")?.unwrap_or(DEFAULT_BASE),
            stretch: read_stretch(keys)?,
            yarn: Yarn::read(keys, shape)?,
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

    /// Llama 3 stretches each pair by a factor of its own.
    pub fn rotation(self, head_size: usize, factors: Option<&[f32]>) -> Result<Rotation> {
        // Pairs beyond the rotated values do not change.
        let mut frequencies = vec![0.0; head_size / 2];
        let mut magnitudes = vec![1.0; head_size / 2];
        let stretch = f64::from(self.stretch);

        for pair in 0..self.rotated / 2 {
            let factor = factors.map_or(1.0, |factors| factors[pair]);
            let exponent = -2.0 * pair as f64 / self.rotated as f64;
            let plain = f64::from(self.base).powf(exponent) / f64::from(factor);
            let share = self
                .yarn
                .map_or(1.0, |yarn| yarn.stretched_share(self, pair));
            frequencies[pair] = plain / stretch * share + plain * (1.0 - share);
            if let Some(yarn) = self.yarn {
                magnitudes[pair] = f64::from(yarn.attention_factor) * (1.0 + 0.1 * stretch.ln());
            }
        }

        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            return Err(self.invalid());
        }
        Ok(Rotation {
            frequencies,
            magnitudes,
        })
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

impl Yarn {
    fn read(keys: Keys, shape: &Shape) -> Result<Option<Self>> {
        if keys.get("rope.scaling.type")? != Some("yarn") {
            return Ok(None);
        }

        // llama.cpp's name for the key, or else Ollama's.
        let turns = |name: &str| -> Result<Option<f32>> {
            let first = keys.factor(&format!("rope.scaling.yarn_{name}"))?;
            Ok(first.or(keys.factor(&format!("rope.scaling.{name}"))?))
        };
        let original_context = keys.get("rope.scaling.original_context_length")?;
        Ok(Some(Self {
            original_context: original_context.unwrap_or(shape.trained_context),
            fast_turns: turns("beta_fast")?.unwrap_or(32.0),
            slow_turns: turns("beta_slow")?.unwrap_or(1.0),
            attention_factor: keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0),
        }))
    }

    /// From 0 for the fast pairs to 1 for the slow ones.
    fn stretched_share(self, rope: Rope, pair: usize) -> f64 {
        let pair_that_turns = |turns: f32| {
            let period = self.original_context as f64 / (f64::from(turns) * TAU);
            rope.rotated as f64 / 2.0 * period.ln() / f64::from(rope.base).ln()
        };
        let first = pair_that_turns(self.fast_turns).floor().max(0.0);
        let last = pair_that_turns(self.slow_turns)
            .ceil()
            .min(rope.rotated as f64 - 1.0);
        ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0)
    }
}

fn read_stretch(keys: Keys) -> Result<f32> {
    let factor = keys.factor("rope.scaling.factor")?;
    let legacy_factor = keys.factor("rope.scale_linear")?;

    match keys.get("rope.scaling.type")?.unwrap_or("linear") {
        "none" => Ok(1.0),
        "linear" | "yarn" => Ok(factor.or(legacy_factor).unwrap_or(1.0)),
        other => Err(Error::Model(format!(
            "RoPE scaling of type {other:?} is not supported"
        ))),
    }
}

impl Rotation {
    /// The cosine and sine of each pair's angle, times its magnitude: `[position][pair][2]`.
    pub fn table(&self, context: usize) -> Vec<f32> {
        let pairs = self.frequencies.len();
        let mut table = vec![[0.0; 2]; context * pairs];
        table
            .par_chunks_mut(pairs)
            .enumerate()
            .for_each(|(position, row)| {
                for (pair, entry) in row.iter_mut().enumerate() {
                    let (sin, cos) = (self.frequencies[pair] * position as f64).sin_cos();
                    *entry = [cos, sin].map(|value| (value * self.magnitudes[pair]) as f32);
                }
            });
        table.into_flattened()
    }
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
