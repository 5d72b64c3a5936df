//! The one comparison behind both a proof and its verification: nothing differs but the front and the stamp.

use std::collections::BTreeSet;

use dunnage_inspect::Facts;
use dunnage_oci::{Image, media};
use dunnage_store::{Digest, Entry, Result, Scanned, Tree, refused, text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use dunnage_assemble::evidence::FileRecord;

const STAMP_LABELS: [&str; 3] = [
    media::ANNOTATION_VERSION,
    media::ANNOTATION_REVISION,
    media::ANNOTATION_CREATED,
];
/// What `docker build` leaves in a config about its own last container. No runtime reads it.
const BUILD_LEFTOVERS: [&str; 3] = ["Image", "Hostname", "ArgsEscaped"];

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

pub(super) type Whole<'a> = (&'a Image, &'a Tree<Scanned<Facts>>);

/// Go writes an unset field as nothing, null, false or empty.
fn is_unset(value: &Value) -> bool {
    [
        Value::Null,
        false.into(),
        "".into(),
        Value::Array(Vec::new()),
        Value::Object(Default::default()),
    ]
    .contains(value)
}

fn changed_keys<'a>(old: &'a Value, new: &'a Value) -> impl Iterator<Item = &'a str> {
    let keys: BTreeSet<_> = [old, new]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|object| object.keys())
        .collect();
    keys.into_iter()
        .map(String::as_str)
        .filter(move |key| old[key] != new[key] && !(is_unset(&old[key]) && is_unset(&new[key])))
}

/// The changes to the config that a swap may make, and those that it may not.
fn config_changes(gated: &Image, swapped: &Image) -> (Vec<ConfigChange>, Vec<String>) {
    let (mut allowed, mut forbidden) = (Vec::new(), Vec::new());
    let mut note = |is_allowed: bool, field: String, before: Value, after: Value| match is_allowed {
        true => allowed.push(ConfigChange {
            field,
            before,
            after,
        }),
        // The values are left out: an environment may hold secrets.
        false => forbidden.push(format!("config {field}: differs")),
    };
    let (old, new) = (gated.run_config(), swapped.run_config());
    for key in
        changed_keys(old, new).filter(|key| *key != "Labels" && !BUILD_LEFTOVERS.contains(key))
    {
        note(false, key.into(), Value::Null, Value::Null);
    }
    for label in changed_keys(&old["Labels"], &new["Labels"]) {
        note(
            STAMP_LABELS.contains(&label),
            format!("label {label}"),
            old["Labels"][label].clone(),
            new["Labels"][label].clone(),
        );
    }
    let (old, new) = (gated.config(), swapped.config());
    for key in changed_keys(old, new) {
        let length = |history: &Value| history.as_array().map_or(0, Vec::len).into();
        match key {
            "created" => note(true, key.into(), old[key].clone(), new[key].clone()),
            "history" => note(
                true,
                "history length".into(),
                length(&old[key]),
                length(&new[key]),
            ),
            "os" | "architecture" | "variant" | "os.version" | "os.features" => {
                note(false, key.into(), Value::Null, Value::Null)
            }
            _ => {}
        }
    }
    (allowed, forbidden)
}

/// Fails, naming every difference, unless `swapped` is `gated` with another program at `front`.
pub(super) fn compare(
    (gated, old): Whole,
    (swapped, new): Whole,
    front: &str,
) -> Result<Comparison> {
    let (config_changes, mut problems) = config_changes(gated, swapped);
    let others = old
        .differences(new, |file| file.content)
        .filter(|(name, _)| *name != front);
    problems.extend(others.map(|(name, how)| format!("{name}: {how}")));
    // A front may be other code, but not have other powers.
    let powers = |entry: &Entry<_>| {
        (
            entry.as_file().is_some(),
            entry.owner,
            entry.mode & 0o7113,
            entry.xattrs.clone(),
        )
    };
    match (old.get(front), new.get(front)) {
        (Some(before), Some(after))
            if problems.is_empty()
                && before.as_file().is_some()
                && powers(before) == powers(after) =>
        {
            let shared = gated
                .layers()
                .iter()
                .zip(swapped.layers())
                .take_while(|(old, new)| old.diff_id == new.diff_id);
            return Ok(Comparison {
                gated: gated.digest(),
                swapped: swapped.digest(),
                unchanged_layers: shared.map(|(_, layer)| layer.blob.digest).collect(),
                identical_files: new.files().count() - 1,
                identical_entries: new.len() - 1,
                front_before: FileRecord::new(front, before),
                front_after: FileRecord::new(front, after),
                config_changes,
            });
        }
        (Some(before), Some(after))
            if before.as_file().is_some() && powers(before) == powers(after) => {}
        _ => problems.push(format!(
            "{front}: the front's type, mode, owner or capabilities differ"
        )),
    }
    Err(refused!(
        "more than the front differs from the gated image {}:{}",
        gated.digest(),
        text::listing(problems)
    ))
}
