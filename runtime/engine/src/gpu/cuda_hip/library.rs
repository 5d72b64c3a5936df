//! Finding a vendor's driver library.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::api::Vendor;
use crate::{Error, Result};

/// The CUDA version of the assembler that builds the kernels, as `cuDriverGetVersion` writes it.
const KERNELS_CUDA_VERSION: c_int = 13_000;
/// The first release of NVIDIA's driver that has that version.
const OLDEST_NVIDIA_DRIVER: u32 = 580;

/// `folder` is the back end's own. Drivers start threads, so a library is never unloaded.
pub(super) fn load(vendor: Vendor, folder: &Path) -> Result<&'static Library> {
    let usual_path = vendor.pick("libcuda.so.1".into(), folder.join("libamdhip64.so.6"));
    let mut usual_failure = String::new();

    for path in search_order(vendor, &usual_path) {
        // SAFETY: these are the vendors' drivers, whose initialisers ask nothing of the caller.
        match unsafe { Library::new(&path) } {
            Ok(library) => {
                log::debug!("loaded {}", path.display());
                return Ok(Box::leak(Box::new(library)));
            }
            Err(error) => {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                log::debug!("cannot load {}: {cause}", path.display());
                if path == usual_path {
                    usual_failure = cause.to_string();
                }
            }
        }
    }

    let hint = vendor.pick(
        "; install NVIDIA's driver, and give a container `--gpus all`",
        "",
    );
    Err(Error::Device(format!(
        "cannot load the driver: {usual_failure}{hint}"
    )))
}

fn search_order(vendor: Vendor, usual_path: &Path) -> Vec<PathBuf> {
    match vendor {
        // NVIDIA's container toolkit mounts the driver in folders that a bare image's loader does
        // not search.
        Vendor::Cuda => vec![
            usual_path.into(),
            "/usr/lib/x86_64-linux-gnu/libcuda.so.1".into(),
            "/usr/local/nvidia/lib64/libcuda.so.1".into(),
        ],
        // A HIP 7 is there only if someone supplied it, and is newer than the one that is shipped.
        Vendor::Hip => vec![
            "libamdhip64.so.7".into(),
            "/opt/rocm/lib/libamdhip64.so.7".into(),
            usual_path.into(),
        ],
    }
}

/// The CUDA version of an NVIDIA driver that is older than the kernels. That alone is no error,
/// since a recipe may pin an older assembler.
#[derive(Clone, Copy)]
pub(super) struct OldDriver(c_int);

impl OldDriver {
    pub fn detect(library: &Library) -> Option<Self> {
        let version = cuda_version(library)?;
        (version < KERNELS_CUDA_VERSION).then_some(Self(version))
    }

    /// Names the driver as the cause of `error`. Its own words are such as "invalid image".
    pub fn blame(self, error: Error) -> Error {
        let found = dotted(self.0);
        let needed = dotted(KERNELS_CUDA_VERSION);
        Error::Device(format!(
            "NVIDIA's driver is too old: it has CUDA {found} and the kernels need {needed}, \
             so install driver {OLDEST_NVIDIA_DRIVER} or later on the host ({error})"
        ))
    }
}

/// `None` for HIP. This works before the driver is started.
fn cuda_version(library: &Library) -> Option<c_int> {
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;

    let mut version = 0;
    // SAFETY: the type is the function's in NVIDIA's header, and it writes one integer.
    let status = unsafe { library.get::<GetVersion>("cuDriverGetVersion").ok()?(&mut version) };
    (status == 0).then_some(version)
}

/// 12080 is 12.8.
fn dotted(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}
