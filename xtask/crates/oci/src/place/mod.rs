//! The places on disk that hold images.

mod archive;
mod docker_save;
mod layout;
mod local;

pub use archive::{Archive, Loading, write_archive};
pub use layout::{Layout, LayoutSink};
pub use local::{Local, OpenOrigin};

use dunnage_store::{Digest, progress};

/// Says that a tag is being taken from another image.
pub fn note_moved_tag(tag: &str, from: Option<Digest>, to: Digest) {
    if let Some(from) = from.filter(|from| *from != to) {
        progress::note(format!(
            "moved the tag {tag} from {} to {}",
            from.short(),
            to.short()
        ));
    }
}
