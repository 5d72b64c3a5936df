//! One device's primary context.

use std::ptr::null_mut;

use super::api::{Api, Handle};
use super::device::Device;
use crate::{GpuInfo, Result};

pub(super) struct Context {
    pub device: Device,
    handle: Handle,
}

// SAFETY: a context is tied to no thread, and the driver guards its own state.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Also makes the context current.
    pub fn open(device: Device) -> Result<Self> {
        let api = device.api;
        let mut handle = null_mut();
        // SAFETY: writes one handle.
        let status = unsafe { (api.common.retain_context)(&mut handle, device.id) };
        api.check("open the device", status)?;

        let context = Self { device, handle };
        context.enter()?;
        Ok(context)
    }

    pub fn api(&self) -> &Api {
        &self.device.api
    }

    /// Makes this the calling thread's context, which every other driver call needs.
    pub fn enter(&self) -> Result<Api> {
        let api = self.device.api;
        // SAFETY: the context is retained.
        let status = unsafe { (api.common.set_context)(self.handle) };
        api.check("use the device", status)?;
        Ok(api)
    }

    pub fn describe(&self, name: &str) -> Result<GpuInfo> {
        let api = self.enter()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: writes two sizes.
        let status = unsafe { (api.common.memory_info)(&mut free, &mut total) };
        api.check("measure the device's memory", status)?;

        Ok(GpuInfo {
            name: name.into(),
            description: self.device.product_name()?,
            target: self.device.target()?,
            total_bytes: total as u64,
            free_bytes: free as u64,
            _context: None,
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: balances the retain in `open`.
        unsafe { (self.api().common.release_context)(self.device.id) };
    }
}
