//! The vocabulary that every other crate shares (digests, trees, errors, progress) and the on-disk store.

mod blobs;
mod difference;
mod digest;
pub mod disk;
mod error;
mod file_scanner;
mod gc;
mod memo;
pub mod path;
pub mod progress;
mod spares;
mod store;
pub mod text;
mod tree;

pub use blobs::BlobWriter;
pub use difference::Difference;
pub use digest::{Content, DiffId, Digest, Hasher, Hashing};
pub use error::{Context, Error, Fault, Result};
pub use file_scanner::{FileScanner, Scanned};
pub use gc::{TrimPolicy, Trimmed, Usage};
pub use store::Store;
pub use tree::{Entry, Kind, Tree};
