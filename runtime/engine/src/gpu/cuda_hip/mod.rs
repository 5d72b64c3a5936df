//! NVIDIA and AMD GPUs, through the driver APIs that the two have in common.

mod api;
mod context;
mod device;
mod kfd;
mod library;
mod module;
mod session;

use std::ffi::c_int;
use std::path::Path;
use std::sync::Arc;

use api::{Api, Vendor};
use context::Context;
use device::Device;
use session::Session;

use super::driver::Driver;
use super::{GpuInfo, Survey, installed, no_such_device};
use crate::Result;

const VENDORS: [Vendor; 2] = [Vendor::Cuda, Vendor::Hip];

pub(super) fn survey(survey: &mut Survey) {
    for vendor in VENDORS {
        let Some(folder) = installed(vendor.folder_name()) else {
            continue;
        };
        if let Err(error) = list_devices(vendor, &folder, survey) {
            survey.notes.push(format!("{}: {error}", vendor.name()));
        }
    }
}

fn list_devices(vendor: Vendor, folder: &Path, survey: &mut Survey) -> Result<()> {
    let api = Api::open(vendor, folder)?;
    let mut count = 0;
    // SAFETY: writes one integer.
    let status = unsafe { (api.common.device_count)(&mut count) };
    api.check("count devices", status)?;

    for ordinal in 0..count {
        // One card that is full, in exclusive use or not served does not hide the others.
        let name = format!("{}{ordinal}", vendor.name());
        match examine(api, ordinal, &name, folder) {
            Ok(gpu) => survey.gpus.push(gpu),
            Err(error) => survey.notes.push(format!("{name}: {error}")),
        }
    }
    Ok(())
}

fn examine(api: Api, ordinal: c_int, name: &str, folder: &Path) -> Result<GpuInfo> {
    let context = Context::open(Device::find(api, ordinal)?)?;
    let gpu = context.describe(name)?;
    module::check_served(&context, folder)?;
    Ok(GpuInfo {
        _context: Some(Arc::new(context)),
        ..gpu
    })
}

pub(super) fn open(gpu: &GpuInfo) -> Result<Box<dyn Driver>> {
    for vendor in VENDORS {
        if let Some(ordinal) = ordinal_of(gpu, vendor)
            && let Some(folder) = installed(vendor.folder_name())
        {
            let api = Api::open(vendor, &folder)?;
            let context = Context::open(Device::find(api, ordinal)?)?;
            return Ok(Box::new(Session::new(context, &folder)?));
        }
    }
    Err(no_such_device(gpu))
}

/// The number in a name such as `CUDA1`, if the name is one of `vendor`'s.
fn ordinal_of(gpu: &GpuInfo, vendor: Vendor) -> Option<c_int> {
    gpu.name.strip_prefix(vendor.name())?.parse().ok()
}
