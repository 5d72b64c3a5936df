//! From payloads to layers to an image, for a build, a swap and a repack.

mod accounts;
mod checking;
pub mod evidence;
mod front;
mod image;
mod init;
mod install;
mod land;
mod layering;
mod parallel;
mod payload;
mod plan;
mod preflight;
mod repack;
mod repro;
mod request;
mod stack;
pub mod stamp;
mod swap;
mod update;

use dunnage_inspect::Facts;
use dunnage_store::{Scanned, Tree};

pub use checking::{
    as_started, check_image, check_image_and_layers, check_image_on_host, with_declared,
};
pub use dunnage_steps::Mode;
pub use front::find_front;
pub use image::{Built, build};
pub use init::{Started, init};
pub use install::{ArchiveFile, Install, InstallScope};
pub use payload::secrets::KeyFile;
pub use plan::{GroupedInputs, native_inputs};
pub use repack::{LeftOut, Repack, Repacked};
pub use repro::reproduce;
pub use request::{BuildRequest, Delivery, expand};
pub use stack::Stacked;
pub use swap::{GatedImage, NewFront};
pub use update::{Update, to_pull};

/// An image's file system, with the hash of each file and what a scan found in it.
pub type FileSystem = Tree<Scanned<Facts>>;

/// What one layer does to a [`FileSystem`].
pub type LayerChanges = dunnage_oci::layer::Changes<Facts>;
