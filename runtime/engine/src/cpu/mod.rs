//! The CPU back end.
//!
//! Activations are stored as `[group][token]`, where a group is 32 consecutive values. A strip of
//! 32 rows of weights yields one group for every token. Threads therefore divide a product by
//! strips, and no two write to the same place.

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

use std::array::from_fn;
use std::sync::Arc;

use gguf::Tensor;
use rayon::ThreadPool;
use rayon::prelude::*;

use crate::device::{Batch, Capacity, Device, Input, Logits};
use crate::{Error, Result, Shape};
use activations::Block;
use attention::{Cache, QUERIES};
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

    // The current batch.
    tokens: Vec<u32>,
    position: usize,
    wanted: Logits,

    // Its activations.
    stream: Vec<Lanes>,
    normed: Vec<Block>,
    products: Vec<Lanes>,
    /// `[kv_head][token][query head of that kv_head][group]`. Holds the queries, until attention
    /// replaces them with its results.
    heads: Vec<Lanes>,
    attended: Vec<Block>,
    hidden: Vec<Block>,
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
        let tokens = self.tokens.len();
        let kernels = &*self.kernels;
        let scale_of = |token: usize| {
            let squares = kernels.sum_of_squares(&self.stream[token..], tokens);
            let mean_square = squares / gains.len() as f32;
            (mean_square + self.capacity.shape.norm_epsilon)
                .sqrt()
                .recip()
        };
        let scales: Vec<f32> = (first..tokens).map(scale_of).collect();

        let (gains, _) = gains.as_chunks::<LANES>();
        let normed_tokens = scales.len();
        self.normed
            .resize(gains.len() * normed_tokens, Block::default());
        self.normed
            .par_chunks_mut(normed_tokens)
            .zip(self.stream.par_chunks(tokens))
            .zip(gains)
            .with_min_len(MIN_GROUPS_PER_THREAD.div_ceil(normed_tokens))
            .for_each(|((normed, stream), gains)| {
                kernels.scale(&stream[first..], gains, &scales, normed)
            });
    }

    /// Moves the queries from `products` to `heads`, and the keys and values to the cache.
    fn distribute_qkv(&mut self, cache: &mut Cache) {
        let tokens = self.tokens.len();
        let shape = &self.capacity.shape;
        let (queries, rest) = self.products.split_at(shape.query_width() / LANES * tokens);
        let (keys, values) = rest.split_at(shape.kv_width() / LANES * tokens);

        self.heads.resize(queries.len(), ZERO);
        for (index, query) in queries.iter().enumerate() {
            self.heads[index_in_heads(shape, tokens, index)] = *query;
        }

        for (index, (keys, values)) in keys.iter().zip(values).enumerate() {
            let group = index / tokens;
            let token = index % tokens;
            cache.store(self.position + token, group, keys, values);
        }
    }

    /// Rounds attention's results, and puts them back in the order `[group][token]`.
    fn collect_attended(&mut self) {
        let tokens = self.tokens.len();
        self.attended.resize(self.heads.len(), Block::default());
        self.attended
            .par_iter_mut()
            .enumerate()
            .with_min_len(MIN_GROUPS_PER_THREAD)
            .for_each(|(index, block)| {
                let values = &self.heads[index_in_heads(&self.capacity.shape, tokens, index)];
                self.kernels.set(block, values);
            });
    }
}

/// Converts an index in the order `[group][token]` to the order of [`Cpu::heads`].
fn index_in_heads(shape: &Shape, tokens: usize, index: usize) -> usize {
    let group = index / tokens;
    let token = index % tokens;
    let groups_per_kv_head = shape.query_width() / shape.kv_heads / LANES;
    let kv_head = group / groups_per_kv_head;
    (kv_head * tokens + token) * groups_per_kv_head + group % groups_per_kv_head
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

    fn run(&mut self, batch: Batch, pass: impl FnOnce(&mut Self) + Send) -> Result<()> {
        self.tokens = batch.tokens.to_vec();
        self.position = batch.position;
        self.wanted = batch.logits;
        self.pool.clone().install(|| pass(self));
        Ok(())
    }

    fn embed(&mut self, table: &Matrix) {
        let tokens = self.tokens.len();
        let groups = self.capacity.shape.width / LANES;
        self.stream.resize(groups * tokens, ZERO);

        for (index, &token) in self.tokens.iter().enumerate() {
            let row = token as usize;
            let strip = self.arena.strip(table, row / LANES);
            for (group, values) in strip.row(row % LANES).enumerate() {
                self.stream[group * tokens + index] = values;
            }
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

        let tokens = self.tokens.len();
        let groups_per_head = self.capacity.shape.head_size / LANES;
        let (angles, _) = rope.as_chunks::<LANES>();
        let angles = &angles[self.position * groups_per_head..];

        // The three matrices are multiplied as one stack. RoPE turns the first two.
        let rotated_strips = query.strips + key.strips;
        let all_strips = rotated_strips + value.strips;
        self.products.resize(all_strips * tokens, ZERO);
        let outputs = self.products.par_chunks_mut(tokens);
        outputs.enumerate().for_each(|(index, out)| {
            let strip = if index < query.strips {
                self.arena.strip(query, index)
            } else if index < rotated_strips {
                self.arena.strip(key, index - query.strips)
            } else {
                self.arena.strip(value, index - rotated_strips)
            };
            out.fill(ZERO);
            self.kernels.multiply(strip, &self.normed, out);

            if index < rotated_strips {
                let group_in_head = index % groups_per_head;
                let angles_by_token = angles[group_in_head..].iter().step_by(groups_per_head);
                for (values, angles) in out.iter_mut().zip(angles_by_token) {
                    self.kernels.rotate(values, angles);
                }
            }
        });

        self.distribute_qkv(cache);
    }

    fn attend(&mut self, cache: &Cache) {
        let tokens = self.tokens.len();
        let heads_per_kv_head = self.capacity.shape.heads_per_kv_head();
        let groups_per_head = self.capacity.shape.head_size / LANES;
        let visible_positions = |query: usize| self.position + query / heads_per_kv_head + 1;

        let groups_per_kv_head = tokens * heads_per_kv_head * groups_per_head;
        let kv_heads = self.heads.par_chunks_mut(groups_per_kv_head);
        kv_heads.enumerate().for_each(|(kv_head, queries)| {
            let tiles = queries
                .par_chunks_mut(QUERIES * groups_per_head)
                .enumerate();
            tiles.for_each_init(Vec::new, |scores, (tile, queries)| {
                let lengths: [_; QUERIES] = from_fn(|row| visible_positions(tile * QUERIES + row));
                let rows = queries.len() / groups_per_head;
                let head = cache.head(kv_head);
                self.kernels.attend(head, queries, &lengths[..rows], scores);
            });
        });

        self.collect_attended();
    }

    fn project_gated(&mut self, norm: &Vec<f32>, [gate, up]: &Self::GateUp) {
        self.normalize(norm, 0);

        let tokens = self.tokens.len();
        let kernels = &*self.kernels;
        let scratch = || vec![ZERO; 2 * tokens];
        self.hidden.resize(gate.strips * tokens, Block::default());
        let outputs = self.hidden.par_chunks_mut(tokens).enumerate();
        outputs.for_each_init(scratch, |products, (index, hidden)| {
            products.fill(ZERO);
            let (gates, ups) = products.split_at_mut(tokens);
            kernels.multiply(self.arena.strip(gate, index), &self.normed, gates);
            kernels.multiply(self.arena.strip(up, index), &self.normed, ups);
            kernels.gate(gates, ups, hidden);
        });
    }

    fn add_projection(&mut self, matrix: &Matrix, input: Input) {
        let inputs = match input {
            Input::Attended => &self.attended,
            Input::Hidden => &self.hidden,
        };
        let outputs = self.stream.par_chunks_mut(self.tokens.len());
        outputs.enumerate().for_each(|(index, stream)| {
            let strip = self.arena.strip(matrix, index);
            self.kernels.multiply(strip, inputs, stream);
        });
    }

    fn project_logits(&mut self, norm: &Vec<f32>, matrix: &Matrix) {
        let tokens = match self.wanted {
            Logits::All => self.tokens.len(),
            Logits::Last | Logits::None => 1,
        };
        self.normalize(norm, self.tokens.len() - tokens);

        self.products.resize(matrix.strips * tokens, ZERO);
        let outputs = self.products.par_chunks_mut(tokens);
        outputs.enumerate().for_each(|(index, out)| {
            out.fill(ZERO);
            let strip = self.arena.strip(matrix, index);
            self.kernels.multiply(strip, &self.normed, out);
        });

        let vocabulary = self.capacity.shape.vocabulary;
        self.logits.clear();
        for token in 0..tokens {
            for group in self.products[token..].iter().step_by(tokens) {
                self.logits.extend(group);
            }
            // Drops the rows that pad the last strip.
            self.logits.truncate((token + 1) * vocabulary);
        }
    }

    fn logits(&mut self) -> Result<&[f32]> {
        Ok(&self.logits)
    }
}
