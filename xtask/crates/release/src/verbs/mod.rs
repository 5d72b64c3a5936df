//! What each verb does, apart from parsing and printing.

pub mod build;
pub mod copy;
pub mod diff;
pub mod examine;
pub mod gate;
pub mod inspect;
mod moving_tags;
pub mod repack;
mod shared_caches;
pub mod swap;
pub mod verify;

pub use shared_caches::SharedCaches;
