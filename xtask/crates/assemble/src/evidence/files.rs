//! File manifests, in a form that a person or `jq` can read.

use std::collections::BTreeMap;

use dunnage_inspect::Facts;
use dunnage_oci::Image;
use dunnage_oci::layer::Changes;
use dunnage_store::{DiffId, Entry, Kind, Scanned};
use serde::{Deserialize, Serialize};

use crate::stack::put_entries;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRecord {
    pub path: String,
    /// `file`, `folder`, `link`, or what a device or pipe is.
    pub r#type: String,
    /// Octal.
    pub mode: String,
    /// `USER:GROUP`, unless that is root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soname: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub xattrs: BTreeMap<String, String>,
}

impl FileRecord {
    pub fn new(path: &str, entry: &Entry<Scanned<Facts>>) -> Self {
        let owner = (entry.owner != (0, 0)).then(|| format!("{}:{}", entry.owner.0, entry.owner.1));
        let common = Self {
            path: path.into(),
            mode: format!("{:04o}", entry.mode),
            owner,
            xattrs: entry.xattrs.clone(),
            ..Self::default()
        };
        match &entry.kind {
            Kind::File(Scanned { content, facts }) => {
                let (size, sha256, soname) = (
                    Some(content.size),
                    Some(content.digest.hex()),
                    facts.soname().map(str::to_owned),
                );
                Self {
                    r#type: "file".into(),
                    size,
                    sha256,
                    soname,
                    ..common
                }
            }
            Kind::Folder => Self {
                r#type: "folder".into(),
                ..common
            },
            Kind::Link(target) => Self {
                r#type: "link".into(),
                target: Some(target.clone()),
                ..common
            },
            Kind::Special(what) => Self {
                r#type: what.clone(),
                ..common
            },
        }
    }

    pub fn all_of(files: &crate::FileSystem) -> Vec<Self> {
        files
            .iter()
            .map(|(path, entry)| Self::new(path, entry))
            .collect()
    }

    /// The paths at which two manifests differ.
    pub fn differing<'a>(claimed: &'a [Self], found: &'a [Self]) -> Vec<&'a str> {
        let mut by_path: BTreeMap<&str, [Vec<&Self>; 2]> = BTreeMap::new();
        for (side, record) in [claimed, found]
            .into_iter()
            .enumerate()
            .flat_map(|(side, all)| all.iter().map(move |record| (side, record)))
        {
            by_path.entry(&record.path).or_default()[side].push(record);
        }
        by_path
            .into_iter()
            .filter(|(_, [claimed, found])| claimed != found)
            .map(|(path, _)| path)
            .collect()
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PayloadManifests {
    pub payloads: Vec<PayloadManifest>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PayloadManifest {
    pub name: String,
    pub diff_id: DiffId,
    pub files: Vec<FileRecord>,
}

impl PayloadManifests {
    /// One for each layer that dunnage made.
    pub fn of(image: &Image, changes: &[Changes<Facts>]) -> Self {
        let layers = image
            .payloads()
            .into_iter()
            .zip(image.layers())
            .zip(changes);
        let payloads = layers.filter_map(|((name, layer), changes)| {
            let files = put_entries(changes).map(|(path, entry)| FileRecord::new(path, entry));
            Some(PayloadManifest {
                name: name?.into(),
                diff_id: layer.diff_id,
                files: files.collect(),
            })
        });
        Self {
            payloads: payloads.collect(),
        }
    }

    pub fn into_files(self) -> Vec<FileRecord> {
        self.payloads
            .into_iter()
            .flat_map(|payload| payload.files)
            .collect()
    }
}
