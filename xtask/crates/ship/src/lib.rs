//! Everything that opens a socket: downloads, registries, Docker and deployment. Signatures live here too.

pub mod deploy;
pub mod docker;
pub mod http;
mod places;
pub mod registry;
pub mod signing;

pub use places::Places;
