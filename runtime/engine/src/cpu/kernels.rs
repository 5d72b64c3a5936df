//! The hot loops, compiled once for each instruction set and chosen when the model loads.

use super::activations::{self, Block};
use super::attention::{self, Head};
use super::multiply::multiply;
use super::packing::Strip;
use super::simd::{Lanes, Portable, Simd};

/// Every instruction set that this processor has, fastest first.
pub(super) fn available() -> Vec<Box<dyn Kernels>> {
    let mut sets = vector_sets();
    sets.push(Box::new(Portable));
    sets
}

#[cfg(target_arch = "x86_64")]
fn vector_sets() -> Vec<Box<dyn Kernels>> {
    let mut sets: Vec<Box<dyn Kernels>> = Vec::new();
    if let Some(avx512) = super::x86::Avx512::detect() {
        sets.push(Box::new(avx512));
    }
    if let Some(avx2) = super::x86::Avx2::detect() {
        sets.push(Box::new(avx2));
    }
    sets
}

#[cfg(target_arch = "aarch64")]
fn vector_sets() -> Vec<Box<dyn Kernels>> {
    match super::arm::Neon::detect() {
        Some(neon) => vec![Box::new(neon)],
        None => Vec::new(),
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn vector_sets() -> Vec<Box<dyn Kernels>> {
    Vec::new()
}

/// Declares the trait `Kernels`, and implements it for every [`Simd`]. Each body is inlined into a
/// function that enables the instruction set, and may refer to that set by the name given first.
macro_rules! kernels {
    (
        $simd:ident:
        $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*
    ) => {
        pub(super) trait Kernels: Send + Sync {
            fn name(&self) -> &'static str;
            $(fn $name(&self, $($argument: $type),*) $(-> $result)?;)*
        }

        impl<S: Simd> Kernels for S {
            fn name(&self) -> &'static str {
                S::NAME
            }

            $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
                let $simd = *self;
                $simd.enable(#[inline(always)] move || $body)
            })*
        }
    };
}

kernels! {
    simd:

    fn multiply(strip: Strip, inputs: &[Block], out: &mut [Lanes]) {
        multiply(simd, strip, inputs, out)
    }

    fn attend(head: Head, queries: &mut [Lanes], lengths: &[usize], scores: &mut Vec<Lanes>) {
        attention::attend(simd, head, queries, lengths, scores)
    }

    fn gate(coefficients: [f32; 2], gates: &[Lanes], ups: &mut [Lanes], blocks: &mut [Block]) {
        activations::gate(coefficients, gates, ups, blocks)
    }

    fn scale(stream: &[Lanes], gains: &Lanes, scales: &[f32], blocks: &mut [Block]) {
        activations::scale(stream, gains, scales, blocks)
    }

    fn sum_of_squares(groups: &[Lanes], stride: usize) -> f32 {
        activations::sum_of_squares(groups, stride)
    }

    fn rotate(values: &mut Lanes, angles: &Lanes) {
        activations::rotate(values, angles)
    }

    fn set(block: &mut Block, values: &Lanes) {
        block.set(values)
    }
}
