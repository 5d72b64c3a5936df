//! Will it load, on which GPUs, what changed, and why is it so large.
//!
//! [`Scanner`] and [`scan_file`] reduce a file to its [`Facts`]. [`check`], [`check_host`],
//! [`closure`], [`diff`], [`Packages`] and [`Ledger`] are pure functions of trees of facts: they
//! read nothing, and never look at this machine.

mod arch;
mod check;
mod closure;
mod contents;
mod diff;
mod document;
mod facts;
mod gpu;
mod host;
mod inspection;
mod loader;
mod lookup;
mod options;
mod packages;
mod scan;
mod symbols;
mod target;
mod user;

pub use arch::Arch;
pub use check::{
    Acceptance, Accepted, CudaCause, CudaFloor, Detail, DriverCopy, Finding, Floor, Floors,
    HostVerdict, LayerFault, MachineFloors, Normal, Report, RocmRuntime, SaveArea, Severity,
    Status, check, check_host,
};
pub use closure::closure;
pub use contents::{Contents, Ledger, StoredFile, Tally, WasteKind};
pub use diff::{Change, Diff, Pull, Side, diff};
pub use document::Style;
pub use facts::Facts;
pub use gpu::{Coverage, ForOtherGpus, for_other_gpus, serves_other_targets_only};
pub use host::{CpuLevel, Gpu, Host, Release};
pub use inspection::{Fitness, Inspection, LayerSummary, VerdictSummary};
pub use lookup::{find_program, variable};
pub use options::{CheckOptions, Dlopen};
pub use packages::{Package, PackageKind, Packages, is_package_database};
pub use scan::{Scanner, scan_file};
pub use target::Target;
