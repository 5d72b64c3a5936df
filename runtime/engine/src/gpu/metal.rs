//! Apple GPUs. The kernels are installed as source, and compiled when a model is loaded.

use std::collections::HashMap;
use std::path::Path;
use std::ptr::NonNull;

use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSString;
use objc2_metal::{
    MTLBuffer, MTLCommandBuffer, MTLCommandEncoder, MTLCommandQueue, MTLCompileOptions,
    MTLComputeCommandEncoder, MTLComputePipelineState, MTLCreateSystemDefaultDevice, MTLDevice,
    MTLGPUFamily, MTLLanguageVersion, MTLLibrary, MTLResource, MTLResourceOptions,
    MTLResourceUsage, MTLSize,
};

use super::driver::{Address, Driver};
use super::launch::{CHUNK, Kernel, LANES, Launch, NULL};
use super::memory::mebibytes;
use super::{GpuInfo, Survey, installed, no_such_device};
use crate::{Error, Result, watchdog};

// Without CoreGraphics, a program that has no window gets no default device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

type Object<T> = Retained<ProtocolObject<T>>;

const NAME: &str = "MTL0";
/// Metal does not say how many cores a GPU has. This many blocks keep the largest chips busy, and
/// cost the smallest little.
const CORES: usize = 160;

/// The default GPU, if the kernels can run on it.
fn device() -> Option<Object<dyn MTLDevice>> {
    let device = MTLCreateSystemDefaultDevice()?;
    // The M1 and later, which have 32 lanes and share the host's memory.
    let is_apple_silicon = device.supportsFamily(MTLGPUFamily::Apple7);
    let has_buffer_addresses = device.supportsFamily(MTLGPUFamily::Metal3);
    (is_apple_silicon && has_buffer_addresses).then_some(device)
}

pub(super) fn survey(survey: &mut Survey) {
    if installed("metal").is_none() {
        return;
    }
    let Some(device) = device() else {
        let note = "Metal: found no device; an Apple Silicon GPU with Metal 3 is needed";
        survey.notes.push(note.into());
        return;
    };

    let total_bytes = device.recommendedMaxWorkingSetSize();
    let free_bytes = total_bytes.saturating_sub(device.currentAllocatedSize() as u64);
    survey.gpus.push(GpuInfo {
        name: NAME.into(),
        description: device.name().to_string(),
        target: "metal".into(),
        total_bytes,
        free_bytes,
        _context: None,
    });
}

fn failed(action: &str, cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("Metal cannot {action}: {cause}"))
}

pub(super) fn open(gpu: &GpuInfo) -> Result<Box<dyn Driver>> {
    if gpu.name != NAME {
        return Err(no_such_device(gpu));
    }
    let folder = installed("metal").ok_or_else(|| no_such_device(gpu))?;
    let device = device().ok_or_else(|| no_such_device(gpu))?;

    let library = compile(&device, &folder.join("kernels.metal"))?;
    let mut pipelines = HashMap::new();
    for kernel in Kernel::all() {
        pipelines.insert(kernel, pipeline(&device, &library, kernel)?);
    }

    let queue = device
        .newCommandQueue()
        .ok_or_else(|| failed("create a queue", "out of resources"))?;
    Ok(Box::new(Session {
        device,
        queue,
        pipelines,
        buffers: Vec::new(),
    }))
}

fn compile(device: &ProtocolObject<dyn MTLDevice>, path: &Path) -> Result<Object<dyn MTLLibrary>> {
    let source = std::fs::read_to_string(path)
        .map_err(|cause| failed(&format!("read {}", path.display()), cause))?;

    let options = MTLCompileOptions::new();
    options.setLanguageVersion(MTLLanguageVersion::Version3_1);
    // The kernels round by adding large constants, which fast math may reorder. The setting that
    // replaces this one needs macOS 15.
    #[allow(deprecated)]
    options.setFastMathEnabled(false);

    device
        .newLibraryWithSource_options_error(&NSString::from_str(&source), Some(&options))
        .map_err(|cause| failed("compile the kernels", cause))
}

fn pipeline(
    device: &ProtocolObject<dyn MTLDevice>,
    library: &ProtocolObject<dyn MTLLibrary>,
    kernel: Kernel,
) -> Result<Object<dyn MTLComputePipelineState>> {
    let action = format!("prepare the kernel {}", kernel.name());
    let function = library
        .newFunctionWithName(&NSString::from_str(&kernel.name()))
        .ok_or_else(|| failed(&action, "it is missing"))?;
    let pipeline = device
        .newComputePipelineStateWithFunction_error(&function)
        .map_err(|cause| failed(&action, cause))?;

    let warps = kernel.warps();
    let fits = pipeline.threadExecutionWidth() == LANES
        && pipeline.maxTotalThreadsPerThreadgroup() >= LANES * warps;
    if !fits {
        let cause = format!("it needs {warps} groups of {LANES} lanes");
        return Err(failed(&action, cause));
    }
    Ok(pipeline)
}

fn size(width: u32, height: u32) -> MTLSize {
    MTLSize {
        width: width as usize,
        height: height as usize,
        depth: 1,
    }
}

/// The multiply-adds of a launch. The position is not among the arguments, so attention is counted
/// as if the context were full.
fn work_of(launch: &Launch) -> u64 {
    let args = &launch.args;
    let token_work = match launch.kernel {
        Kernel::Vector(_) | Kernel::Experts(_) | Kernel::Matrix(..) => {
            let matrices = if args.members == NULL {
                1
            } else {
                args.used_experts
            };
            u64::from(matrices * args.rows) * u64::from(args.chunks) * CHUNK as u64
        }
        Kernel::AttendBatch(head_size) | Kernel::AttendOne(head_size) => {
            watchdog::attention_work(args.heads as usize * head_size, args.context as usize)
        }
        _ => u64::from(args.width),
    };
    token_work * u64::from(args.tokens)
}

struct Session {
    device: Object<dyn MTLDevice>,
    queue: Object<dyn MTLCommandQueue>,
    pipelines: HashMap<Kernel, Object<dyn MTLComputePipelineState>>,
    buffers: Vec<Object<dyn MTLBuffer>>,
}

// SAFETY: buffers are tied to no thread, and only the session's owner uses them. The rest is
// `Send` already.
unsafe impl Send for Session {}

impl Session {
    /// Kernels reach buffers by address, so Metal must be told to keep all of them resident.
    fn keep_resident(&self, encoder: &ProtocolObject<dyn MTLComputeCommandEncoder>) {
        let mut resources: Vec<NonNull<ProtocolObject<dyn MTLResource>>> = self
            .buffers
            .iter()
            .map(|buffer| ProtocolObject::from_ref(&**buffer).into())
            .collect();
        let count = resources.len();
        let list = NonNull::from(&mut resources[..]).cast();
        let usage = MTLResourceUsage::Read | MTLResourceUsage::Write;
        // SAFETY: the list holds `count` buffers, which outlive the run.
        unsafe { encoder.useResources_count_usage(list, count, usage) };
    }

    fn encode(&self, encoder: &ProtocolObject<dyn MTLComputeCommandEncoder>, launch: &Launch) {
        encoder.setComputePipelineState(&self.pipelines[&launch.kernel]);

        let args = NonNull::from(&launch.args).cast();
        // SAFETY: every kernel takes one `Args`, which Metal copies, and stays inside the buffers
        // that it names.
        unsafe { encoder.setBytes_length_atIndex(args, size_of_val(&launch.args), 0) };

        let [blocks_x, blocks_y] = launch.blocks;
        let blocks = size(blocks_x, blocks_y);
        let threads = size(launch.threads(), 1);
        encoder.dispatchThreadgroups_threadsPerThreadgroup(blocks, threads);
    }

    fn run_command_buffer(&self, launches: &[Launch]) -> Result<()> {
        autoreleasepool(|_| {
            let exhausted = || failed("start the kernels", "out of resources");
            let commands = self.queue.commandBuffer().ok_or_else(exhausted)?;

            // This kind of encoder is serial: each dispatch sees the writes of those before it.
            let encoder = commands.computeCommandEncoder().ok_or_else(exhausted)?;
            self.keep_resident(&encoder);
            for launch in launches {
                self.encode(&encoder, launch);
            }
            encoder.endEncoding();

            commands.commit();
            commands.waitUntilCompleted();
            match commands.error() {
                Some(cause) => Err(failed("run the kernels", cause)),
                None => Ok(()),
            }
        })
    }
}

impl Driver for Session {
    fn cores(&self) -> usize {
        CORES
    }

    /// Metal clears new buffers.
    fn map(&mut self, bytes: usize) -> Result<(Address, NonNull<u8>)> {
        let shared = MTLResourceOptions::StorageModeShared;
        let Some(buffer) = self.device.newBufferWithLength_options(bytes, shared) else {
            let action = format!("allocate {} MiB", mebibytes(bytes));
            return Err(failed(&action, "out of memory"));
        };

        let address = buffer.gpuAddress();
        let host = buffer.contents().cast();
        self.buffers.push(buffer);
        Ok((address, host))
    }

    fn run(&mut self, launches: &[Launch], _recording: Option<usize>) -> Result<()> {
        for part in watchdog::split(launches, work_of) {
            self.run_command_buffer(part)?;
        }
        Ok(())
    }
}
