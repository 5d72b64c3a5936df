//! The device interface in the plainest f32 arithmetic: what the self-test holds faster back ends to.

use gguf::Tensor;
use rayon::prelude::*;

use crate::Result;
use crate::device::{Batch, Device, Input, Logits, Plan};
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
    pub fn new(plan: Plan) -> Self {
        let [stream, query, attended, hidden, logits] = Default::default();
        let (shape, tokens) = (plan.shape, Vec::new());
        Self {
            shape,
            tokens,
            position: 0,
            wanted: Logits::None,
            stream,
            query,
            attended,
            hidden,
            logits,
        }
    }

    fn normed(&self, gains: &[f32]) -> Vec<f32> {
        let rows = self.stream.chunks(gains.len()).flat_map(|row| {
            let scale = (dot(row, row) / row.len() as f32 + self.shape.norm_epsilon)
                .sqrt()
                .recip();
            row.iter().zip(gains).map(move |(x, gain)| x * scale * gain)
        });
        rows.collect()
    }

    fn rotate(&self, rows: &mut [f32], rope: &[f32]) {
        let (size, width) = (self.shape.head_size, rows.len() / self.tokens.len());
        for (row, angles) in rows
            .chunks_mut(width)
            .zip(rope.chunks(size).skip(self.position))
        {
            for ([x, y], [cos, sin]) in row
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(angles.as_chunks().0.iter().cycle())
            {
                (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
            }
        }
    }
}

/// Of lengths that are multiples of 16, summed in lanes so that the compiler can use vector instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        lanes = std::array::from_fn(|i| lanes[i] + a[i] * b[i]);
    }
    lanes.iter().sum()
}

fn multiply(matrix: &Tensor, inputs: &[f32]) -> Vec<f32> {
    let products = |row| {
        let mut weights = vec![0.0; matrix.columns];
        matrix.format.dequantize(matrix.row(row), &mut weights);
        inputs
            .chunks(matrix.columns)
            .map(|input| dot(&weights, input))
            .collect()
    };
    let by_row: Vec<Vec<f32>> = (0..matrix.rows).into_par_iter().map(products).collect();
    (0..inputs.len() / matrix.columns)
        .flat_map(|token| by_row.iter().map(move |row| row[token]))
        .collect()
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
        (self.tokens, self.position, self.wanted) =
            (batch.tokens.to_vec(), batch.position, batch.logits);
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
        cache
            .keys
            .splice(self.position * self.shape.kv_width().., keys);
        cache
            .values
            .splice(self.position * self.shape.kv_width().., values);
    }

    fn attend(&mut self, cache: &Cache) {
        let Shape {
            heads,
            kv_heads,
            head_size,
            ..
        } = self.shape;
        self.attended = vec![0.0; self.query.len()];
        let rows = self
            .attended
            .par_chunks_mut(head_size)
            .zip(self.query.par_chunks(head_size));
        rows.enumerate().for_each(|(index, (out, query))| {
            let (length, kv_head) = (
                self.position + index / heads + 1,
                index % heads / (heads / kv_heads),
            );
            let [keys, values] = [&cache.keys, &cache.values].map(|all| {
                all.chunks(head_size)
                    .skip(kv_head)
                    .step_by(kv_heads)
                    .take(length)
            });
            let scores: Vec<f32> = keys
                .map(|key| dot(query, key) / (head_size as f32).sqrt())
                .collect();
            let peak = scores.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = scores.iter().map(|score| (score - peak).exp()).sum();
            for (score, value) in scores.iter().zip(values) {
                let weight = (score - peak).exp() / total;
                out.iter_mut()
                    .zip(value)
                    .for_each(|(sum, x)| *sum += weight * x);
            }
        });
    }

    fn project_gated(&mut self, norm: &Vec<f32>, gate_up: &Self::GateUp) {
        let input = self.normed(norm);
        let [gate, up] = gate_up.each_ref().map(|matrix| multiply(matrix, &input));
        self.hidden = gate
            .iter()
            .zip(up)
            .map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up)
            .collect();
    }

    fn add_projection(&mut self, matrix: &Tensor, input: Input) {
        let products = multiply(
            matrix,
            if input == Input::Attended {
                &self.attended
            } else {
                &self.hidden
            },
        );
        self.stream
            .iter_mut()
            .zip(products)
            .for_each(|(x, product)| *x += product);
    }

    fn project_logits(&mut self, norm: &Vec<f32>, matrix: &Tensor) {
        let first = if self.wanted == Logits::All {
            0
        } else {
            self.tokens.len() - 1
        };
        self.logits = multiply(matrix, &self.normed(norm)[first * matrix.columns..]);
    }

    fn logits(&mut self) -> Result<&[f32]> {
        Ok(&self.logits)
    }
}
