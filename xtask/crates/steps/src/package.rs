//! What went into an image, for its SBOM.

use std::collections::BTreeMap;

use dunnage_store::Digest;
use serde::{Deserialize, Serialize};

/// A conda package, a crate, a Go module or a source that went into an image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub purl: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub license: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Digest>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub patches: BTreeMap<String, Digest>,
    /// Its files in a step's output. With none listed, it counts as part of every file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
}

impl Package {
    pub(crate) fn new(name: &str, version: &str, purl: String) -> Self {
        Self {
            name: name.into(),
            version: version.into(),
            purl,
            license: None,
            sha256: None,
            patches: BTreeMap::new(),
            paths: Vec::new(),
        }
    }
}
