//! Stacks layers into an image, for a build and for a swap. A layer in a cache is not written again.

use std::collections::{BTreeMap, HashMap};

use dunnage_inspect::Scanner;
use dunnage_oci::layer::{self, Change, Compression, Deflated, FileData};
use dunnage_oci::{Cache, Draft, Image, Layer, media};
use dunnage_steps::files::ProjectFiles;
use dunnage_steps::{BuildContext, Reuse, Reused, shared_cache};
use dunnage_store::{Content, Digest, Entry, FileScanner, Kind, Result, Tree, bad_input, failed};

use crate::layering::Part;
use crate::parallel::for_each_layer;
use crate::payload::secrets::{KeyScanner, require_keys_are_named};
use crate::payload::{OutwardLink, PayloadFile, Taken};
use crate::{FileSystem, LayerChanges};

/// Change this when the same tree would give another layer, or would be refused.
pub(crate) const LAYER_FORMAT: u32 = 5;
/// The kind of memo that maps a tree to the layer that was written from it.
const WRITTEN: &str = "written";

/// By the name of the package. A layer takes streams from its own packages only, or its digest would
/// depend on which others have the same file.
pub(crate) type DeflatedByPackage = HashMap<String, Vec<Deflated>>;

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
        self.push_parts(payload, vec![Part::whole(tree)], &HashMap::new())
    }

    /// [`Stack::push`] for each part of a payload.
    pub fn push_parts(
        &mut self,
        payload: &str,
        parts: Vec<Part<PayloadFile>>,
        deflated: &DeflatedByPackage,
    ) -> Result<()> {
        let mut planned = Vec::new();
        for part in parts {
            planned.extend(self.writer.plan(payload, part, deflated)?);
        }

        let written = for_each_layer(&planned, |one| self.writer.layer_of(one))?;
        for (planned, written) in planned.iter().zip(written) {
            let WrittenLayer {
                key,
                layer,
                changes,
                reused_from,
            } = written;
            shared_cache::put_layer(self.writer.context, key, &layer, &changes)?;
            if let Some(from) = reused_from {
                let what = format!("layer of {}", planned.label);
                self.reused.push(Reused { what, from });
            }
            layer::apply(&mut self.files, &changes)?;
            self.draft.push_layer(layer, payload)?;
            self.changes.push(changes);
        }
        Ok(())
    }

    /// Whether the layers so far have `entry` at `name`, with the same content, mode and owner.
    pub fn has_identical(&self, name: &str, entry: &Entry<PayloadFile>) -> Result<bool> {
        let ours = entry.try_map(|file| self.writer.content_of(file))?;
        let below = self.files.get(name);
        Ok(below.is_some_and(|below| below.map(|file| file.content) == ours))
    }

    /// Only now can it be known whether the payloads' `outward_links` lead somewhere.
    pub fn finish(mut self, version: &str, outward_links: &[OutwardLink]) -> Result<Stacked> {
        OutwardLink::require_all(outward_links, |link| self.files.resolve(link).is_some())?;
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

struct PlannedLayer {
    label: String,
    tree: Tree<PayloadFile>,
    deflated: BTreeMap<Digest, Deflated>,
    compression: Compression,
    size_limit: u64,
}

impl PlannedLayer {
    fn file_data(&self) -> Result<Tree<FileData>> {
        for (name, entry) in self.tree.iter() {
            if let Kind::Special(what) = &entry.kind {
                return Err(bad_input!("{name}: a {what} cannot go into a payload"));
            }
        }
        Ok(self.tree.map(|file| {
            let deflated = file.stored.and_then(|it| self.deflated.get(&it.digest));
            FileData {
                deflated: deflated.copied().map(Box::new),
                ..file.host.clone().into()
            }
        }))
    }
}

struct WrittenLayer {
    key: Digest,
    layer: Layer,
    changes: LayerChanges,
    reused_from: Option<Reuse>,
}

impl LayerWriter<'_> {
    fn plan(
        &self,
        payload: &str,
        part: Part<PayloadFile>,
        deflated: &DeflatedByPackage,
    ) -> Result<Vec<PlannedLayer>> {
        let label = match part.label {
            Some(label) => format!("{payload} ({label})"),
            None => payload.into(),
        };
        // An uncompressed layer is one file, which no limit could split.
        let (compression, size_limit) = match part.is_uncompressed {
            true => (Compression::Uncompressed, u64::MAX),
            false => (self.compression, self.size_limit),
        };

        let streams = part.packages.iter().filter_map(|it| deflated.get(&**it));
        let by_file = streams.flatten().map(|it| (it.file.digest, *it));
        let deflated: BTreeMap<_, _> = by_file.collect();

        let mut trees = layer::split(part.tree, |file| file.host.stat.size, size_limit)?;
        trees.retain(|tree| !tree.is_empty());
        let planned = trees.into_iter().map(|tree| PlannedLayer {
            label: label.clone(),
            tree,
            deflated: deflated.clone(),
            compression,
            size_limit,
        });
        Ok(planned.collect())
    }

    fn layer_of(&self, planned: &PlannedLayer) -> Result<WrittenLayer> {
        let written = match self.find_cached(planned)? {
            Some(cached) => cached,
            None => self.write(planned)?,
        };

        let WrittenLayer { key, layer, .. } = &written;
        if layer.blob.size > planned.size_limit {
            return Err(failed!(
                "a layer came to {} bytes, over the limit of {}",
                layer.blob.size,
                planned.size_limit
            ));
        }
        let store = self.context.store();
        store.remember(WRITTEN, *key, layer, &[layer.blob.content()])?;
        Ok(written)
    }

    fn content_of(&self, file: &PayloadFile) -> Result<Content> {
        match (file.stored, self.project_files) {
            (Some(content), _) => Ok(content),
            (None, Some(project_files)) => project_files.content(&file.host),
            (None, None) => file.host.hash(),
        }
    }

    /// A cached layer is not searched for private keys again, so the files that may be such keys
    /// are part of its key.
    fn key(planned: &PlannedLayer, contents: &Tree) -> Digest {
        let named: Vec<_> = planned
            .tree
            .files()
            .filter(|(_, file)| file.taken == Taken::Outright)
            .map(|(name, _)| name)
            .collect();
        let format = (LAYER_FORMAT, Scanner::VERSION, KeyScanner::VERSION);
        let encoding = (planned.compression, &planned.deflated);
        Digest::of_value(&(format, encoding, named, contents))
    }

    fn find_cached(&self, planned: &PlannedLayer) -> Result<Option<WrittenLayer>> {
        let tree = &planned.tree;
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

        let contents = tree.par_try_map(|_, file| self.content_of(file))?;
        let key = Self::key(planned, &contents);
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

    fn write(&self, planned: &PlannedLayer) -> Result<WrittenLayer> {
        let PlannedLayer { label, tree, .. } = planned;
        let store = self.context.store();
        let data = planned.file_data()?;
        let (layer, changes) =
            layer::write_changes::<KeyScanner>(store, &[], &data, planned.compression, label)?;
        let changes = require_keys_are_named(tree, changes)
            .map_err(|error| error.within(format_args!("payload {label}")))?;

        let (key, remembered) = rayon::join(
            || Result::Ok(Self::key(planned, &self.learn_contents(tree, &changes)?)),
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
