//! Will it load, on which GPUs, and what changed.
//!
//! [`Scanner`] and [`scan_file`] reduce a file to its [`Facts`]. [`check`], [`check_host`],
//! [`closure`] and [`diff`] are pure functions of trees of facts: they read nothing, and never
//! look at this machine.

mod check;
mod closure;
mod diff;
mod document;
mod facts;
mod gpu;
mod host;
mod loader;
mod lookup;
mod options;
mod packages;
mod scan;
mod symbols;
mod target;
mod user;

pub use check::{
    Acceptance, Accepted, CudaCause, CudaFloor, Detail, DriverCopy, Finding, Floor, Floors,
    HostVerdict, LayerFault, MachineFloors, Normal, Report, RocmRuntime, SaveArea, Severity,
    Status, check, check_host,
};
pub use closure::closure;
pub use diff::{Change, Diff, Side, diff};
pub use document::Style;
pub use facts::Facts;
pub use gpu::{Coverage, ForOtherGpus, for_other_gpus, serves_other_targets_only};
pub use host::{CpuLevel, Gpu, Host, Release};
pub use lookup::{find_program, variable};
pub use options::{CheckOptions, Dlopen};
pub use packages::{Package, PackageKind, Packages, is_package_database};
pub use scan::{Scanner, scan_file};
pub use target::Target;
