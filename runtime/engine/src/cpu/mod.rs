//! The CPU back end.
//!
//! Activations are `[group][token]`, a group being 32 consecutive values. A strip of 32 rows of weights yields one
//! group for every token, so threads share a product by strips and each owns what it writes.

mod activations;
mod attention;
mod kernels;
mod multiply;
mod packing;
mod simd;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::Arc;

use gguf::Tensor;
use rayon::ThreadPool;
use rayon::prelude::*;

use crate::device::{Batch, Device, Input, Logits, Plan};
use crate::{Error, Result, Shape};
use activations::Block;
use attention::{Cache, QUERIES};
use kernels::Kernels;
use packing::{Matrix, Store};
use simd::{LANES, Lanes};

const ZERO: Lanes = [0.0; LANES];

/// Light work on fewer groups than this is done sooner than another thread could join in.
const WORTH_SHARING: usize = 256;

pub(crate) struct Cpu {
    plan: Plan,
    kernels: Box<dyn Kernels>,
    pool: Arc<ThreadPool>,
    store: Store,

    tokens: Vec<u32>,
    position: usize,
    wanted: Logits,

    stream: Vec<Lanes>,
    normed: Vec<Block>,
    products: Vec<Lanes>,
    /// `[kv_head][token][head among those that share it][group]`: the queries, and then what they attended to.
    heads: Vec<Lanes>,
    attended: Vec<Block>,
    hidden: Vec<Block>,
    logits: Vec<f32>,
}

impl Cpu {
    pub fn new(plan: Plan, threads: usize) -> Result<Self> {
        let kernels = kernels::available()
            .next()
            .expect("the portable kernels run anywhere");
        log::info!("CPU: {threads} threads, {} instructions", kernels.name());
        Self::with_kernels(plan, threads, kernels)
    }

    fn with_kernels(plan: Plan, threads: usize, kernels: Box<dyn Kernels>) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        Ok(Self {
            plan,
            kernels,
            pool: Arc::new(pool.map_err(|cause| {
                Error::Device(format!("cannot start {threads} threads: {cause}"))
            })?),
            store: Store::default(),
            tokens: Vec::new(),
            position: 0,
            wanted: Logits::None,
            stream: Vec::new(),
            normed: Vec::new(),
            products: Vec::new(),
            heads: Vec::new(),
            attended: Vec::new(),
            hidden: Vec::new(),
            logits: Vec::new(),
        })
    }

    /// `normed = rms_norm(stream)`, for the tokens from `first` on.
    fn normalize(&mut self, gains: &[f32], first: usize) {
        let (tokens, kernels) = (self.tokens.len(), &*self.kernels);
        let scale = |token: usize| {
            let mean = kernels.sum_of_squares(&self.stream[token..], tokens) / gains.len() as f32;
            (mean + self.plan.shape.norm_epsilon).sqrt().recip()
        };
        let scales: Vec<f32> = (first..tokens).map(scale).collect();
        self.normed
            .resize(gains.len() / LANES * scales.len(), Block::default());
        let groups = self
            .normed
            .par_chunks_mut(scales.len())
            .zip(self.stream.par_chunks(tokens));
        (groups
            .zip(gains.as_chunks().0)
            .with_min_len(WORTH_SHARING.div_ceil(scales.len())))
        .for_each(|((normed, stream), gains)| {
            kernels.scale(&stream[first..], gains, &scales, normed)
        });
    }

    /// Where [`Self::heads`] holds a token's `group`th 32 query values.
    fn head_index(shape: &Shape, tokens: usize, group: usize, token: usize) -> usize {
        let per_kv_head = shape.query_width() / shape.kv_heads / LANES;
        (group / per_kv_head * tokens + token) * per_kv_head + group % per_kv_head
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
        self.pool.install(|| self.store.add(tensor))
    }

    fn qkv(&mut self, [query, key, value]: &[Tensor; 3]) -> Result<Self::Qkv> {
        Ok([self.matrix(query)?, self.matrix(key)?, self.matrix(value)?])
    }

    fn gate_up(&mut self, [gate, up]: &[Tensor; 2]) -> Result<Self::GateUp> {
        Ok([self.matrix(gate)?, self.matrix(up)?])
    }

    fn cache(&mut self) -> Result<Cache> {
        Cache::new(&self.plan)
    }

    fn run(&mut self, batch: Batch, pass: impl FnOnce(&mut Self) + Send) -> Result<()> {
        (self.tokens, self.position, self.wanted) =
            (batch.tokens.to_vec(), batch.position, batch.logits);
        self.pool.clone().install(|| pass(self));
        Ok(())
    }

    fn embed(&mut self, table: &Matrix) {
        let tokens = self.tokens.len();
        self.stream
            .resize(self.plan.shape.width / LANES * tokens, ZERO);
        for (index, token) in self.tokens.iter().map(|&token| token as usize).enumerate() {
            let row = self.store.strip(table, token / LANES).row(token % LANES);
            self.stream[index..]
                .iter_mut()
                .step_by(tokens)
                .zip(row)
                .for_each(|(group, values)| *group = values);
        }
    }

    fn project_qkv(
        &mut self,
        norm: &Vec<f32>,
        [query, key, value]: &Self::Qkv,
        rope: &Vec<f32>,
        cache: &mut Cache,
    ) {
        self.normalize(norm, 0);
        let (tokens, shape) = (self.tokens.len(), self.plan.shape);
        let (rotated, per_head) = (query.strips + key.strips, shape.head_size / LANES);
        let angles = &rope.as_chunks::<LANES>().0[self.position * per_head..];
        self.products
            .resize((rotated + value.strips) * tokens, ZERO);
        self.products
            .par_chunks_mut(tokens)
            .enumerate()
            .for_each(|(index, out)| {
                let strip = match index {
                    _ if index < query.strips => self.store.strip(query, index),
                    _ if index < rotated => self.store.strip(key, index - query.strips),
                    _ => self.store.strip(value, index - rotated),
                };
                out.fill(ZERO);
                self.kernels.multiply(strip, &self.normed, out);
                if index < rotated {
                    let angles = angles[index % per_head..].iter().step_by(per_head);
                    out.iter_mut()
                        .zip(angles)
                        .for_each(|(values, angles)| self.kernels.rotate(values, angles));
                }
            });

        let (queries, rest) = self.products.split_at(query.strips * tokens);
        let (keys, values) = rest.split_at(key.strips * tokens);
        self.heads.resize(queries.len(), ZERO);
        for (index, query) in queries.iter().enumerate() {
            self.heads[Self::head_index(&shape, tokens, index / tokens, index % tokens)] = *query;
        }
        for (index, (keys, values)) in keys.iter().zip(values).enumerate() {
            cache.store(self.position + index % tokens, index / tokens, keys, values);
        }
    }

    fn attend(&mut self, cache: &Cache) {
        let (tokens, shape) = (self.tokens.len(), self.plan.shape);
        let (sharing, per_head) = (shape.heads / shape.kv_heads, shape.head_size / LANES);
        self.heads
            .par_chunks_mut(tokens * sharing * per_head)
            .enumerate()
            .for_each(|(kv_head, queries)| {
                queries
                    .par_chunks_mut(QUERIES * per_head)
                    .enumerate()
                    .for_each_init(Vec::new, |scores, (tile, queries)| {
                        let lengths: [_; QUERIES] = std::array::from_fn(|row| {
                            self.position + (tile * QUERIES + row) / sharing + 1
                        });
                        let lengths = &lengths[..queries.len() / per_head];
                        self.kernels
                            .attend(cache.head(kv_head), queries, lengths, scores);
                    });
            });
        self.attended.resize(self.heads.len(), Block::default());
        self.attended
            .par_iter_mut()
            .enumerate()
            .with_min_len(WORTH_SHARING)
            .for_each(|(index, block)| {
                self.kernels.set(
                    block,
                    &self.heads[Self::head_index(&shape, tokens, index / tokens, index % tokens)],
                );
            });
    }

    fn project_gated(&mut self, norm: &Vec<f32>, [gate, up]: &Self::GateUp) {
        self.normalize(norm, 0);
        let tokens = self.tokens.len();
        self.hidden.resize(gate.strips * tokens, Block::default());
        let scratch = || vec![ZERO; 2 * tokens];
        self.hidden
            .par_chunks_mut(tokens)
            .enumerate()
            .for_each_init(scratch, |products, (index, hidden)| {
                products.fill(ZERO);
                let (gates, ups) = products.split_at_mut(tokens);
                self.kernels
                    .multiply(self.store.strip(gate, index), &self.normed, gates);
                self.kernels
                    .multiply(self.store.strip(up, index), &self.normed, ups);
                self.kernels.gate(gates, ups, hidden);
            });
    }

    fn add_projection(&mut self, matrix: &Matrix, input: Input) {
        let inputs = if input == Input::Attended {
            &self.attended
        } else {
            &self.hidden
        };
        (self.stream.par_chunks_mut(self.tokens.len()).enumerate()).for_each(|(index, stream)| {
            self.kernels
                .multiply(self.store.strip(matrix, index), inputs, stream)
        });
    }

    fn project_logits(&mut self, norm: &Vec<f32>, matrix: &Matrix) {
        let tokens = if self.wanted == Logits::All {
            self.tokens.len()
        } else {
            1
        };
        self.normalize(norm, self.tokens.len() - tokens);
        self.products.resize(matrix.strips * tokens, ZERO);
        self.products
            .par_chunks_mut(tokens)
            .enumerate()
            .for_each(|(index, out)| {
                out.fill(ZERO);
                self.kernels
                    .multiply(self.store.strip(matrix, index), &self.normed, out);
            });
        self.logits.clear();
        for token in 0..tokens {
            self.products[token..]
                .iter()
                .step_by(tokens)
                .for_each(|group| self.logits.extend(group));
            self.logits
                .truncate((token + 1) * self.plan.shape.vocabulary);
        }
    }

    fn logits(&mut self) -> Result<&[f32]> {
        Ok(&self.logits)
    }
}
