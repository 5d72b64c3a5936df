//! Choosing and listing devices.

use anyhow::{Result, bail, ensure};
use engine::{Engine, GpuInfo, Options, Shape};
use gguf::Gguf;

use crate::flags::{Flags, GpuLayers};
use crate::memory;

/// More tokens than this would push a batch's activations out of a core's cache, and delay a cancellation.
const CPU_BATCH: usize = 128;

pub fn load(flags: &Flags, file: &Gguf, context: usize) -> Result<Engine> {
    let shape = Shape::read(file)?;
    let layers = shape.layers;
    let (gpu, why) = choose(flags)?;
    if let (Some(_), GpuLayers::Count(count)) = (&gpu, flags.n_gpu_layers) {
        ensure!(
            count >= layers,
            "a model cannot be split between GPU and CPU; give -ngl all or 0, not {count}"
        );
    }
    let batch = if gpu.is_some() {
        flags.batch()
    } else {
        flags.batch().min(CPU_BATCH)
    };
    let options = Options {
        gpu,
        context,
        batch,
        threads: flags.threads(),
    };
    match &options.gpu {
        Some(gpu) => {
            log::info!(
                "using device {} ({}) - {} MiB free: {why}",
                gpu.name,
                gpu.description,
                gpu.free_bytes >> 20
            )
        }
        None => log::info!("using the CPU: {why}"),
    }
    if options.gpu.is_none() {
        memory::check_fit(file, &shape, context)?;
    }
    let engine = Engine::load(file, &options)?;
    if options.gpu.is_some() {
        // Fronts read this line to learn where the model is. llama.cpp counts the output as a layer.
        log::info!("offloaded {0}/{0} layers to GPU", layers + 1);
    }
    Ok(engine)
}

/// A GPU, or `None` for the CPU, and the reason.
pub fn choose(flags: &Flags) -> Result<(Option<GpuInfo>, String)> {
    if flags.n_gpu_layers == GpuLayers::Count(0) || flags.device.as_deref() == Some("none") {
        return Ok((None, "it was asked for".into()));
    }
    let survey = engine::survey();
    let absence = match survey.notes.as_slice() {
        [] if survey.gpus.is_empty() => "no GPU back end is installed beside this program".into(),
        [] => "see --list-devices".into(),
        notes => notes.join("; "),
    };
    let mut gpus = survey.gpus.into_iter();
    let (found, wanted) = match (&flags.device, flags.main_gpu, flags.n_gpu_layers) {
        (Some(name), _, _) => (
            gpus.find(|gpu| gpu.name.eq_ignore_ascii_case(name)),
            format!("device {name:?}"),
        ),
        (_, Some(index), _) => (gpus.nth(index), format!("GPU {index}")),
        (_, _, GpuLayers::Count(_)) => (gpus.next(), "a GPU".into()),
        (_, _, GpuLayers::Auto) => {
            let found = gpus.next();
            let why = if found.is_some() {
                "it is the first GPU found".into()
            } else {
                absence
            };
            return Ok((found, why));
        }
    };
    if found.is_none() {
        bail!(
            "{wanted} was asked for and is not available: {absence}\nhint: -ngl 0 runs on the CPU"
        );
    }
    Ok((found, "it was asked for".into()))
}

pub fn list() {
    let survey = engine::survey();
    println!("Available devices:");
    for gpu in &survey.gpus {
        println!(
            "  {}: {} ({} MiB, {} MiB free)",
            gpu.name,
            gpu.description,
            gpu.total_bytes >> 20,
            gpu.free_bytes >> 20
        );
    }
    survey.notes.iter().for_each(|note| println!("{note}"));
}
