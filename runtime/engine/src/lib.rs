//! Runs GGUF language models. An [`Engine`] holds several sequences of tokens, extends any of them
//! in one forward pass, and predicts what follows each.

mod architecture;
mod cpu;
mod device;
mod engine;
mod error;
mod forward;
mod gpu;
mod reference;
mod rope;
mod self_test;
mod shape;
pub mod synthetic;
#[cfg(any(target_os = "macos", test))]
mod watchdog;
mod weights;

pub use architecture::Architecture;
pub use device::Candidate;
pub use engine::{Append, Engine, Logits, MAX_SEQUENCES, Memory, Options, check};
pub use error::{Error, Result};
pub use gpu::{GpuInfo, SHORTLIST, Survey, survey};
pub use self_test::{Check, compare_model, self_test};
pub use shape::{MAX_CONTEXT, Shape};
