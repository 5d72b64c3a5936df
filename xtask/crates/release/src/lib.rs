//! Gates, swaps and their proofs. `docs/proof.md` says what each shows and whom it trusts.

mod compare;
mod gate;
mod listed;
pub mod matrix;
mod native;
mod proof;
pub mod signing;
mod swap;
mod verify;

use dunnage_oci::Source;
use dunnage_store::{Digest, Result};

pub use compare::Comparison;

pub use gate::{Candidate, Gate, Gated};
pub use native::{Native, Waiver};
pub use proof::{FrontSource, NativeCheck, Proof};
pub use swap::{Swap, Swapped};
pub use verify::{Verified, verify};

/// Fails unless a digest is signed as the caller demands. Where no key was given, it passes everything.
pub type Trust<'a> = &'a dyn Fn(&dyn Source, Digest) -> Result<()>;
