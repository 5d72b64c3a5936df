//! Step outputs, compiled objects and layers in a registry or a layout, for other machines. Each is
//! an artifact tagged with its key, whose config is JSON and whose one layer holds the files.

use std::collections::{BTreeMap, BTreeSet};

use dunnage_inspect::{Facts, Scanner};
use dunnage_oci::layer::{self, Changes, Compression};
use dunnage_oci::{Descriptor, Layer, Manifest, Sink, Source, canonical_json, media};
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Content, Context, Digest, Entry, Result, Tree, bad_input};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::BuildContext;
use crate::step::{Entries, Mode, Output, Step};

const ENTRY_MEDIA_TYPE: &str = "application/vnd.dunnage.cache.v1+json";
const MAX_ENTRY_SIZE: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Cached<T> {
    key: Digest,
    layer: Layer,
    value: T,
}

/// The first entry under `key` whose value is `usable`.
fn get<'a, T: DeserializeOwned>(
    context: BuildContext<'a>,
    key: Digest,
    usable: impl Fn(&T) -> bool,
) -> Result<Option<(Cached<T>, &'a dyn Source)>> {
    for source in context.cache_from {
        let Some(manifest) = source.tagged(&key.hex())? else {
            continue;
        };
        let config = source.read(Manifest::parse(&manifest)?.config.content(), MAX_ENTRY_SIZE)?;
        let cached: Cached<T> =
            serde_json::from_slice(&config).or_bad_input("an entry of the shared cache")?;
        if cached.key != key {
            return Err(bad_input!(
                "the shared cache has another entry under the tag {}",
                key.hex()
            ));
        }
        if usable(&cached.value) {
            return Ok(Some((cached, *source)));
        }
    }
    Ok(None)
}

fn put<T: Serialize>(context: BuildContext, key: Digest, layer: Layer, value: T) -> Result<()> {
    let cached = Cached { key, layer, value };
    let config = serde_json::to_vec(&cached).or_failed("a cache entry")?;
    let config = Descriptor::new(ENTRY_MEDIA_TYPE, context.store().put(&config)?);
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media::OCI_MANIFEST,
        "config": config,
        "layers": [cached.layer.blob],
    });
    let manifest = Manifest::parse(&canonical_json(&manifest))?;

    for sink in context.cache_to {
        for blob in manifest.blobs() {
            sink.put_blob(blob, context.local)?;
        }
        sink.put_manifest(&manifest, Some(&key.hex()))?;
    }
    Ok(())
}

pub(crate) fn get_step(context: BuildContext, step: &Step, mode: Mode) -> Result<Option<Output>> {
    if !step.compiles() {
        return Ok(None);
    }
    let Some((cached, source)) = get(context, step.key(), |output| mode.may_reuse(output))? else {
        return Ok(None);
    };
    layer::store_files(source, &cached.layer, context.store())?;

    if let Some(missing) = cached
        .value
        .blobs()
        .find(|blob| !context.store().has(*blob))
    {
        return Err(bad_input!(
            "the shared cache's entry for {} lacks the file {}",
            step.label,
            missing.digest
        ));
    }
    Ok(Some(cached.value))
}

/// A step that only fetches is not shared: another machine can fetch the same.
pub(crate) fn put_step(context: BuildContext, step: &Step, output: &Output) -> Result<()> {
    if context.cache_to.is_empty() || !step.compiles() {
        return Ok(());
    }
    let store = context.store();
    let mut files = Tree::new();
    for blob in output.blobs() {
        let name = format!("/{}", blob.digest.hex());
        files.insert(name, Entry::file(store.blob_file(blob)?, false));
    }
    let (layer, _) = layer::write::<()>(store, &files, Compression::Zstd, &step.label)?;
    put(context, step.key(), layer, output)
}

/// The entries of a compiler cache, by name.
type Objects = BTreeMap<String, Content>;

/// The names of entries.
pub(crate) struct FetchedObjects {
    pub all: Vec<String>,
    /// Those that this machine did not have.
    pub new: Vec<String>,
}

/// Adds to `entries` what the shared cache holds under `key`. `None` if it holds nothing there.
pub(crate) fn get_objects(
    context: BuildContext,
    key: Digest,
    entries: &Entries,
) -> Result<Option<FetchedObjects>> {
    let Some((cached, source)) = get(context, key, |objects: &Objects| !objects.is_empty())? else {
        return Ok(None);
    };
    let all = cached.value.keys().cloned().collect();
    let mut missing = cached.value;
    missing.retain(|name, _| !entries.has(name));
    if !missing.is_empty() {
        layer::store_files(source, &cached.layer, context.store())?;
    }
    for (name, content) in &missing {
        disk::replace_with(&entries.path_of(name)?, |file| {
            context.store().copy_blob(*content, file)
        })?;
    }
    let new = missing.into_keys().collect();
    Ok(Some(FetchedObjects { all, new }))
}

/// Replaces what is under `key` with those of `names` that have not been trimmed.
pub(crate) fn put_objects(
    context: BuildContext,
    key: Digest,
    entries: &Entries,
    names: &BTreeSet<String>,
    label: &str,
) -> Result<()> {
    if context.cache_to.is_empty() {
        return Ok(());
    }
    let mut objects = Objects::new();
    let mut files = Tree::new();
    for name in names.iter().filter(|name| entries.has(name)) {
        let file = HostFile::at(entries.path_of(name)?)?;
        objects.insert(name.clone(), file.hash()?);
        files.insert(format!("/{name}"), Entry::file(file, false));
    }
    let label = format!("objects of {label}");
    let (layer, _) = layer::write::<()>(context.store(), &files, Compression::Zstd, &label)?;
    put(context, key, layer, objects)
}

pub fn get_layer(context: BuildContext, key: Digest) -> Result<Option<Layer>> {
    let Some((Cached { layer, value, .. }, source)) =
        get::<Changes<Facts>>(context, key, |_| true)?
    else {
        return Ok(None);
    };
    let blob = layer.blob.content();
    context.local.put_blob(blob, source)?;
    context.local.leave_at_origin(blob, source)?;
    layer::remember::<Scanner>(context.store(), &layer, &value)?;
    Ok(Some(layer))
}

pub fn put_layer(
    context: BuildContext,
    key: Digest,
    layer: &Layer,
    changes: &Changes<Facts>,
) -> Result<()> {
    if context.cache_to.is_empty() {
        return Ok(());
    }
    put(context, key, layer.clone(), changes)
}
