//! Makes one image from another. Both documents are edited as JSON, so fields that dunnage does not
//! know survive.

use dunnage_store::{Content, Error, Result, Store, bad_input};
use serde_json::{Value, json};

use crate::{Descriptor, Image, Layer, Manifest, Platform, canonical_json, media};

/// Every time in an image: a clock is no declared input.
const EPOCH: &str = "1970-01-01T00:00:00Z";
/// Begins the history item of a payload's layer, before the payload's name. The history is in the
/// config, so unlike an annotation it survives Docker's classic store.
const PAYLOAD_HISTORY: &str = "dunnage payload ";
/// Likewise for a repacked layer, before what it holds.
const REPACK_HISTORY: &str = "dunnage repack: ";
/// Begins the annotations that name the image whose layers are the lowest of this one's.
const BASE_ANNOTATIONS: &str = "org.opencontainers.image.base.";

pub struct Draft {
    manifest: Value,
    config: Value,
    layers: Vec<Layer>,
    history: Vec<Value>,
}

impl Draft {
    /// The key of the config under which BuildKit pairs build steps with layers, by their position.
    pub const INLINE_CACHE: &str = "moby.buildkit.cache.v0";

    pub fn scratch(platform: &Platform) -> Self {
        let manifest = json!({"schemaVersion": 2, "mediaType": media::OCI_MANIFEST});
        Self {
            manifest,
            config: json!(platform),
            layers: Vec::new(),
            history: Vec::new(),
        }
    }

    /// A new image on a base, which does not inherit what the base's manifest says of itself.
    pub fn on_base(base: &Image) -> Self {
        let manifest = json!({"schemaVersion": 2, "mediaType": base.manifest().media_type()});
        Self {
            manifest,
            ..Self::revising(base)
        }
    }

    /// Another edition of the same image.
    pub fn revising(image: &Image) -> Self {
        let manifest =
            serde_json::from_slice(image.manifest().bytes()).expect("it was parsed before");

        // Docker refuses a history that does not account for every layer.
        let mut history = history_of(image).to_vec();
        let accounted_for = history.iter().filter(|item| has_layer(item)).count();
        for _ in accounted_for..image.layers().len() {
            history.push(json!({}));
        }

        Self {
            manifest,
            config: image.config().clone(),
            layers: image.layers().to_vec(),
            history,
        }
    }

    /// The same image with only its lowest `count` layers. The history still tells how the others
    /// were made.
    pub fn keeping_layers(image: &Image, count: usize) -> Self {
        let mut draft = Self::revising(image);
        draft.layers.truncate(count);
        if let Some(fields) = draft.config.as_object_mut() {
            fields.remove(Self::INLINE_CACHE);
        }
        if let Some(annotations) = draft.manifest.get_mut("annotations")
            && let Some(annotations) = annotations.as_object_mut()
            && count == 0
        {
            annotations.retain(|key, _| !key.starts_with(BASE_ANNOTATIONS));
        }

        let mut layers_met = 0;
        draft.history.retain_mut(|item| {
            layers_met += usize::from(has_layer(item));
            if layers_met <= count {
                return true;
            }
            let created_by = item["created_by"].as_str();
            let is_of_repack = created_by.is_some_and(|it| it.starts_with(REPACK_HISTORY));
            if let Some(fields) = item.as_object_mut() {
                fields.insert("empty_layer".into(), true.into());
            }
            item.is_object() && !is_of_repack
        });
        draft
    }

    pub fn is_docker(&self) -> bool {
        self.manifest["mediaType"] == media::DOCKER_MANIFEST
    }

    /// Why a zstd layer cannot go onto an image in Docker's format.
    pub fn zstd_on_docker() -> Error {
        bad_input!("the base has Docker media types, which have no zstd layers")
            .hint("set compression = \"gzip\", or use a base in OCI format")
    }

    /// Adds a payload's layer, in the family of media types that the image has.
    pub fn push_layer(&mut self, layer: Layer, payload: &str) -> Result<()> {
        self.push(layer, format!("{PAYLOAD_HISTORY}{payload}"))
    }

    /// [`Draft::push_layer`] for a layer that holds `contents` of another image.
    pub fn push_repacked(&mut self, layer: Layer, contents: &str) -> Result<()> {
        self.push(layer, format!("{REPACK_HISTORY}{contents}"))
    }

    fn push(&mut self, mut layer: Layer, created_by: String) -> Result<()> {
        if self.is_docker() {
            let media_type = match &*layer.blob.media_type {
                media::OCI_GZIP => media::DOCKER_GZIP,
                media::OCI_TAR => media::DOCKER_TAR,
                _ => return Err(Self::zstd_on_docker()),
            };
            layer.blob.media_type = media_type.into();
        }
        self.layers.push(layer);
        self.history
            .push(json!({"created": EPOCH, "created_by": created_by}));
        Ok(())
    }

    pub fn pop_layer(&mut self) {
        self.layers.pop();
        if let Some(last) = self.history.iter().rposition(has_layer) {
            self.history.remove(last);
        }
    }

    pub fn run_config(&mut self) -> &mut Value {
        object_at(&mut self.config, "config")
    }

    pub fn set_label(&mut self, key: &str, value: &str) {
        object_at(self.run_config(), "Labels")[key] = value.into();
    }

    /// Writes the config and the manifest to the store.
    pub fn finish(mut self, store: &Store) -> Result<Image> {
        let diff_ids: Vec<_> = self.layers.iter().map(|layer| layer.diff_id).collect();
        self.config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
        self.config["history"] = json!(self.history);
        self.config["created"] = EPOCH.into();
        let config = canonical_json(&self.config);

        let config_type = if self.is_docker() {
            media::DOCKER_CONFIG
        } else {
            media::OCI_CONFIG
        };
        self.manifest["config"] = json!(Descriptor::new(config_type, Content::of(&config)));
        self.manifest["layers"] = self.layers.iter().map(|layer| json!(layer.blob)).collect();
        let manifest = canonical_json(&self.manifest);

        store.put(&config)?;
        store.put(&manifest)?;
        Image::new(Manifest::parse(&manifest)?, &config)
    }
}

/// The object under `key`, which is made if it is missing or `null`.
fn object_at<'a>(parent: &'a mut Value, key: &str) -> &'a mut Value {
    let child = &mut parent[key];
    if !child.is_object() {
        *child = json!({});
    }
    child
}

fn history_of(image: &Image) -> &[Value] {
    match &image.config()["history"] {
        Value::Array(items) => items,
        _ => &[],
    }
}

fn has_layer(history_item: &Value) -> bool {
    history_item["empty_layer"] != true
}

impl Image {
    /// For each layer, the command that the history gives for it.
    pub fn created_by(&self) -> Vec<Option<&str>> {
        let items = history_of(self).iter().filter(|item| has_layer(item));
        let mut commands: Vec<_> = items.map(|item| item["created_by"].as_str()).collect();
        commands.resize(self.layers().len(), None);
        commands
    }

    /// For each layer, the payload that it holds if dunnage made it.
    pub fn payloads(&self) -> Vec<Option<&str>> {
        let commands = self.created_by().into_iter();
        commands
            .map(|command| command?.strip_prefix(PAYLOAD_HISTORY))
            .collect()
    }
}
