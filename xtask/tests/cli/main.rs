//! Drives the real binary, as users do.

mod adopting;
mod building;
mod check;
mod deploying;
mod diff;
mod endurance;
mod init;
mod kernels;
mod listed_links;
mod matrix;
mod pipeline;
mod registry;
mod repository;
mod rocr;
mod rules;
mod steps;
mod steps_cargo;
mod steps_confinement;
mod steps_go;
mod steps_source;
mod steps_staleness;
mod support;
mod swapping;
mod tampering;
mod verdicts;
mod walkthrough;
