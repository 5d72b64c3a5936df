//! What a swap must show: that the native inputs are those of the gate, and that only the front
//! differs.

pub(crate) mod compare;
mod listed;
mod native;
mod proof;

pub use compare::Comparison;
pub use native::{Native, Waiver};
pub use proof::{FrontSource, NativeCheck, Proof};
