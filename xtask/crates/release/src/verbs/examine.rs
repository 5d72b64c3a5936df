//! `check` and `diff`, of images and of plain folders.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use dunnage_assemble::{
    FileSystem, LayerChanges, check_image_and_layers, check_image_on_host, to_pull, with_declared,
};
use dunnage_inspect::{
    self as inspect, CheckOptions, Diff, Host, HostVerdict, Report, Scanner, Side, scan_file,
};
use dunnage_oci::{Cache, Layer, Opened, Reference, layer};
use dunnage_store::{
    DiffId, Digest, Fault, FileScanner, Result, Scanned, bad_input, disk, progress, text,
};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::Value;

use crate::{Machine, Trust, description};

/// What `check` finds, and a verdict for each host that it was given.
#[derive(Serialize)]
pub struct Examined {
    #[serde(flatten)]
    pub report: Report,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<HostVerdict>,
}

impl Examined {
    pub fn passed(&self) -> bool {
        self.report.passed() && self.hosts.iter().all(|host| host.runs)
    }
}

/// Needs no store, so it works where there is no home folder.
pub fn check_folder(root: &Path, declared: &CheckOptions, hosts: &[Host]) -> Result<Examined> {
    let spinner = progress::waiting(&format!("reading {}", root.display()));
    let facts = disk::walk(root, &|_| true)?.par_try_map(scan_file)?;
    drop(spinner);

    let on_host = |host| inspect::check_host(&facts, declared, host);
    let (report, hosts) = rayon::join(
        || inspect::check(&facts, declared),
        || hosts.par_iter().map(on_host).collect(),
    );
    Ok(Examined { report, hosts })
}

/// `declared` adds to what the image's provenance says, but its targets are the only ones demanded.
pub fn check(
    machine: &Machine,
    image: &Reference,
    declared: &CheckOptions,
    hosts: &[Host],
) -> Result<Examined> {
    let usual = ImageToCheck::read(machine, machine.places.open(image)?, declared)?;
    let on_host = |host| match pulled_instead(machine, image, &usual.opened, host)? {
        Some(other) => Ok(ImageToCheck::read(machine, other, declared)?.on(host)),
        None => Ok(usual.on(host)),
    };
    let (report, hosts) = rayon::join(
        || usual.report(),
        || hosts.par_iter().map(on_host).collect::<Result<_>>(),
    );
    Ok(Examined {
        report,
        hosts: hosts?,
    })
}

/// The image of an index that `host` would pull, if that is not `usual`. `--platform` overrules it.
fn pulled_instead(
    machine: &Machine,
    image: &Reference,
    usual: &Opened,
    host: &Host,
) -> Result<Option<Opened>> {
    let Some(platform) = host
        .platform
        .as_ref()
        .filter(|_| machine.platform.is_none())
    else {
        return Ok(None);
    };
    let platform = platform.parse()?;
    if usual.image.platform().serves(&platform) {
        return Ok(None);
    }
    match machine.places.open_for(image, Some(&platform)) {
        // The verdict will say that the image is for another platform.
        Err(error) if error.fault == Fault::Input => Ok(None),
        opened => opened.map(Some),
    }
}

struct ImageToCheck {
    opened: Opened,
    layers: Vec<LayerChanges>,
    files: FileSystem,
    options: CheckOptions,
}

impl ImageToCheck {
    fn read(machine: &Machine, opened: Opened, declared: &CheckOptions) -> Result<Self> {
        let layers = opened.all_changes::<Scanner>(Cache::Use(machine.store()))?;
        let files = layer::flatten(&layers)?;
        let built = description(&opened, &Trust::Anyone)?;

        let mut options = with_declared(&built.unwrap_or_default().check, declared);
        options.targets = declared.targets.clone();
        Ok(Self {
            opened,
            layers,
            files,
            options,
        })
    }

    fn report(&self) -> Report {
        check_image_and_layers(&self.opened.image, &self.layers, &self.files, &self.options)
    }

    fn on(&self, host: &Host) -> HostVerdict {
        let image = &self.opened.image;
        let mut verdict = check_image_on_host(image, &self.files, &self.options, host, &[]);
        let refusals = layer::refusals(image, &self.layers);
        verdict.runs &= !refusals.iter().any(|refusal| refusal.by_every_engine);
        verdict
    }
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
