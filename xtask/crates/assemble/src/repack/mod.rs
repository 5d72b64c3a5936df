//! Writes anyone's image again, in layers that follow its packages.
//!
//! ```text
//! spool the layers -> leave out what serves other GPUs -> group and divide -> write -> prove
//! ```

mod grouping;
mod hard_links;
mod over_base;
mod overlay;
mod proof;
mod spool;
mod times;

use std::collections::HashSet;
use std::sync::Arc;

use dunnage_inspect::{CheckOptions, Report, check, for_other_gpus};
use dunnage_oci::layer::{self, Compression, FileData};
use dunnage_oci::place::Local;
use dunnage_oci::{Draft, Image, Layer, Opened, Sink};
use dunnage_store::{Digest, Result, Store, Tree, bad_input, path};
use serde::Serialize;

use crate::checking::as_started;
use crate::layering::{self, Part};
use crate::parallel::for_each_layer;
use crate::stack::LAYER_FORMAT;
use spool::{File, Spools};
use times::KeptTimes;

/// The kind of memo that maps what a repacked layer holds to that layer.
const WRITTEN: &str = "repacked";

pub struct Repack<'a> {
    pub original: &'a Opened,
    /// An image whose layers are the lowest of `original`, and stay as they are.
    pub base: Option<&'a Image>,
    /// With targets, what serves only other GPUs is left out, and the rest is checked.
    pub check: &'a CheckOptions,
    /// Files and folders whose times stay.
    pub keep_times: &'a [String],
    pub compression: Compression,
}

/// An image in the store, with no tag, that has been proved to hold the original's files.
pub struct Repacked {
    pub opened: Opened,
    /// How many files, folders, links and devices the proof compared.
    pub entries: usize,
    pub left_out: Vec<LeftOut>,
    /// There is one if targets were given.
    pub report: Option<Report>,
}

/// A file or a folder that serves only other GPUs.
#[derive(Serialize)]
pub struct LeftOut {
    pub path: String,
    pub bytes: u64,
    pub reason: String,
}

/// What one new layer does.
struct NewLayer {
    label: String,
    removed: Vec<String>,
    tree: Tree<File>,
}

impl Repack<'_> {
    /// The report comes back alone if the check fails, and then nothing was written.
    pub fn run(&self, local: &Local) -> Result<Result<Repacked, Box<Report>>> {
        let store = local.store();
        let image = &self.original.image;
        if image.platform().os == "windows" {
            return Err(bad_input!(
                "a Windows image would lose its files' security descriptors"
            ));
        }
        let kept = self.kept_layers()?;
        let mut draft = Draft::keeping_layers(image, kept.len());
        if draft.is_docker() && self.compression == Compression::Zstd {
            let error = bad_input!("the image has Docker media types, which have no zstd layers");
            return Err(error.hint("leave out --zstd"));
        }

        let (spools, layers) = Spools::read(self.original, store)?;
        let mut layers = layers.into_iter();
        let mut base = Tree::new();
        for changes in layers.by_ref().take(kept.len()) {
            overlay::apply_unmarked(&mut base, changes)?;
        }
        let mut files = base.clone();
        for changes in layers {
            overlay::apply_unmarked(&mut files, changes)?;
        }

        let (left_out, report) = self.narrow_to_targets(&mut files, &base);
        if let Some(failed) = report.as_ref().filter(|report| !report.passed()) {
            return Ok(Err(failed.clone().into()));
        }

        let times = KeptTimes::find(&files, &spools, self.keep_times)?;
        let planned = self.plan(&files, &base, &times, kept.len());
        let written = for_each_layer(&planned, |it| self.write(it, &spools, &times, store))?;
        drop(spools);
        for (planned, layer) in planned.into_iter().zip(written) {
            draft.push_repacked(layer, &planned.label)?;
        }
        dunnage_oci::in_parallel(kept, |layer| {
            local.put_blob(layer.blob.content(), &*self.original.source)
        })?;

        let image = draft.finish(store)?;
        let opened = Opened {
            image,
            source: Arc::new(local.clone()),
        };
        proof::require_same_config(&self.original.image, &opened.image)?;
        proof::require_same_files(&files, &times, base, &opened, kept.len())?;
        Ok(Ok(Repacked {
            opened,
            entries: files.len(),
            left_out,
            report,
        }))
    }

    fn kept_layers(&self) -> Result<&[Layer]> {
        let layers = self.original.image.layers();
        let of_base = self.base.map_or(&[][..], Image::layers);
        // The base may be compressed otherwise where it is.
        let pairs = layers.iter().zip(of_base);
        let shared = pairs.take_while(|(a, b)| a.diff_id == b.diff_id).count();
        if shared < of_base.len() {
            let error = bad_input!(
                "the image is not built on that base: it has only the first {shared} of its {} layers",
                of_base.len()
            );
            return Err(error.hint("name the base by the digest that the image was built from"));
        }
        Ok(&layers[..shared])
    }

    /// Leaves out what serves only other GPUs, and checks the rest. With no targets it does neither.
    fn narrow_to_targets(
        &self,
        files: &mut Tree<File>,
        base: &Tree<File>,
    ) -> (Vec<LeftOut>, Option<Report>) {
        if self.check.targets.is_empty() {
            return (Vec::new(), None);
        }
        let options = as_started(&self.original.image, self.check);
        let mut facts = files.map(|it| it.facts().clone());

        let mut left_out = Vec::new();
        for item in for_other_gpus(&facts, &options) {
            let itself = files.get(&item.path).map(|entry| (&*item.path, entry));
            let mut held: Vec<_> = itself.into_iter().chain(files.inside(&item.path)).collect();
            // Hiding the base's files would save nothing.
            held.retain(|(name, entry)| base.get(name) != Some(entry));
            if held.is_empty() {
                continue;
            }

            let distinct: HashSet<_> = held.iter().filter_map(|(_, it)| it.as_file()).collect();
            let bytes = distinct.iter().map(|file| file.content().size).sum();
            files.remove(&item.path);
            facts.remove(&item.path);
            left_out.push(LeftOut {
                path: item.path,
                bytes,
                reason: item.reason,
            });
        }
        (left_out, Some(check(&facts, &options)))
    }

    fn plan(
        &self,
        files: &Tree<File>,
        base: &Tree<File>,
        times: &KeptTimes,
        layers_below: usize,
    ) -> Vec<NewLayer> {
        let mut planned = Vec::new();
        let removed = over_base::removed(base, files);
        if !removed.is_empty() {
            let folders = removed.iter().map(|name| path::parent(name));
            planned.push(NewLayer {
                label: "what is removed from the base".into(),
                tree: layering::with_their_folders(files, folders),
                removed,
            });
        }

        let groups = grouping::groups(&self.original.image, files, times);
        let changed = over_base::changed(base, files);
        let allowance = layering::allowance(layers_below + planned.len(), &[]);
        let parts = layering::divide(changed, &groups, |file| file.content().size, allowance);
        drop(groups);
        let to_layer = |part: Part<File>| NewLayer {
            label: part.label.unwrap_or_else(|| "all files".into()),
            removed: Vec::new(),
            tree: part.tree,
        };
        let parts = parts.into_iter().filter(|part| !part.tree.is_empty());
        planned.extend(parts.map(to_layer));
        planned
    }

    /// A layer that an earlier release has too is not compressed again.
    fn write(
        &self,
        planned: &NewLayer,
        spools: &Spools,
        times: &KeptTimes,
        store: &Store,
    ) -> Result<Layer> {
        let NewLayer {
            label,
            removed,
            tree,
        } = planned;
        let first_names = hard_links::first_names(tree);
        let with_name = |name: &str, file: &File| {
            let first = first_names.get(name);
            (
                file.content(),
                times.time_of(file),
                first.map(|it| it.to_string()),
            )
        };
        let key = {
            let described = tree.map_named(with_name);
            Digest::of_value(&(LAYER_FORMAT, self.compression, removed, described))
        };
        if let Some(layer) = store.recall(WRITTEN, key) {
            return Ok(layer);
        }

        let data = tree.map_named(|name, file| FileData {
            modified: times.time_of(file),
            hard_link_to: first_names.get(name).map(|it| it.to_string()),
            ..spools.data_of(file)
        });
        let (layer, _) =
            layer::write_changes::<()>(store, removed, &data, self.compression, label)?;
        store.remember(WRITTEN, key, &layer, &[layer.blob.content()])?;
        Ok(layer)
    }
}
