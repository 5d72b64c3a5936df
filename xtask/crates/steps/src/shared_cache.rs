//! Step outputs and layers in a registry or a layout, for other machines. Each is an artifact tagged with its key,
//! whose config is JSON and whose one layer holds the files.

use dunnage_inspect::{Facts, Scanner};
use dunnage_oci::layer::{self, Changes, Compression};
use dunnage_oci::{Descriptor, Layer, Manifest, Sink, Source, canonical_json, media};
use dunnage_store::{Context, Digest, Entry, Result, Tree, bad_input};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::BuildContext;
use crate::step::{Output, Step};

const ENTRY: &str = "application/vnd.dunnage.cache.v1+json";
const MAX_ENTRY: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Cached<T> {
    key: Digest,
    layer: Layer,
    value: T,
}

fn get<'a, T: DeserializeOwned>(
    context: BuildContext<'a>,
    key: Digest,
) -> Result<Option<(Cached<T>, &'a dyn Source)>> {
    for source in context.cache_from {
        let Some(manifest) = source.tagged(&key.hex())? else {
            continue;
        };
        let config = source.read(Manifest::parse(&manifest)?.config.content(), MAX_ENTRY)?;
        let cached: Cached<T> =
            serde_json::from_slice(&config).or_bad_input("an entry of the shared cache")?;
        if cached.key != key {
            return Err(bad_input!(
                "the shared cache has another entry under the tag {}",
                key.hex()
            ));
        }
        return Ok(Some((cached, *source)));
    }
    Ok(None)
}

fn put<T: Serialize>(context: BuildContext, cached: &Cached<T>) -> Result<()> {
    let config = Descriptor::new(
        ENTRY,
        context
            .store()
            .put(&serde_json::to_vec(cached).or_failed("a cache entry")?)?,
    );
    let manifest = json!({"schemaVersion": 2, "mediaType": media::OCI_MANIFEST, "config": config, "layers": [cached.layer.blob]});
    let manifest = Manifest::parse(&canonical_json(&manifest))?;
    context.cache_to.iter().try_for_each(|sink| {
        manifest
            .blobs()
            .try_for_each(|blob| sink.put_blob(blob, context.local))?;
        sink.put_manifest(&manifest, Some(&cached.key.hex()))
    })
}

pub fn get_step(context: BuildContext, step: &Step) -> Result<Option<Output>> {
    let found = if step.compiles() {
        get::<Output>(context, step.key())?
    } else {
        None
    };
    let Some((Cached { layer, value, .. }, source)) = found else {
        return Ok(None);
    };
    layer::store_files(source, &layer, context.store())?;
    let missing = value.blobs().find(|blob| !context.store().has(*blob));
    match missing {
        Some(blob) => Err(bad_input!(
            "the shared cache's entry for {} lacks the file {}",
            step.label,
            blob.digest
        )),
        None => Ok(Some(value)),
    }
}

/// Sources are not shared: they can be had from where they came from.
pub fn put_step(context: BuildContext, step: &Step, output: &Output) -> Result<()> {
    if context.cache_to.is_empty() || !step.compiles() {
        return Ok(());
    }
    let (store, key) = (context.store(), step.key());
    let files = output.blobs().map(|blob| {
        Ok((
            format!("/{}", blob.digest.hex()),
            Entry::file(store.blob_file(blob)?, false),
        ))
    });
    let (layer, _) = layer::write::<()>(
        store,
        &files.collect::<Result<Tree<_>>>()?,
        Compression::Zstd,
        &step.label,
    )?;
    put(
        context,
        &Cached {
            key,
            layer,
            value: output,
        },
    )
}

pub fn get_layer(context: BuildContext, key: Digest) -> Result<Option<Layer>> {
    let Some((Cached { layer, value, .. }, source)) = get::<Changes<Facts>>(context, key)? else {
        return Ok(None);
    };
    context.local.put_blob(layer.blob.content(), source)?;
    context
        .local
        .leave_at_origin(layer.blob.content(), source)?;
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
        Ok(())
    } else {
        put(
            context,
            &Cached {
                key,
                layer: layer.clone(),
                value: changes,
            },
        )
    }
}
