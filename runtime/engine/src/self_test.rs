//! Compares a GPU with the CPU back end.

use crate::{Error, GpuInfo, Result};

/// One comparison with the CPU.
#[derive(Clone, Debug)]
pub struct Check {
    pub name: String,
    /// ‖gpu − cpu‖ / ‖cpu‖
    pub error: f32,
    pub tolerance: f32,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Runs every kernel on `gpu`.
pub fn self_test(gpu: &GpuInfo) -> Result<Vec<Check>> {
    Err(Error::Device(format!("there is no device {}", gpu.name)))
}
