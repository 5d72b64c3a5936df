//! The GPU back ends.

use crate::device::Plan;
use crate::forward::Model;
use crate::weights::Weights;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// As llama.cpp names it: `CUDA0`, `ROCm0`, `MTL0`.
    pub name: String,
    pub description: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// What the installed back ends found.
#[derive(Debug, Default)]
pub struct Survey {
    pub gpus: Vec<GpuInfo>,
    /// For each installed back end without a device, the reason.
    pub notes: Vec<String>,
}

/// Looks for GPUs with each back end that is installed beside the executable.
pub fn survey() -> Survey {
    Survey::default()
}

pub(crate) fn load(info: &GpuInfo, _: Plan, _: &Weights) -> Result<Box<dyn Model>> {
    Err(Error::Device(format!("there is no device {}", info.name)))
}
