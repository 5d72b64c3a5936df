//! Descriptors, manifests and indexes. Unlike `oci_spec`'s, these keep unknown fields and serialise
//! in one order.

use std::collections::BTreeMap;
use std::sync::Arc;

use dunnage_store::{Content, Context, Digest, Result, bad_input};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::{Platform, media};

/// The largest manifest, index or config that is read. Registries stop at 4 MiB.
pub const MAX_DOCUMENT: u64 = 16 << 20;

/// JSON with sorted keys and no spaces, so that one value has one digest.
pub fn canonical_json(value: &impl Serialize) -> Vec<u8> {
    let mut value = serde_json::to_value(value).expect("documents are plain data");
    value.sort_all_objects();
    value.to_string().into_bytes()
}

/// Go writes an empty list or map as `null`.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact_type: Option<String>,
    #[serde(
        default,
        deserialize_with = "or_empty",
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    pub annotations: BTreeMap<String, String>,
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Descriptor {
    pub fn new(media_type: &str, Content { size, digest }: Content) -> Self {
        Self {
            media_type: media_type.into(),
            digest,
            size,
            artifact_type: None,
            annotations: BTreeMap::new(),
            other: Map::new(),
        }
    }

    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.annotations.insert(key.into(), value.into());
        self
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn content(&self) -> Content {
        Content {
            size: self.size,
            digest: self.digest,
        }
    }

    /// BuildKit lists its attestations as images for `unknown/unknown`.
    pub(crate) fn is_attestation(&self) -> bool {
        self.platform()
            .is_some_and(|platform| platform.os == "unknown")
    }

    pub fn platform(&self) -> Option<Platform> {
        Platform::deserialize(self.other.get("platform")?).ok()
    }
}

/// A manifest, with the bytes that its digest is of.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    #[serde(skip)]
    bytes: Arc<[u8]>,
    media_type: Option<String>,
    artifact_type: Option<String>,
    pub config: Descriptor,
    #[serde(default, deserialize_with = "or_empty")]
    pub layers: Vec<Descriptor>,
    pub subject: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let parsed = serde_json::from_slice(bytes)
            .or_bad_input(format_args!("manifest {}", Digest::of(bytes)))?;
        Ok(Self {
            bytes: bytes.into(),
            ..parsed
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.bytes)
    }

    pub fn media_type(&self) -> &str {
        self.media_type.as_deref().unwrap_or(media::OCI_MANIFEST)
    }

    /// What kind of artifact this is, by the rule of the referrers API.
    pub fn artifact_type(&self) -> &str {
        self.artifact_type
            .as_deref()
            .unwrap_or(&self.config.media_type)
    }

    /// A referrer's descriptor repeats its type and annotations, so that a list of them can be
    /// filtered.
    pub fn descriptor(&self) -> Descriptor {
        let plain = Descriptor::new(self.media_type(), Content::of(&self.bytes));
        if self.subject.is_none() {
            return plain;
        }
        Descriptor {
            artifact_type: Some(self.artifact_type().into()),
            annotations: self.annotations.clone(),
            ..plain
        }
    }

    /// All that a store must hold for it: its blobs, and its own bytes.
    pub fn with_blobs(&self) -> impl Iterator<Item = Content> {
        self.blobs().chain([Content::of(&self.bytes)])
    }

    /// The config and the layers.
    pub fn blobs(&self) -> impl Iterator<Item = Content> {
        std::iter::once(&self.config)
            .chain(&self.layers)
            .map(Descriptor::content)
    }
}

/// How evidence names its subject.
impl From<&Manifest> for Descriptor {
    fn from(manifest: &Manifest) -> Self {
        Self::new(manifest.media_type(), Content::of(manifest.bytes()))
    }
}

/// A list of manifests: a multi-platform image, a layout's `index.json`, or the referrers of a
/// digest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Index {
    #[serde(deserialize_with = "or_empty")]
    pub manifests: Vec<Descriptor>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl Index {
    pub fn new(manifests: Vec<Descriptor>) -> Self {
        let other = [
            ("schemaVersion".into(), 2.into()),
            ("mediaType".into(), media::OCI_INDEX.into()),
        ];
        Self {
            manifests,
            other: other.into_iter().collect(),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).or_bad_input("not an image index")
    }

    /// `None` if the document is no index. One that is a manifest too is refused, since an engine
    /// might run the half that was not looked at.
    pub(crate) fn if_it_is_one(document: &[u8]) -> Result<Option<Self>> {
        let Ok(index) = Self::parse(document) else {
            return Ok(None);
        };
        if index.other.contains_key("layers") || index.other.contains_key("config") {
            let digest = Digest::of(document);
            return Err(bad_input!("{digest} is both an index and a manifest"));
        }
        Ok(Some(index))
    }

    pub(crate) fn media_type(&self) -> &str {
        let stated = self.other.get("mediaType").and_then(Value::as_str);
        stated.unwrap_or(media::OCI_INDEX)
    }

    /// Those of its images.
    pub fn platforms(&self) -> Vec<Platform> {
        let images = self.manifests.iter().filter(|it| !it.is_attestation());
        images.filter_map(Descriptor::platform).collect()
    }

    /// The image for `wanted`. An only image is always taken. The default is Linux on this
    /// machine's processor.
    pub fn select(&self, wanted: Option<&Platform>) -> Result<&Descriptor> {
        let images: Vec<_> = self
            .manifests
            .iter()
            .filter(|entry| !entry.is_attestation())
            .collect();
        if let [only] = images[..] {
            return Ok(only);
        }

        let wanted = wanted.cloned().unwrap_or_else(Platform::host);
        let mut fitting = Vec::new();
        let mut offered = Vec::new();
        for image in images {
            let Some(platform) = image.platform() else {
                continue;
            };
            match platform.distance_from(&wanted) {
                Some(distance) => fitting.push((distance, image)),
                None => offered.push(platform.to_string()),
            }
        }
        if let Some((_, nearest)) = fitting.into_iter().min_by_key(|(distance, _)| *distance) {
            return Ok(nearest);
        }
        let hint = format!("--platform {}", offered.join(" or "));
        Err(bad_input!("the index has no image for {wanted}").hint(hint))
    }
}
