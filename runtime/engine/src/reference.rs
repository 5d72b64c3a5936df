//! The device interface in the plainest f32 arithmetic. The self-test compares the fast back ends
//! with it.

use gguf::Tensor;
use rayon::prelude::*;

use crate::Result;
use crate::device::{Batch, Capacity, Device, Input, Logits};
use crate::shape::Shape;

pub(crate) struct Reference {
    shape: Shape,
    tokens: Vec<u32>,
    position: usize,
    wanted: Logits,
    stream: Vec<f32>,
    query: Vec<f32>,
    attended: Vec<f32>,
    hidden: Vec<f32>,
    logits: Vec<f32>,
}

/// `[position][kv_heads × head_size]`
#[derive(Default)]
pub(crate) struct Cache {
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Reference {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            shape: capacity.shape,
            tokens: Vec::new(),
            position: 0,
            wanted: Logits::None,
            stream: Vec::new(),
            query: Vec::new(),
            attended: Vec::new(),
            hidden: Vec::new(),
            logits: Vec::new(),
        }
    }

    /// `rms_norm(stream) * gains`
    fn normed(&self, gains: &[f32]) -> Vec<f32> {
        let mut normed = Vec::new();
        for row in self.stream.chunks(gains.len()) {
            let mean_square = dot(row, row) / row.len() as f32;
            let scale = (mean_square + self.shape.norm_epsilon).sqrt().recip();
            for (value, gain) in row.iter().zip(gains) {
                normed.push(value * scale * gain);
            }
        }
        normed
    }

    /// Applies RoPE to every head of `rows`, which has a row for each token.
    fn rotate(&self, rows: &mut [f32], rope: &[f32]) {
        let width = rows.len() / self.tokens.len();
        let angles_by_token = rope.chunks(self.shape.head_size).skip(self.position);
        for (row, angles) in rows.chunks_mut(width).zip(angles_by_token) {
            let (pairs, _) = row.as_chunks_mut();
            let (angles, _) = angles.as_chunks();
            for (pair, [cos, sin]) in pairs.iter_mut().zip(angles.iter().cycle()) {
                let [x, y] = *pair;
                *pair = [x * cos - y * sin, x * sin + y * cos];
            }
        }
    }
}

/// The lengths must be multiples of 16. Summing in lanes lets the compiler use vector instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        lanes = std::array::from_fn(|i| lanes[i] + a[i] * b[i]);
    }
    lanes.iter().sum()
}

/// From `inputs [token][column]`, the products `[token][row]`.
fn multiply(matrix: &Tensor, inputs: &[f32]) -> Vec<f32> {
    let row_products = |row| {
        let mut weights = vec![0.0; matrix.columns];
        matrix.format.dequantize(matrix.row(row), &mut weights);
        inputs
            .chunks(matrix.columns)
            .map(|input| dot(&weights, input))
            .collect()
    };
    let by_row: Vec<Vec<f32>> = (0..matrix.rows).into_par_iter().map(row_products).collect();

    let tokens = inputs.len() / matrix.columns;
    let mut by_token = Vec::new();
    for token in 0..tokens {
        by_token.extend(by_row.iter().map(|row| row[token]));
    }
    by_token
}

/// Adds to `out` the values, weighted by the softmax of the query's products with the keys.
fn attend_head<'a>(
    query: &[f32],
    keys: impl Iterator<Item = &'a [f32]>,
    values: impl Iterator<Item = &'a [f32]>,
    out: &mut [f32],
) {
    let root_of_size = (query.len() as f32).sqrt();
    let scores: Vec<f32> = keys.map(|key| dot(query, key) / root_of_size).collect();
    let peak = scores.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = scores.iter().map(|score| (score - peak).exp()).sum();

    for (score, value) in scores.iter().zip(values) {
        let weight = (score - peak).exp() / total;
        for (sum, x) in out.iter_mut().zip(value) {
            *sum += weight * x;
        }
    }
}

fn silu(x: f32) -> f32 {
    x / (1.0 + (-x).exp())
}

impl Device for Reference {
    type Vector = Vec<f32>;
    type Matrix = Tensor;
    type Qkv = [Tensor; 3];
    type GateUp = [Tensor; 2];
    type Cache = Cache;

    fn vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn matrix(&mut self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.clone())
    }

    fn qkv(&mut self, tensors: &[Tensor; 3]) -> Result<Self::Qkv> {
        Ok(tensors.clone())
    }

    fn gate_up(&mut self, tensors: &[Tensor; 2]) -> Result<Self::GateUp> {
        Ok(tensors.clone())
    }

    fn cache(&mut self) -> Result<Cache> {
        Ok(Cache::default())
    }

    fn run(&mut self, batch: Batch, pass: impl FnOnce(&mut Self) + Send) -> Result<()> {
        self.tokens = batch.tokens.to_vec();
        self.position = batch.position;
        self.wanted = batch.logits;
        pass(self);
        Ok(())
    }

    fn embed(&mut self, table: &Tensor) {
        self.stream.resize(self.tokens.len() * table.columns, 0.0);
        for (row, &token) in self.stream.chunks_mut(table.columns).zip(&self.tokens) {
            table.format.dequantize(table.row(token as usize), row);
        }
    }

    fn project_qkv(
        &mut self,
        norm: &Vec<f32>,
        qkv: &Self::Qkv,
        rope: &Vec<f32>,
        cache: &mut Cache,
    ) {
        let input = self.normed(norm);
        let [mut query, mut keys, values] = qkv.each_ref().map(|matrix| multiply(matrix, &input));
        self.rotate(&mut query, rope);
        self.rotate(&mut keys, rope);
        self.query = query;

        // Whatever an earlier sequence left from this position on is replaced.
        let start = self.position * self.shape.kv_width();
        cache.keys.splice(start.., keys);
        cache.values.splice(start.., values);
    }

    fn attend(&mut self, cache: &Cache) {
        let Shape {
            heads,
            kv_heads,
            head_size,
            ..
        } = self.shape;
        self.attended = vec![0.0; self.query.len()];

        let outputs = self.attended.par_chunks_mut(head_size);
        let queries = self.query.par_chunks(head_size);
        outputs
            .zip(queries)
            .enumerate()
            .for_each(|(index, (out, query))| {
                let token = index / heads;
                let head = index % heads;
                let kv_head = head / self.shape.heads_per_kv_head();
                let visible = self.position + token + 1;

                let keys = cache.keys.chunks(head_size).skip(kv_head).step_by(kv_heads);
                let values = cache
                    .values
                    .chunks(head_size)
                    .skip(kv_head)
                    .step_by(kv_heads);
                attend_head(query, keys.take(visible), values.take(visible), out);
            });
    }

    fn project_gated(&mut self, norm: &Vec<f32>, [gate, up]: &Self::GateUp) {
        let input = self.normed(norm);
        let gates = multiply(gate, &input);
        self.hidden = multiply(up, &input);
        for (value, gate) in self.hidden.iter_mut().zip(gates) {
            *value *= silu(gate);
        }
    }

    fn add_projection(&mut self, matrix: &Tensor, input: Input) {
        let inputs = match input {
            Input::Attended => &self.attended,
            Input::Hidden => &self.hidden,
        };
        for (value, product) in self.stream.iter_mut().zip(multiply(matrix, inputs)) {
            *value += product;
        }
    }

    fn project_logits(&mut self, norm: &Vec<f32>, matrix: &Tensor) {
        let first_token = match self.wanted {
            Logits::All => 0,
            Logits::Last | Logits::None => self.tokens.len() - 1,
        };
        let normed = self.normed(norm);
        self.logits = multiply(matrix, &normed[first_token * matrix.columns..]);
    }

    fn logits(&mut self) -> Result<&[f32]> {
        Ok(&self.logits)
    }
}
