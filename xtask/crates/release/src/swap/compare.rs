//! The comparison behind both a proof and its verification: nothing differs but the front and the
//! stamp.

use std::collections::BTreeSet;

use dunnage_assemble::FileSystem;
use dunnage_assemble::evidence::FileRecord;
use dunnage_oci::{Image, media};
use dunnage_store::{Digest, Entry, Result, refused, text};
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
    pub config_changes: Vec<ConfigChange>,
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

/// Fails, naming every difference, unless `swapped` is `gated` with another program at `front`.
pub(crate) fn compare(gated: Flattened, swapped: Flattened, front: &str) -> Result<Comparison> {
    let config = ConfigChanges::between(gated.image, swapped.image);
    // The values are left out, since an environment may hold secrets.
    let forbidden = config.forbidden.iter();
    let mut problems: Vec<_> = forbidden
        .map(|it| format!("config {it}: differs"))
        .collect();

    for (name, how) in gated.files.differences(swapped.files, |file| file.content) {
        if name != front {
            problems.push(format!("{name}: {how}"));
        }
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
    let layers = gated.image.layers().iter().zip(swapped.image.layers());
    let unchanged = layers.take_while(|(old, new)| old.diff_id == new.diff_id);
    Ok(Comparison {
        gated: gated.image.digest(),
        swapped: swapped.image.digest(),
        unchanged_layers: unchanged.map(|(_, layer)| layer.blob.digest).collect(),
        identical_files: swapped.files.files().count() - 1,
        identical_entries: swapped.files.len() - 1,
        front_before: FileRecord::new(front, before),
        front_after: FileRecord::new(front, after),
        config_changes: config.allowed,
    })
}

/// A new front is other code, but it may not be allowed to do more.
fn has_same_privileges<F>(before: &Entry<F>, after: &Entry<F>) -> bool {
    before.as_file().is_some()
        && after.as_file().is_some()
        && before.owner == after.owner
        && before.mode & PRIVILEGE_BITS == after.mode & PRIVILEGE_BITS
        && before.xattrs == after.xattrs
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
