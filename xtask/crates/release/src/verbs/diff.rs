//! `diff`, of images, indexes and plain folders.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use dunnage_assemble::{FileSystem, LayerChanges, to_pull};
use dunnage_inspect::{self as inspect, Diff, Scanner, Side};
use dunnage_oci::{Cache, Layer, Named, Opened, OpenedIndex, Platform, Reference, layer};
use dunnage_store::{
    DiffId, Digest, FileScanner, Result, Scanned, bad_input, disk, progress, text,
};
use rayon::prelude::*;
use serde_json::Value;

use crate::{Machine, Trust, description};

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

pub enum Compared {
    Images(Box<Diff>),
    Indexes(BTreeMap<Platform, PlatformDiff>),
}

pub enum PlatformDiff {
    Added,
    Removed,
    InBoth(Box<Diff>),
}

/// With `paths`, only what lies at or under them is compared. `machine` is asked only for images.
pub fn diff<'a>(
    machine: impl Fn() -> Result<&'a Machine>,
    old: &'a Reference,
    new: &'a Reference,
    paths: &[String],
) -> Result<Compared> {
    let open = |reference: &Reference| match reference {
        Reference::Folder(_) => Result::Ok(None),
        image => Ok(Some(
            machine()?.places.open_chosen_or_all(image)?.or_only_image(),
        )),
    };
    let opened = [open(old)?, open(new)?];
    if let [Some(Named::Index(old)), Some(Named::Index(new))] = &opened {
        return diff_indexes(machine()?, old, new, paths).map(Compared::Indexes);
    }

    // An index stands for its image of the other side's platform.
    let platform = opened.iter().find_map(|named| match named {
        Some(Named::Image(only)) => Some(only.image.platform()),
        _ => None,
    });
    let input = |reference: &'a Reference, named: &Option<Named>| {
        let image = match named {
            None => return Result::Ok(Input::Folder(reference.on_disk().expect("a folder"))),
            Some(Named::Image(only)) => only,
            Some(Named::Index(index)) => {
                let chosen = index.image_for(platform);
                let chosen = chosen.map_err(|error| error.within(reference))?;
                let taken = chosen.image.platform();
                progress::note(format!("note: of {reference}, only {taken} is compared"));
                chosen
            }
        };
        Ok(Input::Image(image.clone().into(), machine()?))
    };
    let inputs = [input(old, &opened[0])?, input(new, &opened[1])?];
    Ok(Compared::Images(diff_inputs(inputs, paths)?.into()))
}

fn diff_indexes(
    machine: &Machine,
    old: &OpenedIndex,
    new: &OpenedIndex,
    paths: &[String],
) -> Result<BTreeMap<Platform, PlatformDiff>> {
    let old = by_platform(old)?;
    let mut compared = BTreeMap::new();
    for (platform, image) in by_platform(new)? {
        let difference = match old.get(platform) {
            None => PlatformDiff::Added,
            Some(&before) => {
                let inputs = [before, image].map(|it| Input::Image(it.clone().into(), machine));
                let diff = diff_inputs(inputs, paths).map_err(|error| error.within(platform))?;
                PlatformDiff::InBoth(diff.into())
            }
        };
        compared.insert(platform.clone(), difference);
    }
    for platform in old.into_keys() {
        let entry = compared.entry(platform.clone());
        entry.or_insert(PlatformDiff::Removed);
    }
    Ok(compared)
}

fn by_platform(index: &OpenedIndex) -> Result<BTreeMap<&Platform, &Opened>> {
    index.require_sound()?;
    let mut images = BTreeMap::new();
    for opened in &index.images {
        let platform = opened.image.platform();
        if images.insert(platform, opened).is_some() {
            let error = bad_input!("an index has several images for {platform}");
            return Err(error.hint("--platform compares one of its images"));
        }
    }
    Ok(images)
}

fn diff_inputs(inputs: [Input; 2], paths: &[String]) -> Result<Diff> {
    let layers = read_layers(&inputs)?;
    let old = inputs[0].read(&layers)?;
    let new = inputs[1].read(&layers)?;

    // A misspelt path would otherwise prove two images the same.
    for path in paths {
        if !old.has(path) && !new.has(path) {
            return Err(bad_input!("neither side has {}", text::printable(path)));
        }
    }
    let mut diff = inspect::diff(old.side(), new.side(), paths);
    if let [Input::Image(old, _), Input::Image(new, _)] = &inputs
        && paths.is_empty()
    {
        diff.pull = Some(to_pull(old.image.layers(), new.image.layers()));
    }
    Ok(diff)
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
