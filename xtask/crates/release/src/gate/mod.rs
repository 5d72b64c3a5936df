//! Gates: records that bind test results to a digest.

pub mod criteria;
mod layer_index;
mod record;
pub(crate) mod smoke;
mod tested;

pub(crate) use layer_index::LayerIndex;
pub use record::{Gate, GateFile};
pub use tested::Tested;
pub(crate) use tested::acceptance_lines;
