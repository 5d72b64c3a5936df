//! The driver functions in use. Most of CUDA's and HIP's differ in name only, and HIP 6 and 7 agree
//! on all of them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::null;

use libloading::Library;

use super::library::{self, OldDriver};
use crate::gpu::driver::Address;
use crate::{Error, Result};

/// A context, stream, module, function or graph.
pub(super) type Handle = *mut c_void;

// Both vendors give these statuses the same numbers.
const SUCCESS: c_int = 0;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Vendor {
    Cuda,
    Hip,
}

impl Vendor {
    pub fn pick<T>(self, cuda: T, hip: T) -> T {
        match self {
            Self::Cuda => cuda,
            Self::Hip => hip,
        }
    }

    pub fn name(self) -> &'static str {
        self.pick("CUDA", "ROCm")
    }

    pub fn folder_name(self) -> &'static str {
        self.pick("cuda", "rocm")
    }
}

fn missing_function(name: &str) -> Error {
    Error::Device(format!("the driver lacks {name}; install a newer one"))
}

/// Declares a struct of functions that return a status. Each has its symbol, or one for CUDA and
/// one for HIP.
macro_rules! functions {
    ($table:ident {
        $($field:ident($($argument:ty),*) = $first:literal $(| $hip:literal)?;)*
    }) => {
        #[derive(Clone, Copy)]
        pub(super) struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl $table {
            fn find(library: &'static Library, vendor: Vendor) -> Result<Self> {
                Ok(Self {$(
                    $field: {
                        let names = [$first $(, $hip)?];
                        let name = vendor.pick(names[0], names[names.len() - 1]);
                        // SAFETY: the type is the function's in the vendor's header, and the
                        // library stays loaded.
                        let symbol = unsafe { library.get(name) };
                        *symbol.map_err(|_| missing_function(name))?
                    },
                )*})
            }
        }
    };
}

functions!(Common {
    init(c_uint) = "cuInit" | "hipInit";
    describe(c_int, *mut *const c_char) = "cuGetErrorString" | "hipDrvGetErrorString";

    device_count(*mut c_int) = "cuDeviceGetCount" | "hipGetDeviceCount";
    device(*mut c_int, c_int) = "cuDeviceGet" | "hipDeviceGet";
    device_name(*mut c_char, c_int, c_int) = "cuDeviceGetName" | "hipDeviceGetName";
    device_attribute(*mut c_int, c_int, c_int)
        = "cuDeviceGetAttribute" | "hipDeviceGetAttribute";

    retain_context(*mut Handle, c_int) = "cuDevicePrimaryCtxRetain" | "hipDevicePrimaryCtxRetain";
    release_context(c_int) = "cuDevicePrimaryCtxRelease_v2" | "hipDevicePrimaryCtxRelease";
    set_context(Handle) = "cuCtxSetCurrent" | "hipCtxSetCurrent";

    memory_info(*mut usize, *mut usize) = "cuMemGetInfo_v2" | "hipMemGetInfo";
    allocate(*mut Address, usize) = "cuMemAlloc_v2" | "hipMalloc";
    free(Address) = "cuMemFree_v2" | "hipFree";
    fill(Address, u8, usize) = "cuMemsetD8_v2" | "hipMemsetD8";
    copy_to_device(Address, *const c_void, usize) = "cuMemcpyHtoD_v2" | "hipMemcpyHtoD";
    allocate_host(*mut *mut c_void, usize, c_uint) = "cuMemHostAlloc" | "hipHostMalloc";
    free_host(*mut c_void) = "cuMemFreeHost" | "hipHostFree";
    host_address(*mut Address, *mut c_void, c_uint)
        = "cuMemHostGetDevicePointer_v2" | "hipHostGetDevicePointer";

    load_module(*mut Handle, *const c_void) = "cuModuleLoadData" | "hipModuleLoadData";
    unload_module(Handle) = "cuModuleUnload" | "hipModuleUnload";
    function(*mut Handle, Handle, *const c_char) = "cuModuleGetFunction" | "hipModuleGetFunction";

    create_stream(*mut Handle, c_uint) = "cuStreamCreate" | "hipStreamCreateWithFlags";
    destroy_stream(Handle) = "cuStreamDestroy_v2" | "hipStreamDestroy";
    synchronize(Handle) = "cuStreamSynchronize" | "hipStreamSynchronize";
    launch(
        Handle,                 // the function
        c_uint, c_uint, c_uint, // blocks
        c_uint, c_uint, c_uint, // threads in a block
        c_uint,                 // bytes of dynamic shared memory
        Handle,                 // the stream
        *mut *mut c_void,       // the kernel's arguments
        *mut *mut c_void        // extra options
    ) = "cuLaunchKernel" | "hipModuleLaunchKernel";
});

functions!(CudaOnly {
    launch(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void) = "cuLaunchKernelEx";
    function_attribute(*mut c_int, c_int, Handle) = "cuFuncGetAttribute";
    begin_capture(Handle, c_int) = "cuStreamBeginCapture_v2";
    end_capture(Handle, *mut Handle) = "cuStreamEndCapture";
    destroy_capture(Handle) = "cuGraphDestroy";
    instantiate(*mut Handle, Handle, u64) = "cuGraphInstantiateWithFlags";
    launch_graph(Handle, Handle) = "cuGraphLaunch";
    destroy_graph(Handle) = "cuGraphExecDestroy";
});

functions!(HipOnly {
    properties(*mut DeviceProperties, c_int) = "hipGetDevicePropertiesR0600";
});

/// `hipDeviceProp_tR0600`, of which only `gcnArchName` is read.
#[repr(C, align(8))]
pub(super) struct DeviceProperties {
    before: [u8; 1160],
    pub architecture: [u8; 256],
    after: [u8; 56],
}

impl DeviceProperties {
    pub const ZEROED: Self = Self {
        before: [0; _],
        architecture: [0; _],
        after: [0; _],
    };
}

/// `CUlaunchConfig`
#[repr(C)]
pub(super) struct LaunchConfig {
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUlaunchAttribute`, with its padding spelt out.
#[repr(C)]
pub(super) struct LaunchAttribute {
    id: u64,
    value: [u64; 8],
}

/// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`, switched on.
pub(super) static OVERLAP: LaunchAttribute = LaunchAttribute {
    id: 6,
    value: [1, 0, 0, 0, 0, 0, 0, 0],
};

#[derive(Clone, Copy)]
pub(super) struct Api {
    pub vendor: Vendor,
    pub common: Common,
    pub cuda: Option<CudaOnly>,
    pub hip: Option<HipOnly>,
    pub old_driver: Option<OldDriver>,
}

impl Api {
    /// Loads and initialises the driver. `folder` is the back end's own.
    pub fn open(vendor: Vendor, folder: &Path) -> Result<Self> {
        let library = library::load(vendor, folder)?;
        let api =
            Self::find(library, vendor).map_err(|error| match OldDriver::detect(library) {
                Some(driver) => driver.blame(error),
                None => error,
            })?;

        // SAFETY: takes only flags, which must be 0.
        let status = unsafe { (api.common.init)(0) };
        // HIP says "invalid device" here when there is none.
        if matches!(status, NO_DEVICE | INVALID_DEVICE) {
            let hint = vendor.pick("`--gpus all`", "`--device /dev/kfd --device /dev/dri`");
            return Err(Error::Device(format!(
                "the driver loaded but found no device (error {status}); a container needs {hint}"
            )));
        }
        api.check("start the driver", status)?;
        Ok(api)
    }

    fn find(library: &'static Library, vendor: Vendor) -> Result<Self> {
        let mut api = Self {
            vendor,
            common: Common::find(library, vendor)?,
            cuda: None,
            hip: None,
            old_driver: OldDriver::detect(library),
        };
        match vendor {
            Vendor::Cuda => api.cuda = Some(CudaOnly::find(library, vendor)?),
            Vendor::Hip => api.hip = Some(HipOnly::find(library, vendor)?),
        }
        Ok(api)
    }

    /// Turns a failed `status` into the error "cannot {action}".
    pub fn check(&self, action: &str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }

        let description = self.describe(status).to_string_lossy();
        let vendor = self.vendor.name();
        Err(Error::Device(format!(
            "cannot {action}: {description} ({vendor} error {status})"
        )))
    }

    fn describe(&self, status: c_int) -> &'static CStr {
        let mut text = null();
        // SAFETY: the driver stores a static string, or leaves the pointer null.
        unsafe {
            (self.common.describe)(status, &mut text);
            if text.is_null() {
                c"unknown error"
            } else {
                CStr::from_ptr(text)
            }
        }
    }
}
