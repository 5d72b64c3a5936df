//! The comparison behind both a proof and its verification: nothing differs but the front and the
//! stamp.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_assemble::FileSystem;
use dunnage_assemble::evidence::FileRecord;
use dunnage_oci::{Image, media};
use dunnage_store::{Digest, Entry, Kind, Result, path, refused, text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const STAMP_LABELS: [&str; 3] = [
    media::ANNOTATION_VERSION,
    media::ANNOTATION_REVISION,
    media::ANNOTATION_CREATED,
];
/// What `docker build` leaves in a config about its own last container. No runtime reads it.
const BUILD_LEFTOVERS: [&str; 3] = ["Image", "Hostname", "ArgsEscaped"];
const PLATFORM_KEYS: [&str; 5] = ["os", "architecture", "variant", "os.version", "os.features"];
/// Setuid, setgid and sticky, who may run it, and whether others may write it.
const PRIVILEGE_BITS: u32 = 0o7113;
/// Setuid and setgid, and whether others may write it.
const UNUSUAL_BITS: u32 = 0o6002;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Comparison {
    pub gated: Digest,
    pub swapped: Digest,
    /// The blobs that both images begin with.
    pub unchanged_layers: Vec<Digest>,
    pub identical_files: usize,
    /// With links, folders and devices.
    pub identical_entries: usize,
    pub front_before: FileRecord,
    pub front_after: FileRecord,
    /// For a front that is a folder: each path in it that differs, and how.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub front_changes: BTreeMap<String, Difference>,
    pub config_changes: Vec<ConfigChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Difference {
    Added,
    Changed,
    Removed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConfigChange {
    pub field: String,
    pub before: Value,
    pub after: Value,
}

#[derive(Clone, Copy)]
pub(crate) struct Flattened<'a> {
    pub image: &'a Image,
    pub files: &'a FileSystem,
}

/// Fails, naming every difference, unless `swapped` is `gated` with another program at `front`,
/// or with other contents in that folder.
pub(crate) fn compare(gated: Flattened, swapped: Flattened, front: &str) -> Result<Comparison> {
    let config = ConfigChanges::between(gated.image, swapped.image);
    // The values are left out, since an environment may hold secrets.
    let forbidden = config.forbidden.iter();
    let mut problems: Vec<_> = forbidden
        .map(|it| format!("config {it}: differs"))
        .collect();

    let old_front = gated.files.get(front).into_iter();
    let old_front = old_front.chain(gated.files.inside(front).map(|(_, entry)| entry));
    let owners = old_front.map(|entry| entry.owner).collect();

    let mut front_changes = BTreeMap::new();
    for (name, how) in gated.files.differences(swapped.files, |file| file.content) {
        if name == front {
            continue;
        }
        if path::strip(name, front).is_none() {
            problems.push(format!("{name}: {how}"));
            continue;
        }
        let difference = match (gated.files.get(name), swapped.files.get(name)) {
            (_, None) => Difference::Removed,
            (None, Some(new)) if is_ordinary(new, &owners) => Difference::Added,
            (Some(old), Some(new))
                if has_same_privileges(old, new) || is_ordinary(new, &[old.owner].into()) =>
            {
                Difference::Changed
            }
            _ => {
                problems.push(format!(
                    "{name}: its type, mode, owner or capabilities give new rights"
                ));
                continue;
            }
        };
        front_changes.insert(name.into(), difference);
    }
    let fronts = gated.files.get(front).zip(swapped.files.get(front));
    let fronts = fronts.filter(|(before, after)| has_same_privileges(before, after));
    if fronts.is_none() {
        problems.push(format!(
            "{front}: the front's type, mode, owner or capabilities differ"
        ));
    }

    let Some((before, after)) = fronts.filter(|_| problems.is_empty()) else {
        return Err(refused!(
            "more than the front differs from the gated image {}:{}",
            gated.image.digest(),
            text::listing(problems)
        ));
    };
    let outside = || {
        swapped
            .files
            .iter()
            .filter(|(name, _)| path::strip(name, front).is_none())
    };
    let layers = gated.image.layers().iter().zip(swapped.image.layers());
    let unchanged = layers.take_while(|(old, new)| old.diff_id == new.diff_id);
    Ok(Comparison {
        gated: gated.image.digest(),
        swapped: swapped.image.digest(),
        unchanged_layers: unchanged.map(|(_, layer)| layer.blob.digest).collect(),
        identical_files: outside()
            .filter(|(_, entry)| entry.as_file().is_some())
            .count(),
        identical_entries: outside().count(),
        front_before: FileRecord::new(front, before),
        front_after: FileRecord::new(front, after),
        front_changes,
        config_changes: config.allowed,
    })
}

/// A new front is other code, but it may not be allowed to do more.
fn has_same_privileges<F>(before: &Entry<F>, after: &Entry<F>) -> bool {
    let are_files = before.as_file().is_some() && after.as_file().is_some();
    let are_folders = before.is_folder() && after.is_folder();
    (are_files || are_folders)
        && before.owner == after.owner
        && before.mode & PRIVILEGE_BITS == after.mode & PRIVILEGE_BITS
        && before.xattrs == after.xattrs
}

/// Whether an entry in a front folder gives its content no rights that the gated front lacked.
fn is_ordinary<F>(entry: &Entry<F>, owners: &BTreeSet<(u64, u64)>) -> bool {
    let has_usual_mode = match entry.kind {
        Kind::File(_) | Kind::Folder => entry.mode & UNUSUAL_BITS == 0,
        Kind::Link(_) => true,
        Kind::Special(_) => false,
    };
    has_usual_mode && entry.xattrs.is_empty() && owners.contains(&entry.owner)
}

#[derive(Default)]
struct ConfigChanges {
    allowed: Vec<ConfigChange>,
    forbidden: Vec<String>,
}

impl ConfigChanges {
    fn between(gated: &Image, swapped: &Image) -> Self {
        let mut changes = Self::default();
        changes.add_run_config(gated.run_config(), swapped.run_config());
        changes.add_top_level(gated.config(), swapped.config());
        changes
    }

    fn add_run_config(&mut self, old: &Value, new: &Value) {
        for key in changed_keys(old, new) {
            if key != "Labels" && !BUILD_LEFTOVERS.contains(&key) {
                self.forbidden.push(key.into());
            }
        }

        let old = &old["Labels"];
        let new = &new["Labels"];
        for label in changed_keys(old, new) {
            let field = format!("label {label}");
            if STAMP_LABELS.contains(&label) {
                self.allow(&field, old[label].clone(), new[label].clone());
            } else {
                self.forbidden.push(field);
            }
        }
    }

    fn add_top_level(&mut self, old: &Value, new: &Value) {
        let length = |history: &Value| history.as_array().map_or(0, Vec::len).into();
        for key in changed_keys(old, new) {
            match key {
                "created" => self.allow(key, old[key].clone(), new[key].clone()),
                "history" => self.allow("history length", length(&old[key]), length(&new[key])),
                _ if PLATFORM_KEYS.contains(&key) => self.forbidden.push(key.into()),
                _ => {}
            }
        }
    }

    fn allow(&mut self, field: &str, before: Value, after: Value) {
        self.allowed.push(ConfigChange {
            field: field.into(),
            before,
            after,
        });
    }
}

fn changed_keys<'a>(old: &'a Value, new: &'a Value) -> impl Iterator<Item = &'a str> {
    let objects = [old, new].into_iter().filter_map(Value::as_object);
    let keys: BTreeSet<_> = objects.flat_map(|object| object.keys()).collect();
    keys.into_iter().map(String::as_str).filter(move |key| {
        let both_unset = is_unset(&old[key]) && is_unset(&new[key]);
        old[key] != new[key] && !both_unset
    })
}

/// Go writes a field that is not set as nothing, null, false or empty.
fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}
