//! OCI images: layers written and read in one pass, manifests, evidence, and the places on disk
//! that hold them.

mod draft;
mod evidence;
mod image;
mod index;
pub mod layer;
mod manifest;
pub mod media;
mod name;
mod opened;
pub mod place;
mod platform;
mod reference;
mod transport;

pub use draft::Draft;
pub use evidence::{Evidence, Statement, Subject};
pub use image::{Image, Layer};
pub use index::{IndexDocument, Named, OpenedIndex};
pub use manifest::{Descriptor, Index, MAX_DOCUMENT, Manifest, canonical_json};
pub use name::{ImageName, validate_tag};
pub use opened::{Cache, Opened, in_parallel};
pub use platform::Platform;
pub use reference::Reference;
pub use transport::{BlobReader, Sink, Source, Verified};
