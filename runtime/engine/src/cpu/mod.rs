//! The CPU back end.
//!
//! Activations are stored as `[group][token]`, where a group is 32 consecutive values. A strip of
//! 32 rows of weights yields one group for every token. Threads therefore divide a product by
//! strips, and no two write to the same place.

mod activations;
#[cfg(target_arch = "aarch64")]
mod arm;
mod attention;
mod experts;
mod heads;
mod kernels;
mod multiply;
mod packing;
mod products;
mod simd;
mod team;
#[cfg(test)]
mod tests;
mod unpacked;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::mem::take;
use std::sync::Arc;

use gguf::Tensor;
use rayon::ThreadPool;
use rayon::prelude::*;

use crate::device::{Attention, Capacity, Device, FeedForward, Prefix, Residual, Token};
use crate::{Error, Result};
use activations::Block;
use attention::Cache;
use experts::Expert;
use kernels::Kernels;
use packing::{Arena, Matrix};
use simd::{LANES, Lanes};

const ZERO: Lanes = [0.0; LANES];

/// One thread finishes light work on fewer groups than this before another could join in.
const MIN_GROUPS_PER_THREAD: usize = 256;

pub(crate) struct Cpu {
    capacity: Capacity,
    kernels: Box<dyn Kernels>,
    pool: Arc<ThreadPool>,
    arena: Arena,

    batch: Vec<Token>,

    // Its activations.
    stream: Vec<Lanes>,
    normed: Vec<Block>,
    products: Vec<Lanes>,
    /// `[kv_head][token][query head of that kv_head][group]`. Holds the queries, until attention
    /// replaces them with its results.
    heads: Vec<Lanes>,
    attended: Vec<Block>,
    hidden: Vec<Block>,
    experts: Vec<Expert>,
    /// `[output][vocabulary]`
    logits: Vec<f32>,
}

impl Cpu {
    pub fn new(capacity: Capacity, threads: usize) -> Result<Self> {
        let kernels = kernels::available().remove(0);
        log::info!("CPU: {threads} threads, {} instructions", kernels.name());
        Self::with_kernels(capacity, threads, kernels)
    }

    fn with_kernels(capacity: Capacity, threads: usize, kernels: Box<dyn Kernels>) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?;

        Ok(Self {
            capacity,
            kernels,
            pool: Arc::new(pool),
            arena: Arena::default(),
            batch: Vec::new(),
            stream: Vec::new(),
            normed: Vec::new(),
            products: Vec::new(),
            heads: Vec::new(),
            attended: Vec::new(),
            hidden: Vec::new(),
            experts: Vec::new(),
            logits: Vec::new(),
        })
    }

    /// `normed = rms_norm(stream)`
    fn normalize(&mut self, gains: &[f32]) {
        let tokens = self.batch.len();
        let kernels = &*self.kernels;
        let epsilon = self.capacity.shape.norm_epsilon;
        let scales = norm_scales(kernels, &self.stream, tokens, epsilon);

        self.normed.resize(self.stream.len(), Block::default());
        self.normed
            .par_chunks_mut(tokens)
            .zip(self.stream.par_chunks(tokens))
            .zip(gains.as_chunks().0)
            .with_min_len(MIN_GROUPS_PER_THREAD.div_ceil(tokens))
            .for_each(|((normed, stream), gains)| kernels.scale(stream, gains, &scales, normed));
    }

    /// `products = matrix × inputs`
    fn multiply(&self, matrix: &Matrix, inputs: &[Block], products: &mut Vec<Lanes>) {
        let tokens = self.batch.len();
        products.resize(matrix.strips * tokens, ZERO);
        let outputs = products.par_chunks_mut(tokens);
        outputs.enumerate().for_each(|(index, out)| {
            out.fill(ZERO);
            let strip = self.arena.strip(matrix, index);
            self.kernels.multiply(strip, inputs, out);
        });
    }

    /// `matrix × normed` as `[token][row]`, without the rows that pad the last strip.
    fn multiply_normed(&mut self, matrix: &Matrix, rows: usize) -> Vec<f32> {
        let mut products = take(&mut self.products);
        self.multiply(matrix, &self.normed, &mut products);

        let tokens = self.batch.len();
        let mut by_token = Vec::with_capacity(tokens * rows + LANES);
        for token in 0..tokens {
            for group in products[token..].iter().step_by(tokens) {
                by_token.extend(group);
            }
            by_token.truncate((token + 1) * rows);
        }
        self.products = products;
        by_token
    }

    /// `hidden = activation(gate × inputs) * (up × inputs)`, for the strips from `first_strip` on.
    fn gate(
        &self,
        block: &FeedForward<Self>,
        first_strip: usize,
        inputs: &[Block],
        hidden: &mut [Block],
    ) {
        let tokens = inputs.len() / (self.capacity.shape.width / LANES);
        let coefficients = block.activation.coefficients();
        let scratch = || vec![ZERO; 2 * tokens];

        let outputs = hidden.par_chunks_mut(tokens).enumerate();
        outputs.for_each_init(scratch, |products, (index, hidden)| {
            products.fill(ZERO);
            for (matrix, out) in block.gate_up.iter().zip(products.chunks_mut(tokens)) {
                let strip = self.arena.strip(matrix, first_strip + index);
                self.kernels.multiply(strip, inputs, out);
            }
            let (gates, ups) = products.split_at_mut(tokens);
            self.kernels.gate(coefficients, gates, ups, hidden);
        });
    }

    /// Adds `matrix × inputs` to the stream.
    fn add_product(&mut self, matrix: &Matrix, inputs: &[Block], residual: &Residual<Self>) {
        if residual.norm.is_some() || residual.scale != 1.0 {
            let mut products = take(&mut self.products);
            self.multiply(matrix, inputs, &mut products);
            self.products = products;
            return self.add_products(residual);
        }

        let outputs = self.stream.par_chunks_mut(self.batch.len());
        outputs.enumerate().for_each(|(index, stream)| {
            let strip = self.arena.strip(matrix, index);
            self.kernels.multiply(strip, inputs, stream);
        });
    }

    /// Adds `products` to the stream.
    fn add_products(&mut self, residual: &Residual<Self>) {
        if let Some(gains) = &residual.norm {
            let epsilon = self.capacity.shape.norm_epsilon;
            normalize_in_place(&*self.kernels, &mut self.products, gains, epsilon);
        }
        for (sums, products) in self.stream.iter_mut().zip(&self.products) {
            add_scaled(sums, residual.scale, products);
        }
    }
}

/// The factor of the RMS norm for each token of `values`.
fn norm_scales(kernels: &dyn Kernels, values: &[Lanes], tokens: usize, epsilon: f32) -> Vec<f32> {
    let width = values.len() / tokens * LANES;
    let scale = |token: usize| {
        let mean_square = kernels.sum_of_squares(&values[token..], tokens) / width as f32;
        (mean_square + epsilon).sqrt().recip()
    };
    (0..tokens).map(scale).collect()
}

/// `values = rms_norm(values) * gains`
fn normalize_in_place(kernels: &dyn Kernels, values: &mut [Lanes], gains: &[f32], epsilon: f32) {
    let tokens = values.len() * LANES / gains.len();
    let scales = norm_scales(kernels, values, tokens, epsilon);
    for (group, gains) in values.chunks_mut(tokens).zip(gains.chunks(LANES)) {
        for (values, scale) in group.iter_mut().zip(&scales) {
            for (value, gain) in values.iter_mut().zip(gains) {
                *value *= scale * gain;
            }
        }
    }
}

fn add_scaled(sums: &mut Lanes, scale: f32, values: &Lanes) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += scale * value;
    }
}

impl Device for Cpu {
    type Vector = Vec<f32>;
    type Matrix = Matrix;
    type Qkv = [Matrix; 3];
    type GateUp = [Matrix; 2];
    type Cache = Cache;

    fn vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn matrix(&mut self, tensor: &Tensor) -> Result<Matrix> {
        self.pool.install(|| self.arena.add(tensor))
    }

    fn qkv(&mut self, [query, key, value]: &[Tensor; 3]) -> Result<Self::Qkv> {
        Ok([self.matrix(query)?, self.matrix(key)?, self.matrix(value)?])
    }

    fn gate_up(&mut self, [gate, up]: &[Tensor; 2]) -> Result<Self::GateUp> {
        Ok([self.matrix(gate)?, self.matrix(up)?])
    }

    fn cache(&mut self) -> Result<Cache> {
        Cache::new(&self.capacity)
    }

    fn run(&mut self, batch: &[Token], pass: impl FnOnce(&mut Self) + Send) -> Result<()> {
        self.batch = batch.to_vec();
        team::run_awake(&self.pool.clone(), || pass(self));
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, scale: f32) {
        let tokens = self.batch.len();
        let groups = self.capacity.shape.width / LANES;
        self.stream.resize(groups * tokens, ZERO);

        for (index, token) in self.batch.iter().enumerate() {
            let row = token.id as usize;
            let strip = self.arena.strip(table, row / LANES);
            for (group, values) in strip.row(row % LANES).enumerate() {
                self.stream[group * tokens + index] = values.map(|value| scale * value);
            }
        }
    }

    fn attend(&mut self, attention: &Attention<Self>, rope: &Vec<f32>, cache: &mut Cache) {
        self.project_qkv(attention, rope);
        self.distribute_qkv(cache);
        self.attend_heads(attention, cache);
        self.collect_attended();
    }

    fn add_attended(&mut self, matrix: &Matrix, residual: &Residual<Self>) {
        let attended = take(&mut self.attended);
        self.add_product(matrix, &attended, residual);
        self.attended = attended;
    }

    fn add_feed_forward(&mut self, block: &FeedForward<Self>, residual: &Residual<Self>) {
        self.normalize(&block.norm);
        let mut hidden = take(&mut self.hidden);
        let groups = self.capacity.shape.hidden / LANES;
        hidden.resize(groups * self.batch.len(), Block::default());

        self.gate(block, 0, &self.normed, &mut hidden);
        self.add_product(&block.down, &hidden, residual);
        self.hidden = hidden;
    }

    fn add_experts(
        &mut self,
        router: &Matrix,
        experts: &FeedForward<Self>,
        residual: &Residual<Self>,
    ) {
        self.normalize(&experts.norm);
        self.route(router);
        self.gate_experts(experts);
        self.sum_experts(&experts.down);
        self.add_products(residual);
    }

    fn keep_outputs(&mut self) {
        let mut tokens = self.batch.iter().cycle();
        self.stream
            .retain(|_| tokens.next().is_some_and(|token| token.is_output));
        self.batch.retain(|token| token.is_output);
    }

    fn project_logits(&mut self, norm: &Vec<f32>, matrix: &Matrix) {
        self.normalize(norm);
        self.logits = self.multiply_normed(matrix, self.capacity.shape.vocabulary);
    }

    fn copy_prefix(&mut self, caches: &mut [Cache], prefix: Prefix) -> Result<()> {
        let copy = || caches.par_iter_mut().for_each(|cache| cache.copy(prefix));
        self.pool.install(copy);
        Ok(())
    }

    fn logits(&mut self, output: usize) -> Result<&[f32]> {
        let vocabulary = self.capacity.shape.vocabulary;
        Ok(&self.logits[output * vocabulary..][..vocabulary])
    }
}
