//! Is this image fit to ship? [`verdict`] alone says, and every verb that ships one asks it.
//!
//! `docs/proof.md` says what gates and proofs show, and whom they trust.

mod evidence;
pub mod gate;
pub mod host;
mod index_verdict;
mod machine;
pub mod matrix;
pub mod probes;
pub mod runs;
pub mod signing;
pub mod swap;
pub mod verbs;
mod verdict;

pub use evidence::{History, Keys, Trust, description};
pub use index_verdict::{IndexVerdict, PlatformVerdict};
pub use machine::Machine;
pub use verdict::{Failure, Gated, Verdict, verdict};
