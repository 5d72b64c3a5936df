//! Part of dunnage.

pub mod http;
pub mod registry;
pub mod signing;
