//! The verdict and the criteria of a gate, without the binary.

mod criteria;
mod histories;
mod model;
mod world;
