//! What a host that has the last build of an image must pull for this one.

use std::fmt;

use dunnage_oci::{Image, Layer, Platform};
use dunnage_store::{Digest, Result, Store, text};
use serde::Serialize;

use crate::BuildRequest;

/// The kind of memo that holds the layers of the last build of a name.
const LAST_BUILD: &str = "last-build";

#[derive(Debug, Serialize)]
pub struct Update {
    #[serde(skip)]
    name: String,
    /// The layers that the last build did not have.
    layers: usize,
    bytes: u64,
    /// Docker's classic store also pulls again every layer above a new one.
    bytes_on_classic_store: u64,
}

impl Update {
    /// Records `image` as the last build of its name, targets and platform, whatever its tag. `None` if it is
    /// the first.
    pub fn record(store: &Store, request: BuildRequest, image: &Image) -> Result<Option<Self>> {
        let name = &request.recipe.image.name;
        let key = Digest::of_value(&(name, request.targets, image.platform()));
        let last: Option<Vec<Digest>> = store.recall(LAST_BUILD, key);

        let layers = image.layers();
        let digests: Vec<_> = layers.iter().map(|layer| layer.blob.digest).collect();
        store.remember(LAST_BUILD, key, &digests, &[])?;
        let Some(last) = last else {
            return Ok(None);
        };

        let size = |layer: &Layer| layer.blob.size;
        let new = layers.iter().filter(|it| !last.contains(&it.blob.digest));
        let in_common = last.iter().zip(&digests).take_while(|(a, b)| a == b);
        let name = match image.platform() {
            usual if *usual == Platform::usual() => name.clone(),
            other => format!("{name} for {other}"),
        };
        Ok(Some(Self {
            name,
            layers: new.clone().count(),
            bytes: new.map(size).sum(),
            bytes_on_classic_store: layers[in_common.count()..].iter().map(size).sum(),
        }))
    }
}

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "new since the last build of {}: ", self.name)?;
        let bytes = text::bytes(self.bytes);
        match self.layers {
            0 => write!(f, "no layer")?,
            1 => write!(f, "1 layer, {bytes} to pull")?,
            layers => write!(f, "{layers} layers, {bytes} to pull")?,
        }
        if self.bytes_on_classic_store != self.bytes {
            let bytes = text::bytes(self.bytes_on_classic_store);
            write!(f, " ({bytes} on Docker's classic store)")?;
        }
        Ok(())
    }
}
