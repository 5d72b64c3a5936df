//! From the stream to attention's results: the heads' products, their way into the cache, and the
//! division of attention among threads.

use rayon::prelude::*;

use super::activations::Block;
use super::attention::{Cache, QUERIES};
use super::simd::{LANES, Lanes};
use super::{Cpu, MIN_GROUPS_PER_THREAD, ZERO};
use crate::Shape;
use crate::device::{Attention, Token, runs};

/// Some queries of one run that share a key head.
struct Tile<'a> {
    kv_head: usize,
    run: &'a [Token],
    /// Counts all the queries of that run and key head.
    first_query: usize,
    queries: &'a mut [Lanes],
}

impl Cpu {
    /// Leaves the queries, keys and values in `products`. A thread takes a head at a time.
    pub(super) fn project_qkv(&mut self, attention: &Attention<Self>, rope: &[f32]) {
        self.normalize(&attention.norm);

        let shape = &self.capacity.shape;
        let tokens = self.batch.len();
        let groups = shape.head_size / LANES;
        let (angles, _) = rope.as_chunks::<LANES>();
        let first_heads = [0, shape.heads, shape.heads + shape.kv_heads];

        let all_heads = shape.heads + 2 * shape.kv_heads;
        self.products.resize(all_heads * groups * tokens, ZERO);
        let heads = self.products.par_chunks_mut(groups * tokens);
        heads.enumerate().for_each(|(head, products)| {
            // 0 for a query, 1 for a key and 2 for a value.
            let kind = first_heads.partition_point(|&first| first <= head) - 1;
            let first_strip = (head - first_heads[kind]) * groups;
            for (group, out) in products.chunks_mut(tokens).enumerate() {
                let bias = attention.bias.as_ref();
                out.fill(bias.map_or(ZERO, |bias| bias.as_chunks().0[head * groups + group]));
                let strip = self.arena.strip(&attention.qkv[kind], first_strip + group);
                self.kernels.multiply(strip, &self.normed, out);
            }
            if kind == 2 {
                return;
            }

            if let Some(gains) = &attention.head_norms {
                let gains = &gains[kind * shape.head_size..][..shape.head_size];
                super::normalize_in_place(&*self.kernels, products, gains, shape.norm_epsilon);
            }
            for (group, out) in products.chunks_mut(tokens).enumerate() {
                for (values, token) in out.iter_mut().zip(&self.batch) {
                    self.kernels
                        .rotate(values, &angles[token.position * groups + group]);
                }
            }
        });
    }

    /// Moves the queries from `products` to `heads`, and the keys and values to the cache.
    pub(super) fn distribute_qkv(&mut self, cache: &mut Cache) {
        let tokens = self.batch.len();
        let shape = &self.capacity.shape;
        let (queries, rest) = self.products.split_at(shape.query_width() / LANES * tokens);
        let (keys, values) = rest.split_at(shape.kv_width() / LANES * tokens);

        self.heads.resize(queries.len(), ZERO);
        for (group, queries) in queries.chunks(tokens).enumerate() {
            for (index, query) in places_in_heads(shape, tokens, group).zip(queries) {
                self.heads[index] = *query;
            }
        }

        for (group, (keys, values)) in keys.chunks(tokens).zip(values.chunks(tokens)).enumerate() {
            for ((token, keys), values) in self.batch.iter().zip(keys).zip(values) {
                cache.store(token, group, keys, values);
            }
        }
    }

    /// Replaces the queries in `heads` with attention's results.
    pub(super) fn attend_heads(&mut self, attention: &Attention<Self>, cache: &Cache) {
        let shape = &self.capacity.shape;
        let heads_per_kv_head = shape.heads_per_kv_head();
        let groups = shape.head_size / LANES;

        let mut tiles = Vec::new();
        let mut rest = &mut self.heads[..];
        for kv_head in 0..shape.kv_heads {
            for run in runs(&self.batch) {
                let queries = rest.split_off_mut(..run.len() * heads_per_kv_head * groups);
                let queries = queries.expect("a query for each head of each token");
                for (index, queries) in queries.chunks_mut(QUERIES * groups).enumerate() {
                    tiles.push(Tile {
                        kv_head,
                        run,
                        first_query: index * QUERIES,
                        queries,
                    });
                }
            }
        }

        let tiles = tiles.into_par_iter();
        tiles.for_each_init(Vec::new, |scores, tile| {
            let first = tile.run[0];
            let length = |row| first.position + (tile.first_query + row) / heads_per_kv_head + 1;
            let lengths: [usize; QUERIES] = std::array::from_fn(length);
            let lengths = &lengths[..tile.queries.len() / groups];
            let head = cache.head(first.sequence, tile.kv_head, attention);
            self.kernels.attend(head, tile.queries, lengths, scores);
        });
    }

    /// Rounds attention's results, and puts them back in the order `[group][token]`.
    pub(super) fn collect_attended(&mut self) {
        let tokens = self.batch.len();
        self.attended.resize(self.heads.len(), Block::default());
        self.attended
            .par_chunks_mut(tokens)
            .enumerate()
            .with_min_len(MIN_GROUPS_PER_THREAD.div_ceil(tokens))
            .for_each(|(group, blocks)| {
                let places = places_in_heads(&self.capacity.shape, tokens, group);
                for (index, block) in places.zip(blocks) {
                    self.kernels.set(block, &self.heads[index]);
                }
            });
    }
}

/// Where each token has this group of its queries in [`Cpu::heads`].
fn places_in_heads(shape: &Shape, tokens: usize, group: usize) -> impl Iterator<Item = usize> {
    let groups_per_kv_head = shape.query_width() / shape.kv_heads / LANES;
    let kv_head = group / groups_per_kv_head;
    let first = kv_head * tokens * groups_per_kv_head + group % groups_per_kv_head;
    (first..).step_by(groups_per_kv_head)
}
