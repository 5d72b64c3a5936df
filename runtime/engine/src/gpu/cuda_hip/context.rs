//! One device's primary context.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use super::api::{Api, Handle};
use crate::{GpuInfo, Result};

pub(super) struct Context {
    pub api: Api,
    device: c_int,
    handle: Handle,
}

impl Context {
    /// Also makes the context current.
    pub fn open(api: Api, ordinal: c_int) -> Result<Self> {
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: each call writes one value.
        unsafe {
            api.check("find the device", (api.common.device)(&mut device, ordinal))?;
            api.check(
                "open the device",
                (api.common.retain_context)(&mut handle, device),
            )?;
        }
        let context = Self {
            api,
            device,
            handle,
        };
        context.enter()?;
        Ok(context)
    }

    /// Makes this the calling thread's context, which every other driver call needs.
    pub fn enter(&self) -> Result<Api> {
        // SAFETY: the context is retained.
        self.api.check("use the device", unsafe {
            (self.api.common.set_context)(self.handle)
        })?;
        Ok(self.api)
    }

    pub fn describe(&self, name: &str) -> Result<GpuInfo> {
        let (api, mut text, mut free, mut total) = (self.enter()?, [0u8; 256], 0, 0);
        // SAFETY: the name is cut to the length given, and the others are single values.
        unsafe {
            api.check(
                "name the device",
                (api.common.device_name)(text.as_mut_ptr().cast(), 255, self.device),
            )?;
            api.check(
                "measure the device's memory",
                (api.common.memory_info)(&mut free, &mut total),
            )?;
        }
        let description = CStr::from_bytes_until_nul(&text)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        Ok(GpuInfo {
            name: name.into(),
            description,
            total_bytes: total as u64,
            free_bytes: free as u64,
        })
    }

    pub fn cores(&self) -> Result<usize> {
        // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT and hipDeviceAttributeMultiprocessorCount
        let (attribute, mut count) = (self.api.vendor.pick(16, 63), 0);
        // SAFETY: writes one integer.
        let status =
            unsafe { (self.api.common.device_attribute)(&mut count, attribute, self.device) };
        self.api.check("count the device's cores", status)?;
        Ok(count.max(1) as usize)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: balances the retain in `open`.
        unsafe { (self.api.common.release_context)(self.device) };
    }
}
