//! The hot loops, compiled once for each instruction set and chosen when the model loads.

use super::activations::{self, Block};
use super::attention::{self, Head};
use super::multiply::multiply;
use super::packing::Strip;
use super::simd::{Lanes, Portable, Simd};

/// Every instruction set that this processor has, fastest first.
pub(super) fn available() -> impl Iterator<Item = Box<dyn Kernels>> {
    fn boxed(set: Option<impl Simd>) -> Option<Box<dyn Kernels>> {
        Some(Box::new(set?))
    }
    let sets = [
        #[cfg(target_arch = "x86_64")]
        boxed(super::x86::Avx512::detect()),
        #[cfg(target_arch = "x86_64")]
        boxed(super::x86::Avx2::detect()),
        boxed(Some(Portable)),
    ];
    sets.into_iter().flatten()
}

macro_rules! kernels {
    ($s:ident: $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {
        pub(super) trait Kernels: Send + Sync {
            fn name(&self) -> &'static str;
            $(fn $name(&self, $($argument: $type),*) $(-> $result)?;)*
        }

        impl<S: Simd> Kernels for S {
            fn name(&self) -> &'static str {
                S::NAME
            }

            $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
                let $s = *self;
                $s.enable(#[inline(always)] move || $body)
            })*
        }
    };
}

kernels! { s:
    fn multiply(strip: Strip, inputs: &[Block], out: &mut [Lanes]) = multiply(s, strip, inputs, out);
    fn attend(head: Head, queries: &mut [Lanes], lengths: &[usize], scores: &mut Vec<Lanes>) =
        attention::attend(s, head, queries, lengths, scores);
    fn gate(gates: &[Lanes], ups: &[Lanes], blocks: &mut [Block]) = activations::gate(gates, ups, blocks);
    fn scale(stream: &[Lanes], gains: &Lanes, scales: &[f32], blocks: &mut [Block]) =
        activations::scale(stream, gains, scales, blocks);
    fn sum_of_squares(groups: &[Lanes], stride: usize) -> f32 = activations::sum_of_squares(groups, stride);
    fn rotate(values: &mut Lanes, angles: &Lanes) = activations::rotate(values, angles);
    fn set(block: &mut Block, values: &Lanes) = block.set(values);
}
