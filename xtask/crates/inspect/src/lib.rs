//! Will it load, on which GPUs, and what changed.
//!
//! [`Scanner`] and [`scan_file`] reduce a file to its [`Facts`]. [`check`], [`closure`] and
//! [`diff`] are pure functions of trees of facts: they read nothing, and never look at the host.

mod check;
mod closure;
mod diff;
mod document;
mod facts;
mod gpu;
mod loader;
mod lookup;
mod options;
mod scan;
mod symbols;
mod target;
mod user;

pub use check::{
    CudaCause, CudaFloor, DriverCopy, Finding, Floor, Floors, LayerFault, MachineFloors, Report,
    RocmRuntime, Severity, Status, check,
};
pub use closure::closure;
pub use diff::{Change, Diff, Side, diff};
pub use facts::Facts;
pub use gpu::{Coverage, serves_other_targets_only};
pub use lookup::find_program;
pub use options::{CheckOptions, Dlopen};
pub use scan::{Scanner, scan_file};
pub use target::Target;
