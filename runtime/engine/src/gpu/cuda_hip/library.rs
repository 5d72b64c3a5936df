//! Finding a vendor's driver library.

use std::ffi::c_int;
use std::path::Path;

use libloading::Library;

use super::api::Vendor;
use super::kfd;
use crate::{Error, Result};

/// The CUDA version of the assembler that builds the kernels, as `cuDriverGetVersion` writes it.
const KERNELS_CUDA_VERSION: c_int = 13_000;
/// The first release of NVIDIA's driver that has that version.
const OLDEST_NVIDIA_DRIVER: u32 = 580;

/// A copy of ROCr, the library under HIP, that gives gfx1151 the larger save area.
const CORRECTED_ROCR: &str = "libhsa-runtime64-gfx1151.so.1";

/// `folder` is the back end's own.
pub(super) fn load(vendor: Vendor, folder: &Path) -> Result<&'static Library> {
    match vendor {
        Vendor::Cuda => load_cuda(),
        Vendor::Hip => load_hip(folder),
    }
}

fn load_cuda() -> Result<&'static Library> {
    // NVIDIA's container toolkit mounts the driver in folders that a bare image's loader does not
    // search.
    let mounted = [
        "/usr/lib/x86_64-linux-gnu/libcuda.so.1",
        "/usr/local/nvidia/lib64/libcuda.so.1",
    ];
    let cause = match open(Path::new("libcuda.so.1")) {
        Ok(library) => return Ok(library),
        Err(cause) => cause,
    };
    open_first(&mounted).ok_or_else(|| {
        let hint = "install NVIDIA's driver, and give a container `--gpus all`";
        cannot_load(format!("{cause}; {hint}"))
    })
}

fn load_hip(folder: &Path) -> Result<&'static Library> {
    // A HIP 7 is there only if someone supplied it. It is newer than ours, and has its own ROCr.
    if let Some(supplied) = open_first(&["libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so.7"]) {
        return Ok(supplied);
    }

    // The copy has the original's SONAME. Once it is loaded, the loader gives it to HIP and does
    // not look for the original.
    if kfd::demands_larger_save_area() {
        open(&folder.join(CORRECTED_ROCR)).map_err(cannot_load)?;
    }
    open(&folder.join("libamdhip64.so.6")).map_err(cannot_load)
}

fn open_first(paths: &[&str]) -> Option<&'static Library> {
    paths.iter().find_map(|path| open(Path::new(path)).ok())
}

/// The error is the loader's message. Drivers start threads, so a library is never unloaded.
fn open(path: &Path) -> std::result::Result<&'static Library, String> {
    // SAFETY: these are the vendors' drivers, whose initialisers ask nothing of the caller.
    match unsafe { Library::new(path) } {
        Ok(library) => {
            log::debug!("loaded {}", path.display());
            Ok(Box::leak(Box::new(library)))
        }
        Err(error) => {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            log::debug!("cannot load {}: {cause}", path.display());
            Err(cause.to_string())
        }
    }
}

fn cannot_load(cause: String) -> Error {
    Error::Device(format!("cannot load the driver: {cause}"))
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
