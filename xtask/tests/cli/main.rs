//! Drives the real binary, as users do.

mod building;
mod endurance;
mod steps;
mod support;
mod swapping;
mod tampering;
