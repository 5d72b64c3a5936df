//! NVIDIA's GPUs, from the management library that comes with the driver. The kernel does not
//! publish a GPU's compute capability.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::{fs, ptr};

use dunnage_inspect::{Gpu, Release, Target};
use dunnage_store::progress;
use libloading::Library;

const LIBRARY: &str = "libnvidia-ml.so.1";
const MODULE_VERSION: &str = "/sys/module/nvidia/version";

/// `NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE`.
const VERSION_SIZE: usize = 80;

/// In the order of `nvmlBrandType_t`, and as `NVIDIA_REQUIRE_CUDA` spells them.
const BRANDS: [&str; 17] = [
    "unknown",
    "quadro",
    "tesla",
    "nvs",
    "grid",
    "geforce",
    "titan",
    "vapps",
    "vpc",
    "vcs",
    "vws",
    "cloudgaming",
    "quadrortx",
    "nvidiartx",
    "nvidia",
    "geforcertx",
    "titanrtx",
];

type Device = *mut c_void;

pub struct Found {
    pub driver: Option<Release>,
    /// `None` if there is a driver, and it cannot be asked.
    pub gpus: Option<Vec<Gpu>>,
}

pub fn find() -> Found {
    if let Some(found) = Nvml::start().and_then(|nvml| nvml.ask()) {
        return found;
    }
    let Ok(version) = fs::read_to_string(MODULE_VERSION) else {
        return Found {
            driver: None,
            gpus: Some(Vec::new()),
        };
    };
    progress::note(format!(
        "note: the GPUs are unknown: NVIDIA's driver is loaded, but {LIBRARY} does not answer"
    ));
    Found {
        driver: version.parse().ok(),
        gpus: None,
    }
}

/// Calls a function of `nvml.h`, given with the type of each argument. It is `None` on an error.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: each use gives the types of `nvml.h`, and pointers to room of the stated size.
        let status = unsafe {
            let found = $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name));
            found.ok().map(|function| function($($argument),*))
        };
        status.filter(|status| *status == 0)
    }};
}

struct Nvml(Library);

impl Nvml {
    fn start() -> Option<Self> {
        // SAFETY: the driver's library has no initialiser that asks anything of its caller.
        let library = unsafe { Library::new(LIBRARY) }.ok()?;
        call!(library, nvmlInit_v2())?;
        Some(Self(library))
    }

    fn ask(&self) -> Option<Found> {
        let mut count = 0;
        call!(self.0, nvmlDeviceGetCount_v2(&mut count => *mut c_uint))?;
        Some(Found {
            driver: self.driver(),
            gpus: (0..count).map(|index| self.gpu(index)).collect(),
        })
    }

    fn driver(&self) -> Option<Release> {
        let mut text = [0u8; VERSION_SIZE];
        call!(self.0, nvmlSystemGetDriverVersion(
            text.as_mut_ptr().cast() => *mut c_char,
            VERSION_SIZE as c_uint => c_uint
        ))?;
        let text = CStr::from_bytes_until_nul(&text).ok()?;
        text.to_str().ok()?.parse().ok()
    }

    fn gpu(&self, index: c_uint) -> Option<Gpu> {
        let mut device = ptr::null_mut();
        call!(self.0, nvmlDeviceGetHandleByIndex_v2(index => c_uint, &mut device => *mut Device))?;

        let mut major = 0;
        let mut minor = 0;
        call!(self.0, nvmlDeviceGetCudaComputeCapability(
            device => Device,
            &mut major => *mut c_int,
            &mut minor => *mut c_int
        ))?;
        let arch = Target::Sm(u32::try_from(major * 10 + minor).ok()?);

        let mut brand = 0;
        let told = call!(self.0, nvmlDeviceGetBrand(device => Device, &mut brand => *mut c_uint));
        let brand = told.and_then(|_| BRANDS.get(brand as usize));
        Some(Gpu {
            brand: brand.map(ToString::to_string),
            ..Gpu::of(arch)
        })
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        call!(self.0, nvmlShutdown());
    }
}
