//! File manifests, in a form that a person or `jq` can read.

use std::collections::{BTreeMap, BTreeSet};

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
        let mut record = Self {
            path: path.into(),
            mode: format!("{:04o}", entry.mode),
            xattrs: entry.xattrs.clone(),
            ..Self::default()
        };
        let (user, group) = entry.owner;
        if user != 0 || group != 0 {
            record.owner = Some(format!("{user}:{group}"));
        }

        match &entry.kind {
            Kind::File(Scanned { content, facts }) => {
                record.r#type = "file".into();
                record.size = Some(content.size);
                record.sha256 = Some(content.digest.hex());
                record.soname = facts.soname().map(str::to_owned);
            }
            Kind::Folder => record.r#type = "folder".into(),
            Kind::Link(target) => {
                record.r#type = "link".into();
                record.target = Some(target.clone());
            }
            Kind::Special(what) => record.r#type = what.clone(),
        }
        record
    }

    pub fn all_of(files: &crate::FileSystem) -> Vec<Self> {
        files
            .iter()
            .map(|(path, entry)| Self::new(path, entry))
            .collect()
    }

    /// The paths at which two manifests differ.
    pub fn differing<'a>(claimed: &'a [Self], found: &'a [Self]) -> Vec<&'a str> {
        let claimed = Self::by_path(claimed);
        let found = Self::by_path(found);
        let paths: BTreeSet<&str> = claimed.keys().chain(found.keys()).copied().collect();
        let differs = |path: &&str| claimed.get(path) != found.get(path);
        paths.into_iter().filter(differs).collect()
    }

    /// Several payloads may hold one folder, so a path may have several records.
    fn by_path(records: &[Self]) -> BTreeMap<&str, Vec<&Self>> {
        let mut by_path: BTreeMap<&str, Vec<&Self>> = BTreeMap::new();
        for record in records {
            by_path.entry(&record.path).or_default().push(record);
        }
        by_path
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
        let named_layers = image.payloads().into_iter().zip(image.layers());
        let mut payloads = Vec::new();
        for ((name, layer), changes) in named_layers.zip(changes) {
            let Some(name) = name else { continue };
            let files = put_entries(changes).map(|(path, entry)| FileRecord::new(path, entry));
            payloads.push(PayloadManifest {
                name: name.into(),
                diff_id: layer.diff_id,
                files: files.collect(),
            });
        }
        Self { payloads }
    }

    pub fn into_files(self) -> Vec<FileRecord> {
        self.payloads
            .into_iter()
            .flat_map(|payload| payload.files)
            .collect()
    }
}
