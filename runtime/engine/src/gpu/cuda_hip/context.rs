//! One device's primary context.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use super::api::{Api, Handle};
use crate::{GpuInfo, Result};

const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
const HIP_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 63;
const MAX_NAME_BYTES: usize = 255;

pub(super) struct Context {
    pub api: Api,
    device: c_int,
    handle: Handle,
}

impl Context {
    /// Also makes the context current.
    pub fn open(api: Api, ordinal: c_int) -> Result<Self> {
        let mut device = 0;
        // SAFETY: writes one integer.
        let status = unsafe { (api.common.device)(&mut device, ordinal) };
        api.check("find the device", status)?;

        let mut handle = null_mut();
        // SAFETY: writes one handle.
        let status = unsafe { (api.common.retain_context)(&mut handle, device) };
        api.check("open the device", status)?;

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
        let status = unsafe { (self.api.common.set_context)(self.handle) };
        self.api.check("use the device", status)?;
        Ok(self.api)
    }

    pub fn describe(&self, name: &str) -> Result<GpuInfo> {
        let api = self.enter()?;
        let description = self.product_name()?;

        let mut free = 0;
        let mut total = 0;
        // SAFETY: writes two sizes.
        let status = unsafe { (api.common.memory_info)(&mut free, &mut total) };
        api.check("measure the device's memory", status)?;

        Ok(GpuInfo {
            name: name.into(),
            description,
            total_bytes: total as u64,
            free_bytes: free as u64,
        })
    }

    fn product_name(&self) -> Result<String> {
        let mut bytes = [0u8; MAX_NAME_BYTES + 1];
        let buffer = bytes.as_mut_ptr().cast();
        // SAFETY: the name is cut to the length given.
        let status =
            unsafe { (self.api.common.device_name)(buffer, MAX_NAME_BYTES as c_int, self.device) };
        self.api.check("name the device", status)?;

        let name = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
        Ok(name.to_string_lossy().into_owned())
    }

    pub fn cores(&self) -> Result<usize> {
        let attribute = self.api.vendor.pick(
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            HIP_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        );
        let mut count = 0;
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
