//! The launches of a feed-forward block, dense or of experts.

use super::launch::{Args, Epilogue, Kernel};
use super::memory::stride;
use super::multiply::Matrix;
use super::operations::Gpu;
use crate::device::{FeedForward, Residual};

/// The gated values of trained models can pass the largest f16, so they are stored this much smaller.
const HIDDEN_HEADROOM: f32 = 16.0;

impl Gpu {
    pub fn add_dense(&mut self, block: &FeedForward<Self>, residual: &Residual<Self>) {
        let (args, residual) = self.gate_args(block, residual);
        self.multiply(&block.gate_up, 1, args);
        self.add_product(&block.down, self.activations.hidden, &residual);
    }

    pub fn add_mixture(
        &mut self,
        router: &Matrix,
        experts: &FeedForward<Self>,
        residual: &Residual<Self>,
    ) {
        let (args, residual) = self.gate_args(experts, residual);
        self.route(router, args);
        self.multiply_experts(&experts.gate_up, self.routed(args));

        // The vector kernel sums over the experts itself.
        let used_experts = self.capacity.shape.used_experts;
        let parts = if args.tokens > 1 { used_experts } else { 1 };
        let args = Args {
            input: self.activations.hidden,
            ..self.routed(self.shared)
        };
        let args = self.join_stream(&residual, parts, args);
        self.multiply_experts(&experts.down, args);
    }

    /// The arguments of the gate, and how the product that follows it then joins the stream.
    fn gate_args(
        &mut self,
        block: &FeedForward<Self>,
        residual: &Residual<Self>,
    ) -> (Args, Residual<Self>) {
        // A norm after the product would not undo the division exactly, because of its epsilon.
        let headroom = if residual.norm.is_some() {
            1.0
        } else {
            HIDDEN_HEADROOM
        };
        let residual = Residual {
            norm: residual.norm,
            scale: residual.scale * headroom,
        };
        let args = Args {
            epilogue: Epilogue::Gate,
            scale: headroom.recip(),
            sigmoid: block.activation.coefficients(),
            output: self.activations.hidden,
            output_stride: stride(self.capacity.shape.hidden) as u32,
            ..self.shared
        };
        (self.normalize(block.norm, args), residual)
    }

    /// Scores the experts for the normalised input in `args`. For a matrix kernel, it also lists each
    /// expert's tokens.
    fn route(&mut self, router: &Matrix, args: Args) {
        let experts = self.capacity.shape.experts;
        let parts = self.parts(router);
        let scoring = Args {
            epilogue: Epilogue::Store,
            products: self.activations.scores,
            product_stride: stride(experts) as u32,
            ..args
        };
        self.multiply(router, parts, scoring);

        if args.tokens > 1 {
            let args = Args {
                parts: parts as u32,
                ..self.routed(args)
            };
            self.launch(Kernel::Route, [args.tokens as usize, 1], args);
            self.launch(Kernel::GroupChoices, [experts, 1], args);
        }
    }

    fn routed(&self, args: Args) -> Args {
        Args {
            scores: self.activations.scores,
            choices: self.activations.choices,
            members: self.activations.members,
            ..args
        }
    }
}
