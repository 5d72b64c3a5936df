//! `check` and `diff`, of images and of plain folders.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use dunnage_assemble::{FileSystem, LayerChanges, check_image_and_layers, with_declared};
use dunnage_inspect::{self as inspect, CheckOptions, Diff, Report, Scanner, Side, scan_file};
use dunnage_oci::{Cache, Layer, Opened, Reference, layer};
use dunnage_store::{
    DiffId, Digest, FileScanner, Result, Scanned, bad_input, disk, progress, text,
};
use rayon::prelude::*;
use serde_json::Value;

use crate::{Machine, Trust, description};

/// Needs no store, so it works where there is no home folder.
pub fn check_folder(root: &Path, declared: &CheckOptions) -> Result<Report> {
    let spinner = progress::waiting(&format!("reading {}", root.display()));
    let facts = disk::walk(root, &|_| true)?.par_try_map(scan_file)?;
    drop(spinner);
    Ok(inspect::check(&facts, declared))
}

/// `declared` adds to what the image's provenance says, but its targets are the only ones demanded.
pub fn check(machine: &Machine, image: &Reference, declared: &CheckOptions) -> Result<Report> {
    let opened = machine.places.open(image)?;
    let layers = opened.all_changes::<Scanner>(Cache::Use(machine.store()))?;
    let files = layer::flatten(&layers)?;
    let built = description(&opened, &Trust::Anyone)?;

    let mut options = with_declared(&built.unwrap_or_default().check, declared);
    options.targets = declared.targets.clone();
    Ok(check_image_and_layers(
        &opened.image,
        &layers,
        &files,
        &options,
    ))
}

enum Input<'a> {
    Folder(&'a Path),
    Image(Box<Opened>, &'a Machine),
}

/// One side of a comparison.
struct Contents {
    files: FileSystem,
    config: Value,
    pins: BTreeMap<String, String>,
}

type Layers = HashMap<(Digest, DiffId), LayerChanges>;

/// With `paths`, only what lies at or under them is compared. `machine` is asked only for images.
pub fn diff<'a>(
    machine: impl Fn() -> Result<&'a Machine>,
    old: &'a Reference,
    new: &'a Reference,
    paths: &[String],
) -> Result<Diff> {
    let open = |reference: &'a Reference| match reference {
        Reference::Folder(root) => Result::Ok(Input::Folder(root)),
        image => Ok(Input::Image(
            machine()?.places.open(image)?.into(),
            machine()?,
        )),
    };
    let inputs = [open(old)?, open(new)?];
    let layers = read_layers(&inputs)?;
    let old = inputs[0].read(&layers)?;
    let new = inputs[1].read(&layers)?;

    // A misspelt path would otherwise prove two images the same.
    for path in paths {
        if !old.has(path) && !new.has(path) {
            return Err(bad_input!("neither side has {}", text::printable(path)));
        }
    }
    Ok(inspect::diff(old.side(), new.side(), paths))
}

fn identity(layer: &Layer) -> (Digest, DiffId) {
    (layer.blob.digest, layer.diff_id)
}

/// Reads the layers of both images at once, and each only once.
fn read_layers(inputs: &[Input]) -> Result<Layers> {
    let mut distinct = HashMap::new();
    for input in inputs {
        if let Input::Image(opened, machine) = input {
            for layer in opened.image.layers() {
                distinct.insert(identity(layer), (layer, &*opened.source, machine.store()));
            }
        }
    }
    distinct
        .into_par_iter()
        .map(|(identity, (layer, source, store))| {
            Ok((
                identity,
                layer::changes::<Scanner>(source, layer, Cache::Use(store))?,
            ))
        })
        .collect()
}

impl Input<'_> {
    fn read(&self, layers: &Layers) -> Result<Contents> {
        match self {
            Self::Folder(root) => Contents::of_folder(root),
            Self::Image(opened, machine) => {
                // A layer that both images have was read from only one of them.
                opened.image.layers().par_iter().try_for_each(|layer| {
                    layer::require_intact(&*opened.source, layer, machine.store())
                })?;
                Contents::of_image(opened, layers)
            }
        }
    }
}

impl Contents {
    fn of_folder(root: &Path) -> Result<Self> {
        let _spinner = progress::waiting(&format!("reading {}", root.display()));
        let files = disk::walk(root, &|_| true)?.par_try_map(|name, file| {
            let mut scanner = Scanner::begin(name, file.stat.size);
            let content = file.copy_to(&mut scanner)?;
            let facts = scanner.finish();
            Result::Ok(Scanned { content, facts })
        })?;
        Ok(Self {
            files,
            config: Value::Null,
            pins: BTreeMap::new(),
        })
    }

    fn of_image(opened: &Opened, layers: &Layers) -> Result<Self> {
        let mut files = FileSystem::new();
        for layer in opened.image.layers() {
            layer::apply(&mut files, &layers[&identity(layer)])?;
        }
        let built = description(opened, &Trust::Anyone)?;
        // Null means a folder, so an image with no run configuration gets an empty one.
        let config = opened.image.run_config().as_object().cloned();
        Ok(Self {
            files,
            config: config.unwrap_or_default().into(),
            pins: built.map(|built| built.pins()).unwrap_or_default(),
        })
    }

    fn has(&self, path: &str) -> bool {
        path == "/" || self.files.get(path).is_some() || self.files.resolve(path).is_some()
    }

    fn side(&self) -> Side<'_> {
        Side {
            tree: &self.files,
            config: &self.config,
            pins: &self.pins,
        }
    }
}
