//! What a driver can say about a device without opening it.

use std::ffi::{CStr, c_int};

use super::api::{Api, DeviceProperties, HipOnly};
use crate::Result;

const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
const HIP_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 63;
const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Copy)]
pub(super) struct Device {
    pub api: Api,
    pub id: c_int,
}

impl Device {
    pub fn find(api: Api, ordinal: c_int) -> Result<Self> {
        let mut id = 0;
        // SAFETY: writes one integer.
        let status = unsafe { (api.common.device)(&mut id, ordinal) };
        api.check("find the device", status)?;
        Ok(Self { api, id })
    }

    pub fn product_name(&self) -> Result<String> {
        let mut bytes = [0u8; MAX_NAME_BYTES + 1];
        let buffer = bytes.as_mut_ptr().cast();
        // SAFETY: the name is cut to the length given.
        let status =
            unsafe { (self.api.common.device_name)(buffer, MAX_NAME_BYTES as c_int, self.id) };
        self.api.check("name the device", status)?;
        Ok(text_until_nul(&bytes))
    }

    pub fn cores(&self) -> Result<usize> {
        let count = self.attribute(self.api.vendor.pick(
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            HIP_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        ))?;
        Ok(count.max(1) as usize)
    }

    /// The architecture, such as `sm_90` or `gfx1151`.
    pub fn target(&self) -> Result<String> {
        if let Some(hip) = self.api.hip {
            return self.amd_target(hip);
        }
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(format!("sm_{major}{minor}"))
    }

    fn amd_target(&self, hip: HipOnly) -> Result<String> {
        let mut properties = DeviceProperties::ZEROED;
        // SAFETY: writes one `hipDeviceProp_tR0600`.
        let status = unsafe { (hip.properties)(&mut properties, self.id) };
        self.api.check("read the device's properties", status)?;

        // Features may follow the name, as in `gfx942:sramecc+:xnack-`.
        let mut name = text_until_nul(&properties.architecture);
        if let Some(features) = name.find(':') {
            name.truncate(features);
        }
        Ok(name)
    }

    fn attribute(&self, attribute: c_int) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: writes one integer.
        let status = unsafe { (self.api.common.device_attribute)(&mut value, attribute, self.id) };
        self.api.check("read the device's properties", status)?;
        Ok(value)
    }
}

fn text_until_nul(bytes: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(bytes).unwrap_or_default();
    text.to_string_lossy().into_owned()
}
