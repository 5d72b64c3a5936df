//! An image as a value: its manifest and config, with no way to reach a disk or a network.

use std::sync::Arc;

use dunnage_store::{Content, Context, DiffId, Digest, Result, bad_input};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Descriptor, Manifest, Platform, media};

#[derive(Clone, Debug)]
pub struct Image {
    manifest: Manifest,
    config_bytes: Arc<[u8]>,
    config: Value,
    platform: Platform,
    layers: Vec<Layer>,
}

/// A layer under both of its names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub blob: Descriptor,
    pub diff_id: DiffId,
}

impl Image {
    pub fn new(manifest: Manifest, config_bytes: &[u8]) -> Result<Self> {
        let config_type = manifest.config.media_type.as_str();
        if !matches!(config_type, media::OCI_CONFIG | media::DOCKER_CONFIG) {
            return Err(bad_input!(
                "{} is no image but a {}",
                manifest.digest(),
                manifest.artifact_type()
            ));
        }
        Content::of(config_bytes).must_be(manifest.config.content())?;

        let config: Value =
            serde_json::from_slice(config_bytes).or_bad_input("the image's config")?;
        let platform = Platform::deserialize(&config).or_bad_input("the image's config")?;
        let layers = layers_of(&manifest, &config)?;
        Ok(Self {
            layers,
            manifest,
            config_bytes: config_bytes.into(),
            config,
            platform,
        })
    }

    pub fn digest(&self) -> Digest {
        self.manifest.digest()
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn config_bytes(&self) -> &[u8] {
        &self.config_bytes
    }

    pub fn config(&self) -> &Value {
        &self.config
    }

    /// What a container starts with: entrypoint, environment, ports and so on.
    pub fn run_config(&self) -> &Value {
        &self.config["config"]
    }

    pub fn platform(&self) -> &Platform {
        &self.platform
    }

    /// Lowest first.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The bytes of its layers, as they are stored and pulled.
    pub fn size(&self) -> u64 {
        self.layers.iter().map(|layer| layer.blob.size).sum()
    }

    /// A list in the run configuration, such as `Env`.
    pub fn strings(&self, key: &str) -> Vec<String> {
        let items = self.run_config()[key].as_array().into_iter().flatten();
        items
            .filter_map(|item| Some(item.as_str()?.to_owned()))
            .collect()
    }

    /// The program that a container starts.
    pub fn program(&self) -> Option<String> {
        let mut command = self.strings("Entrypoint");
        command.extend(self.strings("Cmd"));
        command.into_iter().next()
    }

    /// The version stamp.
    pub fn version(&self) -> Option<&str> {
        self.run_config()["Labels"][media::ANNOTATION_VERSION].as_str()
    }
}

/// Pairs each blob of the manifest with its diff ID in the config.
fn layers_of(manifest: &Manifest, config: &Value) -> Result<Vec<Layer>> {
    let listed = Option::<Vec<DiffId>>::deserialize(&config["rootfs"]["diff_ids"]);
    let diff_ids = listed
        .or_bad_input("the image's diff IDs")?
        .unwrap_or_default();
    if diff_ids.len() != manifest.layers.len() {
        return Err(bad_input!(
            "the manifest has {} layers and the config {}",
            manifest.layers.len(),
            diff_ids.len()
        ));
    }
    let pairs = manifest.layers.iter().cloned().zip(diff_ids);
    Ok(pairs
        .map(|(blob, diff_id)| Layer { blob, diff_id })
        .collect())
}
