//! NVIDIA and AMD GPUs, through the driver APIs that the two have in common.

mod api;
mod context;
mod session;

use std::path::Path;

use api::{Api, Vendor};
use context::Context;

use super::driver::Driver;
use super::{GpuInfo, Survey, installed, no_such_device};
use crate::Result;

const VENDORS: [Vendor; 2] = [Vendor::Cuda, Vendor::Hip];

pub(super) fn survey(survey: &mut Survey) {
    for vendor in VENDORS {
        let Some(folder) = installed(vendor.folder_name()) else {
            continue;
        };
        if let Err(error) = list(vendor, &folder, survey) {
            survey.notes.push(format!("{}: {error}", vendor.name()));
        }
    }
}

fn list(vendor: Vendor, folder: &Path, survey: &mut Survey) -> Result<()> {
    let (api, mut count) = (Api::open(vendor, folder)?, 0);
    // SAFETY: writes one integer.
    api.check("count devices", unsafe {
        (api.common.device_count)(&mut count)
    })?;
    for ordinal in 0..count {
        // One card that is full or in exclusive use does not hide the others.
        let name = format!("{}{ordinal}", vendor.name());
        match Context::open(api, ordinal).and_then(|context| context.describe(&name)) {
            Ok(gpu) => survey.gpus.push(gpu),
            Err(error) => survey.notes.push(format!("{name}: {error}")),
        }
    }
    Ok(())
}

pub(super) fn open(gpu: &GpuInfo) -> Result<Box<dyn Driver>> {
    let named = |vendor: Vendor| {
        Some((
            vendor,
            gpu.name.strip_prefix(vendor.name())?.parse().ok()?,
            installed(vendor.folder_name())?,
        ))
    };
    let (vendor, ordinal, folder) = VENDORS
        .into_iter()
        .find_map(named)
        .ok_or_else(|| no_such_device(gpu))?;
    let context = Context::open(Api::open(vendor, &folder)?, ordinal)?;
    Ok(Box::new(session::Session::new(context, &folder)?))
}
