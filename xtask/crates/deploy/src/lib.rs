//! Replaces a running container or a native install, so that a failure or a kill leaves one that
//! works.

mod compose;
mod container;
mod folder;
mod health;
mod host;
mod mirror;
mod native;
mod switch;

use dunnage_assemble::expand;
use dunnage_release::gate::Tested;
use dunnage_release::verbs::verify::Admitted;
use dunnage_store::Digest;

pub use container::{ContainerChange, ContainerDeployment, ContainerRollback, RolledBack};
pub use folder::Folder;
pub use mirror::{Drift, Mirror, Settings};
pub use native::{NativeChange, NativeInstall};

/// An image that was found fit to ship, and what deploying it did.
pub struct Deployed<Change> {
    pub digest: Digest,
    pub version: String,
    pub tested: Tested,
    pub change: Change,
}

impl<Change> Deployed<Change> {
    fn new(image: &Admitted, change: Change) -> Self {
        Self {
            digest: image.opened.image.digest(),
            version: version_of(image).into(),
            tested: image.gated.tested(),
            change,
        }
    }
}

fn version_of(image: &Admitted) -> &str {
    let version = image.gated.version_of(&image.opened.image);
    version.unwrap_or("unknown")
}

/// `VERSION-DIGEST`, as a tag or the name of a folder.
fn release_name(image: &Admitted) -> String {
    let pattern = format!("{{version}}-{}", image.opened.image.digest().short());
    expand(&pattern, version_of(image), &[])
}
