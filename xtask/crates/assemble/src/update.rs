//! What a host that has the last build of an image must pull for this one.

use std::fmt;

use dunnage_inspect::Pull;
use dunnage_oci::{Image, Layer, Platform};
use dunnage_store::{Digest, Result, Store};
use serde::Serialize;

use crate::BuildRequest;

/// The kind of memo that holds the layers of the last build of a name.
const LAST_BUILD: &str = "last-build";

#[derive(Debug, Serialize)]
pub struct Update {
    #[serde(skip)]
    name: String,
    #[serde(flatten)]
    pull: Pull,
}

impl Update {
    /// Records `image` as the last build of its name, targets and platform, whatever its tag. `None`
    /// if it is the first.
    pub fn record(store: &Store, request: BuildRequest, image: &Image) -> Result<Option<Self>> {
        let name = &request.recipe.image.name;
        let key = Digest::of_value(&(name, request.targets, image.platform()));
        let last: Option<Vec<Layer>> = store.recall(LAST_BUILD, key);
        store.remember(LAST_BUILD, key, &image.layers(), &[])?;

        let name = match image.platform() {
            usual if *usual == Platform::usual() => name.clone(),
            other => format!("{name} for {other}"),
        };
        Ok(last.map(|last| Self {
            name,
            pull: to_pull(&last, image.layers()),
        }))
    }
}

/// What a host that has the layers `old` must pull for `new`.
pub fn to_pull(old: &[Layer], new: &[Layer]) -> Pull {
    let names = |layers: &[Layer]| -> Vec<_> {
        let both = |layer: &Layer| (layer.diff_id, layer.blob.content());
        layers.iter().map(both).collect()
    };
    Pull::between(&names(old), &names(new))
}

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "new since the last build of {}: {}",
            self.name, self.pull
        )
    }
}
