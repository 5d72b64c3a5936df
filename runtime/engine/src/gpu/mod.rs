//! The GPU back end. The kernels are installed beside the executable, and the vendor's driver is
//! opened at run time.

mod attention;
mod driver;
#[cfg(test)]
mod emulator;
mod feed_forward;
mod launch;
mod memory;
mod multiply;
mod operations;
mod outputs;
mod packing;
mod prefetch;
#[cfg(test)]
mod tests;

#[cfg_attr(target_os = "macos", path = "metal.rs")]
#[cfg_attr(not(target_os = "macos"), path = "cuda_hip/mod.rs")]
mod platform;

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use gguf::Gguf;

use crate::{Engine, Error, Options, Result};
pub use launch::SHORTLIST;

#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// As llama.cpp names it: `CUDA0`, `ROCm0`, `MTL0`.
    pub name: String,
    pub description: String,
    /// The architecture as `--arch` names it: `sm_90`, `gfx1151`, `metal`.
    pub target: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// Keeps the device open, since opening it again would take tenths of a second.
    _context: Option<Arc<dyn Any + Send + Sync>>,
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
    let mut survey = Survey::default();
    platform::survey(&mut survey);
    survey
}

pub(crate) fn load(file: &Gguf, gpu: &GpuInfo, options: &Options) -> Result<Engine> {
    #[cfg(target_os = "macos")]
    let options = &crate::watchdog::limit_batch(&crate::Shape::read(file)?, options);
    Engine::load_on(file, options, |capacity, weights| {
        memory::check_fit(gpu, &capacity, weights)?;
        let driver = platform::open(gpu)?;
        operations::Gpu::new(driver, capacity)
    })
}

/// The folder of the back end `name`, if it is installed.
fn installed(name: &str) -> Option<PathBuf> {
    let executable = std::env::current_exe().ok()?;
    let folder = executable.canonicalize().ok()?.with_file_name(name);
    folder.is_dir().then_some(folder)
}

fn no_such_device(gpu: &GpuInfo) -> Error {
    Error::Device(format!(
        "there is no device {}; see --list-devices",
        gpu.name
    ))
}
