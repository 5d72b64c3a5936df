//! The device interface in the plainest f32 arithmetic. The self-test compares the fast back ends
//! with it.

use std::ops::Range;

use gguf::Tensor;
use rayon::prelude::*;

use crate::Result;
use crate::architecture::Activation;
use crate::device::{Attention, Capacity, Device, FeedForward, Prefix, Residual, Token, best_of};
use crate::shape::Shape;

pub(crate) struct Reference {
    shape: Shape,
    sequences: usize,
    batch: Vec<Token>,
    stream: Vec<f32>,
    attended: Vec<f32>,
    logits: Vec<f32>,
}

/// One sequence's keys and values, as `[position][kv_heads × head_size]`.
#[derive(Clone, Default)]
pub(crate) struct History {
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl Reference {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            shape: capacity.shape,
            sequences: capacity.sequences,
            batch: Vec::new(),
            stream: Vec::new(),
            attended: Vec::new(),
            logits: Vec::new(),
        }
    }

    /// `rms_norm(row) * gains` for each row.
    fn normed(&self, rows: &[f32], gains: &[f32]) -> Vec<f32> {
        let mut normed = Vec::new();
        for row in rows.chunks(gains.len()) {
            let mean_square = dot(row, row) / row.len() as f32;
            let scale = (mean_square + self.shape.norm_epsilon).sqrt().recip();
            for (value, gain) in row.iter().zip(gains) {
                normed.push(value * scale * gain);
            }
        }
        normed
    }

    /// The queries, keys and values, before RoPE.
    fn project_qkv(&self, attention: &Attention<Self>) -> [Vec<f32>; 3] {
        let input = self.normed(&self.stream, &attention.norm);
        let mut products = attention.qkv.each_ref().map(|it| multiply(it, &input));

        if let Some(bias) = &attention.bias {
            let mut rest = &bias[..];
            for (products, matrix) in products.iter_mut().zip(&attention.qkv) {
                let own = rest.split_off(..matrix.rows).expect("a bias for each row");
                for (product, bias) in products.iter_mut().zip(own.iter().cycle()) {
                    *product += bias;
                }
            }
        }
        if let Some(gains) = &attention.head_norms {
            for (products, gains) in products.iter_mut().zip(gains.chunks(self.shape.head_size)) {
                *products = self.normed(products, gains);
            }
        }
        products
    }

    /// Applies RoPE to every head of `rows`, which has a row for each token.
    fn rotate(&self, rows: &mut [f32], rope: &[f32]) {
        let width = rows.len() / self.batch.len();
        let size = self.shape.head_size;
        for (row, token) in rows.chunks_mut(width).zip(&self.batch) {
            let (pairs, _) = row.as_chunks_mut();
            let (angles, _) = rope[token.position * size..][..size].as_chunks();
            for (pair, [cos, sin]) in pairs.iter_mut().zip(angles.iter().cycle()) {
                let [x, y] = *pair;
                *pair = [x * cos - y * sin, x * sin + y * cos];
            }
        }
    }

    /// One expert's products for each of the inputs. A dense block is expert 0.
    fn feed_forward(&self, block: &FeedForward<Self>, expert: usize, inputs: &[f32]) -> Vec<f32> {
        let rows = |count: usize| expert * count..(expert + 1) * count;
        let [gates, mut hidden] = block
            .gate_up
            .each_ref()
            .map(|matrix| multiply_rows(matrix, rows(self.shape.hidden), inputs));
        for (value, gate) in hidden.iter_mut().zip(gates) {
            *value *= activate(block.activation, gate);
        }
        multiply_rows(&block.down, rows(self.shape.width), &hidden)
    }

    fn add(&mut self, mut products: Vec<f32>, residual: &Residual<Self>) {
        if let Some(gains) = &residual.norm {
            products = self.normed(&products, gains);
        }
        add_scaled(&mut self.stream, residual.scale, &products);
    }
}

fn add_scaled(sums: &mut [f32], scale: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += scale * value;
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
    multiply_rows(matrix, 0..matrix.rows, inputs)
}

fn multiply_rows(matrix: &Tensor, rows: Range<usize>, inputs: &[f32]) -> Vec<f32> {
    let row_products = |row| {
        let mut weights = vec![0.0; matrix.columns];
        matrix.format.dequantize(matrix.row(row), &mut weights);
        inputs
            .chunks(matrix.columns)
            .map(|input| dot(&weights, input))
            .collect()
    };
    let by_row: Vec<Vec<f32>> = rows.into_par_iter().map(row_products).collect();

    let tokens = inputs.len() / matrix.columns;
    let mut by_token = Vec::new();
    for token in 0..tokens {
        by_token.extend(by_row.iter().map(|row| row[token]));
    }
    by_token
}

fn softmax(scores: Vec<f32>) -> Vec<f32> {
    let peak = scores.iter().copied().fold(f32::MIN, f32::max);
    let weight = |score: &f32| (score - peak).exp();
    let total: f32 = scores.iter().map(weight).sum();
    scores.iter().map(|score| weight(score) / total).collect()
}

fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => {
            let inner = std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
            x * (1.0 + inner.tanh()) / 2.0
        }
    }
}

impl Device for Reference {
    type Vector = Vec<f32>;
    type Matrix = Tensor;
    type Qkv = [Tensor; 3];
    type GateUp = [Tensor; 2];
    type Cache = Vec<History>;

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

    fn cache(&mut self) -> Result<Self::Cache> {
        Ok(vec![History::default(); self.sequences])
    }

    fn run(&mut self, batch: &[Token], pass: impl FnOnce(&mut Self) + Send) -> Result<()> {
        self.batch = batch.to_vec();
        pass(self);
        Ok(())
    }

    fn embed(&mut self, table: &Tensor, scale: f32) {
        self.stream.resize(self.batch.len() * table.columns, 0.0);
        for (row, token) in self.stream.chunks_mut(table.columns).zip(&self.batch) {
            table.format.dequantize(table.row(token.id as usize), row);
        }
        for value in &mut self.stream {
            *value *= scale;
        }
    }

    fn attend(&mut self, attention: &Attention<Self>, rope: &Vec<f32>, cache: &mut Self::Cache) {
        let shape = self.shape;
        let [mut queries, mut keys, values] = self.project_qkv(attention);
        self.rotate(&mut queries, rope);
        self.rotate(&mut keys, rope);

        // Whatever the sequence held from a token's position on is replaced.
        let width = shape.kv_width();
        for (index, token) in self.batch.iter().enumerate() {
            let history = &mut cache[token.sequence];
            for (cached, new) in [(&mut history.keys, &keys), (&mut history.values, &values)] {
                cached.truncate(token.position * width);
                cached.extend(&new[index * width..][..width]);
            }
        }

        let size = shape.head_size;
        self.attended = vec![0.0; queries.len()];
        let heads = self
            .attended
            .par_chunks_mut(size)
            .zip(queries.par_chunks(size));
        heads.enumerate().for_each(|(index, (out, query))| {
            let token = self.batch[index / shape.heads];
            let History { keys, values } = &cache[token.sequence];
            let kv_head = index % shape.heads / shape.heads_per_kv_head();
            let end = token.position + 1;
            let starts = (end.saturating_sub(attention.window)..end)
                .map(|position| position * width + kv_head * size);

            let score = |start: usize| attention.scale * dot(query, &keys[start..][..size]);
            let weights = softmax(starts.clone().map(score).collect());
            for (weight, start) in weights.into_iter().zip(starts) {
                add_scaled(out, weight, &values[start..]);
            }
        });
    }

    fn add_attended(&mut self, matrix: &Tensor, residual: &Residual<Self>) {
        self.add(multiply(matrix, &self.attended), residual);
    }

    fn add_feed_forward(&mut self, block: &FeedForward<Self>, residual: &Residual<Self>) {
        let inputs = self.normed(&self.stream, &block.norm);
        self.add(self.feed_forward(block, 0, &inputs), residual);
    }

    fn add_experts(
        &mut self,
        router: &Tensor,
        experts: &FeedForward<Self>,
        residual: &Residual<Self>,
    ) {
        let mut products = Vec::new();
        for row in self.stream.chunks(self.shape.width) {
            let input = self.normed(row, &experts.norm);
            let chosen = best_of(&multiply(router, &input), self.shape.used_experts);
            let weights = softmax(chosen.iter().map(|expert| expert.logit).collect());

            let mut sum = vec![0.0; row.len()];
            for (expert, weight) in chosen.iter().zip(weights) {
                let own = self.feed_forward(experts, expert.token as usize, &input);
                add_scaled(&mut sum, weight, &own);
            }
            products.extend(sum);
        }
        self.add(products, residual);
    }

    fn keep_outputs(&mut self) {
        let rows = self.stream.chunks(self.shape.width).zip(&self.batch);
        let kept = rows.filter(|(_, token)| token.is_output);
        self.stream = kept.flat_map(|(row, _)| row).copied().collect();
    }

    fn project_logits(&mut self, norm: &Vec<f32>, matrix: &Tensor) {
        self.logits = multiply(matrix, &self.normed(&self.stream, norm));
    }

    fn copy_prefix(&mut self, caches: &mut [Self::Cache], prefix: Prefix) -> Result<()> {
        for cache in caches {
            cache[prefix.to] = cache[prefix.from].clone();
        }
        Ok(())
    }

    fn logits(&mut self, output: usize) -> Result<&[f32]> {
        let vocabulary = self.shape.vocabulary;
        Ok(&self.logits[output * vocabulary..][..vocabulary])
    }
}
