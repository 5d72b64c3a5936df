//! Memory and launches on one CUDA or HIP device.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::{NonNull, null_mut};

use super::api::{CudaOnly, Handle, LaunchConfig, OVERLAP};
use super::context::Context;
use super::module::Module;
use crate::gpu::driver::{Address, Driver, Fill, Mapped, fill_pieces};
use crate::gpu::launch::{Kernel, Launch};
use crate::gpu::memory::mebibytes;
use crate::{Error, Result};

const CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_int = 1;
const HIP_HOST_MALLOC_MAPPED: c_uint = 2;
const HIP_HOST_MALLOC_COHERENT: c_uint = 0x4000_0000;

/// 16 MiB.
const STAGING_WORDS: usize = 4 << 20;

pub(super) struct Session {
    cores: usize,
    kernels_can_overlap: bool,
    functions: HashMap<Kernel, Handle>,
    stream: Handle,
    /// By the numbers of their recordings.
    graphs: HashMap<usize, Handle>,
    /// Pinned memory that uploads pass through, since the GPU fetches it at full speed.
    staging: Vec<Mapped<u32>>,
    device_memory: Vec<Address>,
    host_memory: Vec<*mut c_void>,
    // Fields are dropped in order, and the module needs the context.
    _module: Module,
    context: Context,
}

// SAFETY: the handles belong to the context and not to a thread, and every method enters that
// context first.
unsafe impl Send for Session {}

impl Session {
    /// Loads the kernels in `folder`.
    pub fn new(context: Context, folder: &Path) -> Result<Self> {
        let Some(module) = Module::load(&context, folder)? else {
            let folder = folder.display();
            return Err(Error::Device(format!(
                "{folder} has no kernels for this GPU"
            )));
        };
        let mut functions = HashMap::new();
        for kernel in Kernel::all() {
            functions.insert(kernel, module.function(kernel)?);
        }

        Ok(Self {
            cores: context.device.cores()?,
            kernels_can_overlap: module.can_overlap()?,
            functions,
            stream: create_stream(&context)?,
            graphs: HashMap::new(),
            staging: Vec::new(),
            device_memory: Vec::new(),
            host_memory: Vec::new(),
            _module: module,
            context,
        })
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
        let api = self.context.api();
        let function = self.functions[&launch.kernel];
        let [blocks_x, blocks_y] = launch.blocks;
        let threads = launch.threads();
        let mut argument: *mut c_void = (&raw const launch.args).cast_mut().cast();

        let status = if let Some(cuda) = api.cuda
            && self.kernels_can_overlap
            && launch.overlaps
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
    fn graph(&mut self, cuda: CudaOnly, number: usize, launches: &[Launch]) -> Result<Handle> {
        if let Some(&graph) = self.graphs.get(&number) {
            return Ok(graph);
        }

        let graph = self.record_graph(cuda, launches)?;
        self.graphs.insert(number, graph);
        Ok(graph)
    }

    /// Two buffers of at least this many words.
    fn staging(&mut self, words: usize) -> Result<[&mut [u32]; 2]> {
        if self
            .staging
            .first_mut()
            .is_none_or(|it| it.items().len() < words)
        {
            let words = words.max(STAGING_WORDS);
            self.staging = vec![Mapped::new(self, words)?, Mapped::new(self, words)?];
        }
        let [first, second] = &mut self.staging[..] else {
            unreachable!("there are two buffers")
        };
        Ok([first.items(), second.items()])
    }

    fn record_graph(&self, cuda: CudaOnly, launches: &[Launch]) -> Result<Handle> {
        let api = self.context.api();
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

fn create_stream(context: &Context) -> Result<Handle> {
    let api = context.enter()?;
    // Without flags, the stream waits for earlier uploads and fills.
    let flags = 0;
    let mut stream = null_mut();
    // SAFETY: writes one handle.
    let status = unsafe { (api.common.create_stream)(&mut stream, flags) };

    match api.check("create a stream", status) {
        Ok(()) => Ok(stream),
        // HIP says "out of memory" when Linux refuses the size of a queue's save area.
        Err(error) if context.device.target()? == "gfx1151" => Err(Error::Device(format!(
            "{error}; Linux may have refused the size of the queue's save area: \
             see \"Linux and gfx1151\" in docs/runtime.md"
        ))),
        Err(error) => Err(error),
    }
}

impl Driver for Session {
    fn cores(&self) -> usize {
        self.cores
    }

    fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        let address = self.allocate(bytes)?;
        let api = self.context.api();
        // SAFETY: fills exactly the new allocation.
        let status = unsafe { (api.common.fill)(address, 0, bytes) };
        api.check("clear GPU memory", status)?;
        Ok(address)
    }

    /// One buffer is copied while the other is filled.
    fn upload(&mut self, count: usize, piece_words: usize, fill: Fill) -> Result<Address> {
        let address = self.allocate(count * size_of::<u32>())?;
        let api = *self.context.api();
        let copy = |first: usize, words: &[u32]| {
            let to = address + (first * size_of::<u32>()) as Address;
            // SAFETY: the words fit there, and the call is done with them when it returns.
            let status = unsafe {
                (api.common.copy_to_device)(to, words.as_ptr().cast(), size_of_val(words))
            };
            api.check("copy to the GPU", status)
        };

        let step = (STAGING_WORDS / piece_words).max(1) * piece_words;
        let [mut ready, mut next] = self.staging(step)?;
        let length = |first: usize| count.saturating_sub(first).min(step);
        fill_pieces(&mut ready[..length(0)], 0, piece_words, fill);

        for first in (0..count).step_by(step) {
            let following = &mut next[..length(first + step)];
            // The copy stays on this thread, which has the context.
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| fill_pieces(following, first + step, piece_words, fill));
                copy(first, &ready[..length(first)])
            })?;
            std::mem::swap(&mut ready, &mut next);
        }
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

    fn run(&mut self, launches: &[Launch], recording: Option<usize>) -> Result<()> {
        let api = self.context.enter()?;
        let started = match api.cuda.zip(recording) {
            Some((cuda, number)) => {
                let graph = self.graph(cuda, number, launches)?;
                // SAFETY: the graph holds the same launches as `enqueue` would make.
                let status = unsafe { (cuda.launch_graph)(graph, self.stream) };
                api.check("launch a graph", status)
            }
            None => self.enqueue(launches),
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
                for &graph in self.graphs.values() {
                    (cuda.destroy_graph)(graph);
                }
            }
            for &address in &self.device_memory {
                (api.common.free)(address);
            }
            for &host in &self.host_memory {
                (api.common.free_host)(host);
            }
            (api.common.destroy_stream)(self.stream);
        }
    }
}
