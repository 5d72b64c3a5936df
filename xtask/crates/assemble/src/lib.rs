//! From payloads to layers to an image, for a build and for a swap.

pub mod evidence;
pub mod image;
mod init;
pub mod payload;
pub mod stamp;

pub use init::init;
