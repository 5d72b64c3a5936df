//! Memory and launches on one CUDA or HIP device.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null_mut};

use super::api::{CudaOnly, Handle, LaunchConfig, OVERLAP};
use super::context::Context;
use crate::gpu::driver::{Address, Driver};
use crate::gpu::launch::{Kernel, Launch};
use crate::{Error, Result};

pub(super) struct Session {
    cores: usize,
    /// HIP reads the module's bytes after loading it.
    image: Vec<u8>,
    module: Handle,
    functions: HashMap<Kernel, Handle>,
    stream: Handle,
    /// Decoding has six lists of launches at most: with and without split attention, for each choice of logits.
    graphs: Vec<(Vec<Launch>, Handle)>,
    device_memory: Vec<Address>,
    host_memory: Vec<*mut c_void>,
    context: Context,
}

// SAFETY: the handles belong to the context and not to a thread, and every method enters that context first.
unsafe impl Send for Session {}

impl Session {
    /// Loads the kernels in `folder`.
    pub fn new(context: Context, folder: &Path) -> Result<Self> {
        let (cores, module, stream) = (context.cores()?, null_mut(), null_mut());
        let (image, functions, graphs, device_memory, host_memory) = Default::default();
        let mut session = Self {
            cores,
            image,
            module,
            functions,
            stream,
            graphs,
            device_memory,
            host_memory,
            context,
        };
        session.load_module(folder)?;
        let api = session.context.enter()?;
        for kernel in Kernel::all() {
            let (name, mut function) = (
                CString::new(kernel.name()).expect("no NUL in a name"),
                null_mut(),
            );
            // SAFETY: the module is loaded, and the name ends in NUL.
            let status =
                unsafe { (api.common.function)(&mut function, session.module, name.as_ptr()) };
            api.check(&format!("find the kernel {name:?}"), status)?;
            session.functions.insert(kernel, function);
        }
        // SAFETY: writes one handle. Without flags, the stream waits for earlier uploads and fills.
        api.check("create a stream", unsafe {
            (api.common.create_stream)(&mut session.stream, 0)
        })?;
        Ok(session)
    }

    /// Takes the first file that the device accepts: HIP has one for each architecture.
    fn load_module(&mut self, folder: &Path) -> Result<()> {
        let api = self.context.enter()?;
        let extension = api.vendor.pick("fatbin", "hsaco");
        let unreadable =
            |path: &Path, cause| Error::Device(format!("cannot read {}: {cause}", path.display()));
        let entries = folder
            .read_dir()
            .map_err(|cause| unreadable(folder, cause))?;
        let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
        files.retain(|path| path.extension().is_some_and(|found| found == extension));
        files.sort();
        let mut problem = format!("{} holds no .{extension} file", folder.display());
        for path in files {
            self.image = std::fs::read(&path).map_err(|cause| unreadable(&path, cause))?;
            let mut module = null_mut();
            // SAFETY: the file is part of this installation, as the executable is, and its bytes outlive the module.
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

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        let (api, mut address) = (self.context.enter()?, 0);
        // SAFETY: writes one address.
        let status = unsafe { (api.common.allocate)(&mut address, bytes) };
        api.check(
            &format!("allocate {} MiB on the GPU", bytes.div_ceil(1 << 20)),
            status,
        )?;
        self.device_memory.push(address);
        Ok(address)
    }

    fn enqueue(&self, launches: &[Launch]) -> Result<()> {
        let api = &self.context.api;
        for launch in launches {
            let (function, [x, y], threads) = (
                self.functions[&launch.kernel],
                launch.blocks,
                launch.threads(),
            );
            let mut argument: *mut c_void = (&raw const launch.args).cast_mut().cast();
            let config = LaunchConfig {
                blocks: [x, y, 1],
                threads: [threads, 1, 1],
                shared_bytes: 0,
                stream: self.stream,
                attributes: &OVERLAP,
                attribute_count: 1,
            };
            // SAFETY: every kernel takes one `Args`, which the driver copies, and stays inside the buffers it names.
            let status = unsafe {
                match api.cuda {
                    Some(cuda) if launch.overlaps => {
                        (cuda.launch)(&config, function, &mut argument, null_mut())
                    }
                    _ => (api.common.launch)(
                        function,
                        x,
                        y,
                        1,
                        threads,
                        1,
                        1,
                        0,
                        self.stream,
                        &mut argument,
                        null_mut(),
                    ),
                }
            };
            api.check("launch a kernel", status)?;
        }
        Ok(())
    }

    /// The graph of `launches`, recorded at their first use.
    fn graph(&mut self, cuda: CudaOnly, launches: &[Launch]) -> Result<Handle> {
        if let Some(&(_, graph)) = self
            .graphs
            .iter()
            .find(|(recorded, _)| recorded == launches)
        {
            return Ok(graph);
        }
        const THREAD_LOCAL_CAPTURE: i32 = 1;
        let (api, mut capture, mut graph) = (self.context.api, null_mut(), null_mut());
        // SAFETY: the stream is ours, its capture is ended on every path, and the graph does not refer to the capture.
        unsafe {
            api.check(
                "record launches",
                (cuda.begin_capture)(self.stream, THREAD_LOCAL_CAPTURE),
            )?;
            let enqueued = self.enqueue(launches);
            let ended = api.check(
                "record launches",
                (cuda.end_capture)(self.stream, &mut capture),
            );
            let built = enqueued.and(ended).and_then(|()| {
                api.check("build a graph", (cuda.instantiate)(&mut graph, capture, 0))
            });
            (cuda.destroy_capture)(capture);
            built?;
        }
        self.graphs.push((launches.to_vec(), graph));
        Ok(graph)
    }
}

impl Driver for Session {
    fn cores(&self) -> usize {
        self.cores
    }

    fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        let (address, api) = (self.allocate(bytes)?, &self.context.api);
        // SAFETY: fills exactly the new allocation.
        api.check("clear GPU memory", unsafe {
            (api.common.fill)(address, 0, bytes)
        })?;
        Ok(address)
    }

    fn upload(&mut self, words: &[u32]) -> Result<Address> {
        let bytes = size_of_val(words);
        let (address, api) = (self.allocate(bytes)?, &self.context.api);
        // SAFETY: both sides hold `bytes`, and the call is done with the source when it returns.
        api.check("copy to the GPU", unsafe {
            (api.common.copy_to_device)(address, words.as_ptr().cast(), bytes)
        })?;
        Ok(address)
    }

    fn map(&mut self, bytes: usize) -> Result<(Address, NonNull<u8>)> {
        let (api, mut host, mut address) = (self.context.enter()?, null_mut(), 0);
        // CU_MEMHOSTALLOC_DEVICEMAP, and hipHostMallocMapped with hipHostMallocCoherent
        let flags = api.vendor.pick(2, 0x4000_0002);
        // SAFETY: each call writes one pointer, and the second is given the first one's.
        unsafe {
            api.check(
                "allocate pinned memory",
                (api.common.allocate_host)(&mut host, bytes, flags),
            )?;
            self.host_memory.push(host);
            api.check(
                "map pinned memory",
                (api.common.host_address)(&mut address, host, 0),
            )?;
        }
        Ok((
            address,
            NonNull::new(host.cast()).expect("the allocation succeeded"),
        ))
    }

    fn run(&mut self, launches: &[Launch], repeated: bool) -> Result<()> {
        let api = self.context.enter()?;
        let started = match api.cuda {
            Some(cuda) if repeated => {
                let graph = self.graph(cuda, launches)?;
                // SAFETY: the graph holds the same launches as `enqueue` would make.
                api.check("launch a graph", unsafe {
                    (cuda.launch_graph)(graph, self.stream)
                })
            }
            _ => self.enqueue(launches),
        };
        // SAFETY: the stream is ours.
        started.and(api.check("run the kernels", unsafe {
            (api.common.synchronize)(self.stream)
        }))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Ok(api) = self.context.enter() else {
            return;
        };
        // SAFETY: nothing is running, and each handle was made by this session and is released once.
        unsafe {
            if let Some(cuda) = api.cuda {
                self.graphs
                    .iter()
                    .for_each(|&(_, graph)| _ = (cuda.destroy_graph)(graph));
            }
            self.device_memory
                .iter()
                .for_each(|&address| _ = (api.common.free)(address));
            self.host_memory
                .iter()
                .for_each(|&host| _ = (api.common.free_host)(host));
            if !self.stream.is_null() {
                (api.common.destroy_stream)(self.stream);
            }
            if !self.module.is_null() {
                (api.common.unload_module)(self.module);
            }
        }
    }
}
