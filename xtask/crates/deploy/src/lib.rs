//! Replaces a running container, or a native install, so that a failure or a kill leaves one that works.

mod folder;
mod mirror;
mod switch;

pub use folder::Folder;
pub use mirror::{Drift, Plan, Settings};
pub use switch::{Health, Slot};
