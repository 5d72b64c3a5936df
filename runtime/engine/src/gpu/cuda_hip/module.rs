//! The installed kernels, loaded on a device.

use std::ffi::{CString, c_int};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use super::api::{Api, Handle, Vendor};
use super::context::Context;
use super::device::Device;
use crate::gpu::launch::Kernel;
use crate::{Error, Result};

const CUDA_ERROR_NO_BINARY_FOR_GPU: c_int = 209;
const CU_FUNC_ATTRIBUTE_PTX_VERSION: c_int = 5;

/// Kernels for an older `sm_NN` have no instruction with which to await their predecessor.
const FIRST_SM_THAT_OVERLAPS: c_int = 90;

/// It must be dropped while its context is current.
pub(super) struct Module {
    api: Api,
    handle: Handle,
    /// HIP reads the module's bytes after loading it.
    _image: Vec<u8>,
}

/// Fails if `folder` has no kernels that the context's device and its driver can take. Damaged
/// kernels pass, so that they cause an error when they are needed, and no move to another device.
pub(super) fn check_served(context: &Context, folder: &Path) -> Result<()> {
    let api = context.api();
    let is_served = match api.vendor {
        Vendor::Hip => !files_for(&context.device, folder)?.is_empty(),
        // Only the driver knows which code in a fatbin it can run.
        Vendor::Cuda => match (Module::load(context, folder), api.old_driver) {
            (Ok(module), _) => module.is_some(),
            (Err(error), Some(driver)) => return Err(driver.blame(error)),
            (Err(_), None) => true,
        },
    };
    if is_served {
        return Ok(());
    }

    let product = context.device.product_name()?;
    let target = context.device.target()?;
    Err(Error::Device(format!(
        "this build has no kernels for the {product}, which needs a build with `--arch {target}`"
    )))
}

impl Module {
    /// `None` if `folder` has no kernels for the device.
    pub fn load(context: &Context, folder: &Path) -> Result<Option<Self>> {
        let api = context.enter()?;
        for path in files_for(&context.device, folder)? {
            let image = std::fs::read(&path).map_err(|cause| unreadable(&path, cause))?;
            let mut handle = null_mut();
            // SAFETY: the file is part of this installation, as the executable is, and its bytes
            // outlive the module.
            let status = unsafe { (api.common.load_module)(&mut handle, image.as_ptr().cast()) };

            // An old driver also says this of code that it cannot read.
            let is_for_other_gpus = api.vendor == Vendor::Cuda
                && status == CUDA_ERROR_NO_BINARY_FOR_GPU
                && api.old_driver.is_none();
            if is_for_other_gpus {
                continue;
            }
            api.check(&format!("load {}", path.display()), status)?;
            return Ok(Some(Self {
                api,
                handle,
                _image: image,
            }));
        }
        Ok(None)
    }

    pub fn function(&self, kernel: Kernel) -> Result<Handle> {
        let name = CString::new(kernel.name()).expect("no NUL in a name");
        let mut function = null_mut();
        // SAFETY: the module is loaded, and the name ends in NUL.
        let status =
            unsafe { (self.api.common.function)(&mut function, self.handle, name.as_ptr()) };
        self.api
            .check(&format!("find the kernel {name:?}"), status)?;
        Ok(function)
    }

    /// This depends on what the kernels were compiled for, which may be older than the device.
    pub fn can_overlap(&self) -> Result<bool> {
        let api = &self.api;
        let Some(cuda) = api.cuda else {
            return Ok(false);
        };

        let function = self.function(Kernel::Normalize)?;
        let mut sm = 0;
        // SAFETY: writes one integer.
        let status =
            unsafe { (cuda.function_attribute)(&mut sm, CU_FUNC_ATTRIBUTE_PTX_VERSION, function) };
        api.check("ask for the kernels' architecture", status)?;
        Ok(sm >= FIRST_SM_THAT_OVERLAPS)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and none of its kernels is running.
        unsafe { (self.api.common.unload_module)(self.handle) };
    }
}

/// The files that may hold kernels for `device`, in order of name. CUDA has one file for all
/// architectures, and HIP has one for each.
fn files_for(device: &Device, folder: &Path) -> Result<Vec<PathBuf>> {
    let ending = match device.api.vendor {
        Vendor::Cuda => ".fatbin".into(),
        Vendor::Hip => format!("-{}.hsaco", device.target()?),
    };

    let entries = folder
        .read_dir()
        .map_err(|cause| unreadable(folder, cause))?;
    let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    files.retain(|path| path.to_string_lossy().ends_with(&ending));
    files.sort();
    Ok(files)
}

fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    Error::Device(format!("cannot read {}: {cause}", path.display()))
}
