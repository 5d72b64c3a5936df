//! The vocabulary that every other crate shares (digests, trees, errors, progress) and the on-disk
//! store.

mod blobs;
mod difference;
mod digest;
pub mod disk;
mod entry;
mod error;
mod file_scanner;
mod fixed_folder;
mod folders;
mod memo;
pub mod path;
pub mod progress;
mod queue;
mod records;
mod spares;
mod store;
pub mod text;
mod tree;
mod trim;

pub use blobs::BlobWriter;
pub use difference::Difference;
pub use digest::{Content, DiffId, Digest, Hasher, Hashing};
pub use entry::{Entry, Kind};
pub use error::{Context, Error, Fault, Result};
pub use file_scanner::{FileScanner, Scanned};
pub use fixed_folder::FixedFolder;
pub use queue::map_on_threads;
pub use store::Store;
pub use tree::Tree;
pub use trim::{TrimPolicy, Trimmed, Usage};
