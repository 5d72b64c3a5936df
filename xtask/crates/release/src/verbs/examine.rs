//! `check`, of images and of plain folders.

use std::path::Path;

use dunnage_assemble::{
    FileSystem, LayerChanges, check_image_and_layers, check_image_on_host, with_declared,
};
use dunnage_inspect::{
    self as inspect, CheckOptions, Host, HostVerdict, Report, Scanner, scan_file,
};
use dunnage_oci::{Cache, Opened, Reference, layer};
use dunnage_store::{Fault, Result, disk, progress};
use rayon::prelude::*;
use serde::Serialize;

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

/// `declared` adds to what the image's provenance says, but its targets are the only ones demanded.
pub(super) fn options_for(opened: &Opened, declared: &CheckOptions) -> Result<CheckOptions> {
    let built = description(opened, &Trust::Anyone)?;
    let mut options = with_declared(&built.unwrap_or_default().check, declared);
    options.targets = declared.targets.clone();
    Ok(options)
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
        let options = options_for(&opened, declared)?;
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
