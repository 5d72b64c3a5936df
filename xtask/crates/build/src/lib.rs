//! From recipes to images, and from a gated image to a proven swap.
//!
//! Nothing here opens a socket: downloads, registries and Docker come in through [`Outside`].

pub mod evidence;
mod extract;
mod files;
pub mod image;
mod init;
pub mod matrix;
mod outside;
mod payload;
pub mod pins;
mod process;
mod project;
pub mod recipe;
pub mod release;
mod shared_cache;
pub mod stamp;
mod step;

pub use init::init;
pub use outside::{Outside, Site};
pub use project::Project;
pub use step::{Reuse, Reused};
