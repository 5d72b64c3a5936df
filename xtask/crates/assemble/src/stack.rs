//! Stacks layers into an image, for a build and for a swap. A layer in a cache is not written again.

use dunnage_inspect::Scanner;
use dunnage_oci::layer::{self, Change, Compression};
use dunnage_oci::{Cache, Draft, Image, Layer, media};
use dunnage_steps::files::ProjectFiles;
use dunnage_steps::{BuildContext, Reuse, Reused, shared_cache};
use dunnage_store::{Digest, Entry, FileScanner, Result, Tree, failed};

use crate::payload::secrets::{KeyScanner, require_keys_are_named};
use crate::payload::{PayloadFile, Taken};
use crate::{FileSystem, LayerChanges};

/// Change this when the same tree would give another layer, or would be refused.
pub(crate) const LAYER_FORMAT: u32 = 3;
/// The kind of memo that maps a tree to the layer that was written from it.
const WRITTEN: &str = "written";

pub(crate) struct Stack<'a> {
    pub draft: Draft,
    /// What the layers so far come to.
    pub files: FileSystem,
    pub changes: Vec<LayerChanges>,
    reused: Vec<Reused>,
    writer: LayerWriter<'a>,
}

/// A finished image in the store, with no tag and no evidence.
pub struct Stacked {
    pub image: Image,
    pub files: FileSystem,
    pub changes: Vec<LayerChanges>,
    pub reused: Vec<Reused>,
}

impl<'a> Stack<'a> {
    /// `changes` are those of the layers that `draft` has already.
    pub fn new(draft: Draft, changes: Vec<LayerChanges>, writer: LayerWriter<'a>) -> Result<Self> {
        Ok(Self {
            draft,
            files: layer::flatten(&changes)?,
            changes,
            reused: Vec::new(),
            writer,
        })
    }

    /// Adds `tree` as one layer, or as several if it is over the limit.
    pub fn push(&mut self, payload: &str, tree: Tree<PayloadFile>) -> Result<()> {
        let parts = layer::split(tree, |file| file.host.stat.size, self.writer.size_limit)?;
        for part in parts.iter().filter(|part| !part.is_empty()) {
            let written = self.writer.layer_of(payload, part)?;
            if let Some(from) = written.reused_from {
                let what = format!("layer of {payload}");
                self.reused.push(Reused { what, from });
            }
            layer::apply(&mut self.files, &written.changes)?;
            self.draft.push_layer(written.layer, payload)?;
            self.changes.push(written.changes);
        }
        Ok(())
    }

    pub fn finish(mut self, version: &str) -> Result<Stacked> {
        self.draft.set_label(media::ANNOTATION_VERSION, version);
        Ok(Stacked {
            image: self.draft.finish(self.writer.context.store())?,
            files: self.files,
            changes: self.changes,
            reused: self.reused,
        })
    }
}

pub(crate) struct LayerWriter<'a> {
    pub context: BuildContext<'a>,
    /// Knows what the project's files held when they were last read.
    pub project_files: Option<&'a ProjectFiles<'a>>,
    pub compression: Compression,
    pub size_limit: u64,
}

struct WrittenLayer {
    key: Digest,
    layer: Layer,
    changes: LayerChanges,
    reused_from: Option<Reuse>,
}

impl LayerWriter<'_> {
    fn layer_of(&self, payload: &str, tree: &Tree<PayloadFile>) -> Result<WrittenLayer> {
        let written = match self.find_cached(tree)? {
            Some(cached) => cached,
            None => self.write(payload, tree)?,
        };

        let WrittenLayer { key, layer, .. } = &written;
        if layer.blob.size > self.size_limit {
            return Err(failed!(
                "a layer came to {} bytes, over the limit of {}",
                layer.blob.size,
                self.size_limit
            ));
        }
        let store = self.context.store();
        store.remember(WRITTEN, *key, layer, &[layer.blob.content()])?;
        shared_cache::put_layer(self.context, *key, layer, &written.changes)?;
        Ok(written)
    }

    /// A cached layer is not searched for private keys again, so the files that may be such keys
    /// are part of its key.
    fn key(&self, tree: &Tree<PayloadFile>, contents: &Tree) -> Digest {
        let named: Vec<_> = tree
            .files()
            .filter(|(_, file)| file.taken == Taken::Outright)
            .map(|(name, _)| name)
            .collect();
        let format = (LAYER_FORMAT, Scanner::VERSION, KeyScanner::VERSION);
        Digest::of_value(&(format, self.compression, named, contents))
    }

    fn find_cached(&self, tree: &Tree<PayloadFile>) -> Result<Option<WrittenLayer>> {
        let context = self.context;
        let Some(project_files) = self.project_files else {
            return Ok(None);
        };

        // Looking costs a pass over the files, which is wasted if one of them is sure to be new.
        let may_be_known = |file: &PayloadFile| {
            file.stored.is_some() || project_files.may_be_unchanged(&file.host)
        };
        let may_be_local = tree.files().all(|(_, file)| may_be_known(file));
        if !may_be_local && context.cache_from.is_empty() {
            return Ok(None);
        }

        let contents = tree.par_try_map(|_, file| match file.stored {
            Some(content) => Ok(content),
            None => project_files.content(&file.host),
        })?;
        let key = self.key(tree, &contents);
        let (layer, from) = match context.store().recall(WRITTEN, key) {
            Some(layer) => (layer, Reuse::LocalCache),
            None => match shared_cache::get_layer(context, key)? {
                Some(layer) => (layer, Reuse::SharedCache),
                None => return Ok(None),
            },
        };

        let cache = Cache::Use(context.store());
        Ok(Some(WrittenLayer {
            key,
            changes: layer::changes::<Scanner>(context.local, &layer, cache)?,
            layer,
            reused_from: Some(from),
        }))
    }

    fn write(&self, payload: &str, tree: &Tree<PayloadFile>) -> Result<WrittenLayer> {
        let store = self.context.store();
        let on_host = tree.map(|file| file.host.clone());
        let (layer, changes) =
            layer::write::<KeyScanner>(store, &on_host, self.compression, payload)?;
        let changes = require_keys_are_named(tree, changes)
            .map_err(|error| error.within(format_args!("payload {payload}")))?;

        let (key, remembered) = rayon::join(
            || Result::Ok(self.key(tree, &self.learn_contents(tree, &changes)?)),
            || layer::remember::<Scanner>(store, &layer, &changes),
        );
        remembered?;
        Ok(WrittenLayer {
            key: key?,
            layer,
            changes,
            reused_from: None,
        })
    }

    /// What the files held as they were written. Fails if one from the store was damaged.
    fn learn_contents(&self, tree: &Tree<PayloadFile>, changes: &LayerChanges) -> Result<Tree> {
        let contents: Tree = put_entries(changes)
            .map(|(name, entry)| (name.clone(), entry.map(|file| file.content)))
            .collect();

        for ((_, file), (_, found)) in tree.files().zip(contents.files()) {
            match (file.stored, self.project_files) {
                (Some(expected), _) if expected != *found => {
                    return Err(self.context.store().evict_damaged(expected.digest));
                }
                (None, Some(project_files)) => project_files.learn(&file.host, *found),
                _ => {}
            }
        }
        Ok(contents)
    }
}

/// What a layer adds, without its whiteouts and hard links.
pub(crate) fn put_entries<F>(
    changes: &[(String, Change<F>)],
) -> impl Iterator<Item = (&String, &Entry<F>)> {
    changes.iter().filter_map(|(name, change)| match change {
        Change::Put(entry) => Some((name, entry)),
        _ => None,
    })
}
