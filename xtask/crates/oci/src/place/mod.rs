//! The places on disk that hold images.

mod archive;
mod archive_writer;
mod docker_save;
mod layout;
mod layout_sink;
mod local;

pub use archive::Archive;
pub use archive_writer::{
    Loading, archive_output, save_archive, save_index_archive, write_archive,
};
pub use layout::Layout;
pub use layout_sink::LayoutSink;
pub use local::{Local, OpenOrigin};

use dunnage_store::{Digest, progress};

/// Says that a tag is being taken from another image.
pub fn note_moved_tag(tag: &str, from: Option<Digest>, to: Digest) {
    // A shared cache tags its entries with digests, and replaces them as a matter of course.
    let name = tag.rsplit(':').next().unwrap_or(tag);
    if Digest::from_hex(name).is_ok() {
        return;
    }
    if let Some(from) = from.filter(|from| *from != to) {
        progress::note(format!(
            "moved the tag {tag} from {} to {}",
            from.short(),
            to.short()
        ));
    }
}
