//! Everything that opens a socket: downloads, registries and container engines.

pub mod docker;
pub mod http;
mod places;
pub mod registry;

pub use places::Places;
