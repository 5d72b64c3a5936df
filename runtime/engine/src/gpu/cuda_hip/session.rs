//! Memory and launches on one CUDA or HIP device.

use std::collections::HashMap;
use std::ffi::{CString, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null_mut};

use super::api::{CudaOnly, Handle, LaunchConfig, OVERLAP};
use super::context::Context;
use crate::gpu::driver::{Address, Driver};
use crate::gpu::launch::{Kernel, Launch};
use crate::gpu::memory::mebibytes;
use crate::{Error, Result};

const CU_FUNC_ATTRIBUTE_PTX_VERSION: c_int = 5;
const CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_int = 1;
const HIP_HOST_MALLOC_MAPPED: c_uint = 2;
const HIP_HOST_MALLOC_COHERENT: c_uint = 0x4000_0000;

/// Kernels for an older `sm_NN` have no instruction with which to await their predecessor.
const FIRST_SM_THAT_OVERLAPS: c_int = 90;

pub(super) struct Session {
    cores: usize,
    /// HIP reads the module's bytes after loading it.
    image: Vec<u8>,
    module: Handle,
    functions: HashMap<Kernel, Handle>,
    kernels_can_overlap: bool,
    stream: Handle,
    /// Each recorded list of launches, with its graph. Decoding has six lists at most: with and
    /// without split attention, for each choice of logits.
    graphs: Vec<(Vec<Launch>, Handle)>,
    device_memory: Vec<Address>,
    host_memory: Vec<*mut c_void>,
    context: Context,
}

// SAFETY: the handles belong to the context and not to a thread, and every method enters that
// context first.
unsafe impl Send for Session {}

impl Session {
    /// Loads the kernels in `folder`.
    pub fn new(context: Context, folder: &Path) -> Result<Self> {
        // Made first, so that dropping it releases whatever was loaded before a failure.
        let mut session = Self {
            cores: context.cores()?,
            image: Vec::new(),
            module: null_mut(),
            functions: HashMap::new(),
            kernels_can_overlap: false,
            stream: null_mut(),
            graphs: Vec::new(),
            device_memory: Vec::new(),
            host_memory: Vec::new(),
            context,
        };
        session.load_module(folder)?;
        session.find_kernels()?;
        session.kernels_can_overlap = session.can_overlap()?;
        session.create_stream()?;
        Ok(session)
    }

    /// Takes the first file that the device accepts: HIP has one for each architecture.
    fn load_module(&mut self, folder: &Path) -> Result<()> {
        let api = self.context.enter()?;
        let extension = api.vendor.pick("fatbin", "hsaco");

        let mut problem = format!("{} holds no .{extension} file", folder.display());
        for path in files_with_extension(folder, extension)? {
            self.image = std::fs::read(&path).map_err(|cause| unreadable(&path, cause))?;
            let mut module = null_mut();
            // SAFETY: the file is part of this installation, as the executable is, and its bytes
            // outlive the module.
            let status =
                unsafe { (api.common.load_module)(&mut module, self.image.as_ptr().cast()) };
            match api.check(&format!("load {}", path.display()), status) {
                Ok(()) => {
                    self.module = module;
                    return Ok(());
                }
                Err(error) => problem = error.to_string(),
            }
        }
        Err(Error::Device(format!(
            "{problem}; use a build for this GPU's architecture, or run on the CPU"
        )))
    }

    fn find_kernels(&mut self) -> Result<()> {
        let api = self.context.enter()?;
        for kernel in Kernel::all() {
            let name = CString::new(kernel.name()).expect("no NUL in a name");
            let mut function = null_mut();
            // SAFETY: the module is loaded, and the name ends in NUL.
            let status =
                unsafe { (api.common.function)(&mut function, self.module, name.as_ptr()) };
            api.check(&format!("find the kernel {name:?}"), status)?;
            self.functions.insert(kernel, function);
        }
        Ok(())
    }

    /// This depends on what the kernels were compiled for, which may be older than the device.
    fn can_overlap(&self) -> Result<bool> {
        let api = self.context.enter()?;
        let Some(cuda) = api.cuda else {
            return Ok(false);
        };

        let function = self.functions[&Kernel::Normalize];
        let mut sm = 0;
        // SAFETY: writes one integer.
        let status =
            unsafe { (cuda.function_attribute)(&mut sm, CU_FUNC_ATTRIBUTE_PTX_VERSION, function) };
        api.check("ask for the kernels' architecture", status)?;
        Ok(sm >= FIRST_SM_THAT_OVERLAPS)
    }

    fn create_stream(&mut self) -> Result<()> {
        let api = self.context.enter()?;
        // Without flags, the stream waits for earlier uploads and fills.
        let flags = 0;
        // SAFETY: writes one handle.
        let status = unsafe { (api.common.create_stream)(&mut self.stream, flags) };
        api.check("create a stream", status)
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        let api = self.context.enter()?;
        let mut address = 0;
        // SAFETY: writes one address.
        let status = unsafe { (api.common.allocate)(&mut address, bytes) };
        let action = format!("allocate {} MiB on the GPU", mebibytes(bytes));
        api.check(&action, status)?;

        self.device_memory.push(address);
        Ok(address)
    }

    fn enqueue(&self, launches: &[Launch]) -> Result<()> {
        for launch in launches {
            self.enqueue_one(launch)?;
        }
        Ok(())
    }

    fn enqueue_one(&self, launch: &Launch) -> Result<()> {
        let api = &self.context.api;
        let function = self.functions[&launch.kernel];
        let [blocks_x, blocks_y] = launch.blocks;
        let threads = launch.threads();
        let mut argument: *mut c_void = (&raw const launch.args).cast_mut().cast();

        let status = if let Some(cuda) = api.cuda
            && launch.overlaps
            && self.kernels_can_overlap
        {
            let config = LaunchConfig {
                blocks: [blocks_x, blocks_y, 1],
                threads: [threads, 1, 1],
                shared_bytes: 0,
                stream: self.stream,
                attributes: &OVERLAP,
                attribute_count: 1,
            };
            // SAFETY: every kernel takes one `Args`, which the driver copies, and stays inside the
            // buffers that it names.
            unsafe { (cuda.launch)(&config, function, &mut argument, null_mut()) }
        } else {
            // SAFETY: as above.
            unsafe {
                (api.common.launch)(
                    function,
                    blocks_x,
                    blocks_y,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    self.stream,
                    &mut argument,
                    null_mut(),
                )
            }
        };
        api.check("launch a kernel", status)
    }

    /// The graph of `launches`, recorded at their first use.
    fn graph(&mut self, cuda: CudaOnly, launches: &[Launch]) -> Result<Handle> {
        for (recorded, graph) in &self.graphs {
            if recorded == launches {
                return Ok(*graph);
            }
        }

        let graph = self.record_graph(cuda, launches)?;
        self.graphs.push((launches.to_vec(), graph));
        Ok(graph)
    }

    fn record_graph(&self, cuda: CudaOnly, launches: &[Launch]) -> Result<Handle> {
        let api = &self.context.api;
        // SAFETY: the stream is ours.
        let status =
            unsafe { (cuda.begin_capture)(self.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) };
        api.check("record launches", status)?;

        // The capture must be ended and destroyed even after an error, so errors wait until then.
        let enqueued = self.enqueue(launches);
        let mut capture = null_mut();
        // SAFETY: the stream is being captured, and the call writes one handle.
        let status = unsafe { (cuda.end_capture)(self.stream, &mut capture) };
        let captured = enqueued.and(api.check("record launches", status));

        let graph = captured.and_then(|()| {
            let mut graph = null_mut();
            // SAFETY: the capture is complete, and the call writes one handle.
            let status = unsafe { (cuda.instantiate)(&mut graph, capture, 0) };
            api.check("build a graph", status)?;
            Ok(graph)
        });
        // SAFETY: the graph does not refer to the capture.
        unsafe { (cuda.destroy_capture)(capture) };
        graph
    }
}

fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    Error::Device(format!("cannot read {}: {cause}", path.display()))
}

/// In order of name.
fn files_with_extension(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = folder
        .read_dir()
        .map_err(|cause| unreadable(folder, cause))?;
    let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    files.retain(|path| path.extension().is_some_and(|found| found == extension));
    files.sort();
    Ok(files)
}

impl Driver for Session {
    fn cores(&self) -> usize {
        self.cores
    }

    fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        let address = self.allocate(bytes)?;
        let api = &self.context.api;
        // SAFETY: fills exactly the new allocation.
        let status = unsafe { (api.common.fill)(address, 0, bytes) };
        api.check("clear GPU memory", status)?;
        Ok(address)
    }

    fn upload(&mut self, words: &[u32]) -> Result<Address> {
        let bytes = size_of_val(words);
        let address = self.allocate(bytes)?;
        let api = &self.context.api;
        // SAFETY: both sides hold `bytes`, and the call is done with the source when it returns.
        let status = unsafe { (api.common.copy_to_device)(address, words.as_ptr().cast(), bytes) };
        api.check("copy to the GPU", status)?;
        Ok(address)
    }

    fn map(&mut self, bytes: usize) -> Result<(Address, NonNull<u8>)> {
        let api = self.context.enter()?;
        let flags = api.vendor.pick(
            CU_MEMHOSTALLOC_DEVICEMAP,
            HIP_HOST_MALLOC_MAPPED | HIP_HOST_MALLOC_COHERENT,
        );

        let mut host = null_mut();
        // SAFETY: writes one pointer.
        let status = unsafe { (api.common.allocate_host)(&mut host, bytes, flags) };
        api.check("allocate pinned memory", status)?;
        self.host_memory.push(host);

        let mut address = 0;
        // SAFETY: `host` is pinned memory, and the call writes one address.
        let status = unsafe { (api.common.host_address)(&mut address, host, 0) };
        api.check("map pinned memory", status)?;

        let host = NonNull::new(host.cast()).expect("the allocation succeeded");
        Ok((address, host))
    }

    fn run(&mut self, launches: &[Launch], repeated: bool) -> Result<()> {
        let api = self.context.enter()?;
        let started = match api.cuda {
            Some(cuda) if repeated => {
                let graph = self.graph(cuda, launches)?;
                // SAFETY: the graph holds the same launches as `enqueue` would make.
                let status = unsafe { (cuda.launch_graph)(graph, self.stream) };
                api.check("launch a graph", status)
            }
            _ => self.enqueue(launches),
        };

        // Some kernels may be running even if a later launch failed, so always wait.
        // SAFETY: the stream is ours.
        let status = unsafe { (api.common.synchronize)(self.stream) };
        started?;
        api.check("run the kernels", status)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Ok(api) = self.context.enter() else {
            return;
        };
        // SAFETY: nothing is running, and each handle was made by this session and is released
        // once.
        unsafe {
            if let Some(cuda) = api.cuda {
                for &(_, graph) in &self.graphs {
                    (cuda.destroy_graph)(graph);
                }
            }
            for &address in &self.device_memory {
                (api.common.free)(address);
            }
            for &host in &self.host_memory {
                (api.common.free_host)(host);
            }
            if !self.stream.is_null() {
                (api.common.destroy_stream)(self.stream);
            }
            if !self.module.is_null() {
                (api.common.unload_module)(self.module);
            }
        }
    }
}
