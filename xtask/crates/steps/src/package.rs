//! What went into an image, for its SBOM.

use std::collections::BTreeMap;

use dunnage_oci::layer::Deflated;
use dunnage_store::Digest;
use serde::{Deserialize, Serialize};

use crate::Placeholder;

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
    /// Those of its files that must be told where they are installed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub placeholders: BTreeMap<String, Placeholder>,
    /// Those of its files that its archive holds in a form that a gzip layer can take.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deflated: Vec<Deflated>,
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
            placeholders: BTreeMap::new(),
            deflated: Vec::new(),
        }
    }

    /// The package, apart from any step's output.
    pub fn without_files(&self) -> Self {
        Self {
            paths: Vec::new(),
            placeholders: BTreeMap::new(),
            deflated: Vec::new(),
            ..self.clone()
        }
    }

    /// Goes by the name and the licence, since no index says who a package is from.
    pub fn is_from_nvidia(&self) -> bool {
        let license = self.license.as_deref().unwrap_or_default().to_lowercase();
        // Such as `LicenseRef-cuSPARSELt-Software-License-Agreement`.
        let is_of_cuda_library =
            license.starts_with("licenseref-cu") && license.contains("agreement");
        license.contains("nvidia") || is_of_cuda_library || Self::has_nvidia_name(&self.name)
    }

    pub fn has_nvidia_name(name: &str) -> bool {
        const BEGINNINGS: [&str; 12] = [
            "cuda-",
            "cudatoolkit",
            "cudnn",
            "cutensor",
            "libcublas",
            "libcudnn",
            "libnccl",
            "libnv",
            "nccl",
            "nsight",
            "nvidia",
            "tensorrt",
        ];
        BEGINNINGS.iter().any(|start| name.starts_with(start))
    }
}
