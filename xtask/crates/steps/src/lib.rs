//! Build steps, with the pinned packages and toolchains that they run on.
//!
//! Nothing here opens a socket: downloads and remote images come in through [`Fetcher`].

mod conda_install;
pub mod conda_package;
mod context;
mod debian;
mod extract;
pub mod files;
mod lock;
mod package;
mod placeholder;
pub mod process;
pub mod shared_cache;
pub mod step;

pub use context::{BuildContext, Fetcher};
pub use lock::lock;
pub use package::Package;
pub use placeholder::Placeholder;
pub use step::{Builders, Mode, Reuse, Reused};
