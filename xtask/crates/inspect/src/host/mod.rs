//! A machine that an image is to run on, and what is known of such machines.

pub(crate) mod known;
mod profile;
pub(crate) mod requirement;
mod versions;

pub use profile::{Gpu, Host};
pub use versions::{CpuLevel, Release};
