//! A mixture of experts. Each expert's tokens are gathered into a small batch of their own.

use rayon::prelude::*;

use super::activations::Block;
use super::packing::Matrix;
use super::simd::LANES;
use super::{Cpu, ZERO};
use crate::device::{FeedForward, best_of};

/// One expert, and its share of the batch.
#[derive(Default)]
pub(super) struct Expert {
    /// The indices of its tokens, in rising order.
    tokens: Vec<usize>,
    /// Its weight for each of them.
    weights: Vec<f32>,
    inputs: Vec<Block>,
    hidden: Vec<Block>,
}

impl Cpu {
    /// Gives each token of `normed` to its experts.
    pub(super) fn route(&mut self, router: &Matrix) {
        let shape = self.capacity.shape;
        self.experts.resize_with(shape.experts, Expert::default);
        for expert in &mut self.experts {
            expert.tokens.clear();
            expert.weights.clear();
        }

        let scores = self.multiply_normed(router, shape.experts);
        for (token, scores) in scores.chunks(shape.experts).enumerate() {
            let chosen = best_of(scores, shape.used_experts);
            let odds = |score: f32| (score - chosen[0].logit).exp();
            let total: f32 = chosen.iter().map(|choice| odds(choice.logit)).sum();
            for choice in &chosen {
                let expert = &mut self.experts[choice.token as usize];
                expert.tokens.push(token);
                expert.weights.push(odds(choice.logit) / total);
            }
        }
    }

    /// Fills each expert's `hidden`.
    pub(super) fn gate_experts(&mut self, block: &FeedForward<Self>) {
        let tokens = self.batch.len();
        let strips = self.capacity.shape.hidden / LANES;
        let mut experts = std::mem::take(&mut self.experts);

        let numbered = experts.iter_mut().enumerate();
        let busy: Vec<_> = numbered.filter(|(_, it)| !it.tokens.is_empty()).collect();
        busy.into_par_iter().for_each(|(number, expert)| {
            expert.inputs.clear();
            for group in self.normed.chunks(tokens) {
                let gathered = expert.tokens.iter().map(|&token| group[token]);
                expert.inputs.extend(gathered);
            }
            let size = strips * expert.tokens.len();
            expert.hidden.resize(size, Block::default());
            self.gate(block, number * strips, &expert.inputs, &mut expert.hidden);
        });
        self.experts = experts;
    }

    /// `products = Σ weight × down × hidden`. A token's experts are added in the order of their
    /// numbers, whatever else is in the batch.
    pub(super) fn sum_experts(&mut self, down: &Matrix) {
        let tokens = self.batch.len();
        let strips = self.capacity.shape.width / LANES;
        let numbered = self.experts.iter().enumerate();
        let busy: Vec<_> = numbered.filter(|(_, it)| !it.tokens.is_empty()).collect();

        self.products.resize(strips * tokens, ZERO);
        let outputs = self.products.par_chunks_mut(tokens).enumerate();
        outputs.for_each_init(Vec::new, |products, (index, sums)| {
            sums.fill(ZERO);
            for &(number, expert) in &busy {
                products.clear();
                products.resize(expert.tokens.len(), ZERO);
                let strip = self.arena.strip(down, number * strips + index);
                self.kernels.multiply(strip, &expert.hidden, products);

                let shares = expert.tokens.iter().zip(&expert.weights);
                for ((&token, &weight), product) in shares.zip(&*products) {
                    super::add_scaled(&mut sums[token], weight, product);
                }
            }
        });
    }
}
