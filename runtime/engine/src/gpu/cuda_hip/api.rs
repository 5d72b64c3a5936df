//! The driver functions in use. CUDA's and HIP's differ in name only, except for how kernels are launched.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null;

use libloading::Library;

use crate::gpu::driver::Address;
use crate::{Error, Result};

/// A context, stream, module, function or graph.
pub(super) type Handle = *mut c_void;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Vendor {
    Cuda,
    Hip,
}

impl Vendor {
    pub fn pick<T>(self, cuda: T, hip: T) -> T {
        if self == Self::Cuda { cuda } else { hip }
    }

    pub fn name(self) -> &'static str {
        self.pick("CUDA", "ROCm")
    }

    pub fn folder_name(self) -> &'static str {
        self.pick("cuda", "rocm")
    }

    fn libraries(self, folder: &Path) -> Vec<PathBuf> {
        // NVIDIA's container toolkit mounts the driver in folders that a bare image's loader does not search.
        let cuda = ["", "/usr/lib/x86_64-linux-gnu", "/usr/local/nvidia/lib64"];
        self.pick(
            cuda.map(|from| Path::new(from).join("libcuda.so.1")).into(),
            vec![folder.join("libamdhip64.so.6")],
        )
    }
}

/// Declares a struct of functions that return a status, each with its symbol for CUDA and for HIP.
macro_rules! functions {
    ($table:ident { $($field:ident($($argument:ty),*) = $cuda:literal $(| $hip:literal)?;)* }) => {
        #[derive(Clone, Copy)]
        pub(super) struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl $table {
            fn find(library: &'static Library, vendor: Vendor) -> Result<Self> {
                Ok(Self {$(
                    $field: {
                        let names = [$cuda $(, $hip)?];
                        let name = vendor.pick(names[0], names[names.len() - 1]);
                        // SAFETY: the type is the function's in the vendor's header, and the library stays loaded.
                        let symbol = unsafe { library.get(name) };
                        *symbol.map_err(|_| Error::Device(format!("the driver lacks {name}; install a newer one")))?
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
    device_attribute(*mut c_int, c_int, c_int) = "cuDeviceGetAttribute" | "hipDeviceGetAttribute";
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
    host_address(*mut Address, *mut c_void, c_uint) = "cuMemHostGetDevicePointer_v2" | "hipHostGetDevicePointer";
    load_module(*mut Handle, *const c_void) = "cuModuleLoadData" | "hipModuleLoadData";
    unload_module(Handle) = "cuModuleUnload" | "hipModuleUnload";
    function(*mut Handle, Handle, *const c_char) = "cuModuleGetFunction" | "hipModuleGetFunction";
    create_stream(*mut Handle, c_uint) = "cuStreamCreate" | "hipStreamCreateWithFlags";
    destroy_stream(Handle) = "cuStreamDestroy_v2" | "hipStreamDestroy";
    synchronize(Handle) = "cuStreamSynchronize" | "hipStreamSynchronize";
    launch(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void)
        = "cuLaunchKernel" | "hipModuleLaunchKernel";
});

functions!(CudaOnly {
    launch(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void) = "cuLaunchKernelEx";
    begin_capture(Handle, c_int) = "cuStreamBeginCapture_v2";
    end_capture(Handle, *mut Handle) = "cuStreamEndCapture";
    destroy_capture(Handle) = "cuGraphDestroy";
    instantiate(*mut Handle, Handle, u64) = "cuGraphInstantiateWithFlags";
    launch_graph(Handle, Handle) = "cuGraphLaunch";
    destroy_graph(Handle) = "cuGraphExecDestroy";
});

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
}

impl Api {
    /// Loads and initialises the driver. `folder` is the back end's own.
    pub fn open(vendor: Vendor, folder: &Path) -> Result<Self> {
        // SAFETY: these are the vendors' drivers, whose initialisers ask nothing of the caller.
        let attempts = vendor
            .libraries(folder)
            .into_iter()
            .map(|path| unsafe { Library::new(path) });
        let library = attempts.reduce(|first, next| first.or_else(|error| next.map_err(|_| error)));
        let library = library
            .expect("each vendor has a library")
            .map_err(|error| {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                let hint = vendor.pick(
                    "; install NVIDIA's driver, and give a container `--gpus all`",
                    "",
                );
                Error::Device(format!("cannot load the driver: {cause}{hint}"))
            })?;
        // Drivers start threads of their own, so they are never unloaded.
        let library = Box::leak(Box::new(library));
        let cuda = (vendor == Vendor::Cuda)
            .then(|| CudaOnly::find(library, vendor))
            .transpose()?;
        let api = Self {
            vendor,
            common: Common::find(library, vendor)?,
            cuda,
        };
        // SAFETY: takes only flags, which must be 0.
        match unsafe { (api.common.init)(0) } {
            0 => Ok(api),
            // HIP says "invalid device" here when there is none.
            status @ (100 | 101) => {
                let hint = vendor.pick("`--gpus all`", "`--device /dev/kfd --device /dev/dri`");
                Err(Error::Device(format!(
                    "the driver loaded but found no device (error {status}); a container needs {hint}"
                )))
            }
            status => api.check("start the driver", status).map(|()| api),
        }
    }

    pub fn check(&self, action: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: the driver stores a static string, or leaves the pointer null.
        let text = unsafe {
            (self.common.describe)(status, &mut text);
            if text.is_null() {
                c"unknown error"
            } else {
                CStr::from_ptr(text)
            }
        };
        Err(Error::Device(format!(
            "cannot {action}: {} ({} error {status})",
            text.to_string_lossy(),
            self.vendor.name()
        )))
    }
}
