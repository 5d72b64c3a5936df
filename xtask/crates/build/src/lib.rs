//! Part of dunnage.

pub mod matrix;
