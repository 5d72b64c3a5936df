//! Apple GPUs. The kernels are installed as source, and compiled when a model is loaded.

use std::collections::HashMap;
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
use super::launch::{Kernel, Launch};
use super::{GpuInfo, Survey, installed, no_such_device};
use crate::{Error, Result};

// Without it, a program that has no window gets no default device.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

type Object<T> = Retained<ProtocolObject<T>>;

const NAME: &str = "MTL0";
/// Metal does not tell. This many blocks keep the largest chips busy, and cost the smallest little.
const CORES: usize = 160;

/// Apple7 is the M1. Such a GPU has 32 lanes and shares the host's memory, and Metal 3 gives buffers addresses.
fn device() -> Option<Object<dyn MTLDevice>> {
    let families = [MTLGPUFamily::Apple7, MTLGPUFamily::Metal3];
    MTLCreateSystemDefaultDevice()
        .filter(|device| families.iter().all(|&family| device.supportsFamily(family)))
}

pub(super) fn survey(survey: &mut Survey) {
    if installed("metal").is_none() {
        return;
    }
    let Some(device) = device() else {
        return survey
            .notes
            .push("Metal: found no device; an Apple Silicon GPU with Metal 3 is needed".into());
    };
    let total_bytes = device.recommendedMaxWorkingSetSize();
    let free_bytes = total_bytes.saturating_sub(device.currentAllocatedSize() as u64);
    survey.gpus.push(GpuInfo {
        name: NAME.into(),
        description: device.name().to_string(),
        total_bytes,
        free_bytes,
    });
}

fn failed(action: &str, cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("Metal cannot {action}: {cause}"))
}

pub(super) fn open(gpu: &GpuInfo) -> Result<Box<dyn Driver>> {
    let (folder, device) = installed("metal")
        .zip(device())
        .filter(|_| gpu.name == NAME)
        .ok_or_else(|| no_such_device(gpu))?;
    let path = folder.join("kernels.metal");
    let source = std::fs::read_to_string(&path)
        .map_err(|cause| failed(&format!("read {}", path.display()), cause))?;

    let options = MTLCompileOptions::new();
    options.setLanguageVersion(MTLLanguageVersion::Version3_1);
    // The kernels round by adding large constants, which fast math may reorder. Its successor needs macOS 15.
    #[allow(deprecated)]
    options.setFastMathEnabled(false);
    let library =
        device.newLibraryWithSource_options_error(&NSString::from_str(&source), Some(&options));
    let library = library.map_err(|cause| failed("compile the kernels", cause))?;

    let mut pipelines = HashMap::new();
    for kernel in Kernel::all() {
        let action = format!("prepare the kernel {}", kernel.name());
        let function = library.newFunctionWithName(&NSString::from_str(&kernel.name()));
        let function = function.ok_or_else(|| failed(&action, "it is missing"))?;
        let pipeline = device
            .newComputePipelineStateWithFunction_error(&function)
            .map_err(|e| failed(&action, e))?;
        if pipeline.threadExecutionWidth() != 32
            || pipeline.maxTotalThreadsPerThreadgroup() < 32 * kernel.warps()
        {
            return Err(failed(
                &action,
                format_args!("it needs {} groups of 32 lanes", kernel.warps()),
            ));
        }
        pipelines.insert(kernel, pipeline);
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

struct Session {
    device: Object<dyn MTLDevice>,
    queue: Object<dyn MTLCommandQueue>,
    pipelines: HashMap<Kernel, Object<dyn MTLComputePipelineState>>,
    buffers: Vec<Object<dyn MTLBuffer>>,
}

// SAFETY: buffers are tied to no thread, and only the session's owner uses them. The rest is `Send` already.
unsafe impl Send for Session {}

impl Session {
    fn encode(&self, encoder: &ProtocolObject<dyn MTLComputeCommandEncoder>, launches: &[Launch]) {
        // Kernels reach buffers by address, so Metal must be told to keep all of them resident.
        let mut resources: Vec<NonNull<ProtocolObject<dyn MTLResource>>> = self
            .buffers
            .iter()
            .map(|buffer| ProtocolObject::from_ref(&**buffer).into())
            .collect();
        let (count, usage) = (
            resources.len(),
            MTLResourceUsage::Read | MTLResourceUsage::Write,
        );
        // SAFETY: the list holds `count` buffers, which outlive the run.
        unsafe {
            encoder.useResources_count_usage(NonNull::from(&mut resources[..]).cast(), count, usage)
        };
        let size = |width: u32, height: u32| MTLSize {
            width: width as usize,
            height: height as usize,
            depth: 1,
        };
        for launch @ Launch {
            kernel,
            blocks: [x, y],
            args,
            ..
        } in launches
        {
            encoder.setComputePipelineState(&self.pipelines[kernel]);
            // SAFETY: every kernel takes one `Args`, which Metal copies, and stays inside the buffers it names.
            unsafe {
                encoder.setBytes_length_atIndex(NonNull::from(args).cast(), size_of_val(args), 0)
            };
            encoder.dispatchThreadgroups_threadsPerThreadgroup(
                size(*x, *y),
                size(launch.threads(), 1),
            );
        }
        encoder.endEncoding();
    }
}

impl Driver for Session {
    fn cores(&self) -> usize {
        CORES
    }

    /// Metal clears new buffers.
    fn map(&mut self, bytes: usize) -> Result<(Address, NonNull<u8>)> {
        let buffer = self
            .device
            .newBufferWithLength_options(bytes, MTLResourceOptions::StorageModeShared);
        let buffer = buffer.ok_or_else(|| {
            failed(
                &format!("allocate {} MiB", bytes.div_ceil(1 << 20)),
                "out of memory",
            )
        })?;
        let mapping = (buffer.gpuAddress(), buffer.contents().cast());
        self.buffers.push(buffer);
        Ok(mapping)
    }

    fn run(&mut self, launches: &[Launch], _: bool) -> Result<()> {
        autoreleasepool(|_| {
            let exhausted = || failed("start the kernels", "out of resources");
            let commands = self.queue.commandBuffer().ok_or_else(exhausted)?;
            // This kind of encoder is serial: each dispatch sees the writes of those before it.
            self.encode(
                &*commands.computeCommandEncoder().ok_or_else(exhausted)?,
                launches,
            );
            commands.commit();
            commands.waitUntilCompleted();
            commands
                .error()
                .map_or(Ok(()), |cause| Err(failed("run the kernels", cause)))
        })
    }
}
