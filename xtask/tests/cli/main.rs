//! Drives the real binary, as users do.

mod adopting;
mod building;
mod deploying;
mod endurance;
mod repository;
mod rules;
mod steps;
mod support;
mod swapping;
mod tampering;
