//! Step outputs and layers in a registry or a layout, for other machines. Each is an artifact tagged with its key,
//! whose config is JSON and whose one layer holds the files.

use dunnage_inspect::{Facts, Scanner};
use dunnage_oci::layer::{self, Changes, Compression};
use dunnage_oci::{Descriptor, Layer, Manifest, Sink, Source, canonical_json, media};
use dunnage_store::{Context, Digest, Entry, Result, Tree, bad_input};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::Site;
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
    site: Site<'a>,
    key: Digest,
) -> Result<Option<(Cached<T>, &'a dyn Source)>> {
    for source in site.cache_from {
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

fn put<T: Serialize>(site: Site, cached: &Cached<T>) -> Result<()> {
    let config = Descriptor::new(
        ENTRY,
        site.store()
            .put(&serde_json::to_vec(cached).or_failed("a cache entry")?)?,
    );
    let manifest = json!({"schemaVersion": 2, "mediaType": media::OCI_MANIFEST, "config": config, "layers": [cached.layer.blob]});
    let manifest = Manifest::parse(&canonical_json(&manifest))?;
    site.cache_to.iter().try_for_each(|sink| {
        manifest
            .blobs()
            .try_for_each(|blob| sink.put_blob(blob, site.local))?;
        sink.put_manifest(&manifest, Some(&cached.key.hex()))
    })
}

pub(crate) fn get_step(site: Site, step: &Step) -> Result<Option<Output>> {
    let found = if step.compiles() {
        get::<Output>(site, step.key())?
    } else {
        None
    };
    let Some((Cached { layer, value, .. }, source)) = found else {
        return Ok(None);
    };
    layer::store_files(source, &layer, site.store())?;
    let missing = value.blobs().find(|blob| !site.store().has(*blob));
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
pub(crate) fn put_step(site: Site, step: &Step, output: &Output) -> Result<()> {
    if site.cache_to.is_empty() || !step.compiles() {
        return Ok(());
    }
    let (store, key) = (site.store(), step.key());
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
        site,
        &Cached {
            key,
            layer,
            value: output,
        },
    )
}

pub(crate) fn get_layer(site: Site, key: Digest) -> Result<Option<Layer>> {
    let Some((Cached { layer, value, .. }, source)) = get::<Changes<Facts>>(site, key)? else {
        return Ok(None);
    };
    site.local.put_blob(layer.blob.content(), source)?;
    site.local.leave_at_origin(layer.blob.content(), source)?;
    layer::remember::<Scanner>(site.store(), &layer, &value)?;
    Ok(Some(layer))
}

pub(crate) fn put_layer(
    site: Site,
    key: Digest,
    layer: &Layer,
    changes: &Changes<Facts>,
) -> Result<()> {
    if site.cache_to.is_empty() {
        Ok(())
    } else {
        put(
            site,
            &Cached {
                key,
                layer: layer.clone(),
                value: changes,
            },
        )
    }
}
