//! Choosing and listing devices.

use anyhow::{Result, bail, ensure};
use engine::{Engine, GpuInfo, Options, Shape, Survey};
use gguf::Gguf;

use crate::flags::{Flags, GpuLayers};
use crate::memory::{self, MIB};

/// A larger batch would push its activations out of a core's cache, and delay a cancellation.
const MAX_CPU_BATCH: usize = 128;

pub struct Choice {
    /// `None` is the CPU.
    pub gpu: Option<GpuInfo>,
    pub reason: String,
}

impl Choice {
    fn asked_for(gpu: Option<GpuInfo>) -> Self {
        Self {
            gpu,
            reason: "it was asked for".into(),
        }
    }
}

/// Loads the model onto the device that the flags choose.
pub fn load(flags: &Flags, file: &Gguf, context: usize) -> Result<Engine> {
    let shape = Shape::read(file)?;
    let Choice { gpu, reason } = choose(flags)?;
    let mut options = Options {
        gpu,
        context,
        batch: flags.batch(),
        threads: flags.threads(),
    };

    let Some(gpu) = &options.gpu else {
        log::info!("using the CPU: {reason}");
        memory::check_fit(file, &shape, context)?;
        options.batch = options.batch.min(MAX_CPU_BATCH);
        return Ok(Engine::load(file, &options)?);
    };

    if let GpuLayers::Count(count) = flags.n_gpu_layers {
        ensure!(
            count >= shape.layers,
            "a model cannot be split between GPU and CPU; give -ngl all or 0, not {count}"
        );
    }
    log::info!(
        "using device {} ({}) - {} MiB free: {reason}",
        gpu.name,
        gpu.description,
        gpu.free_bytes / MIB
    );
    let engine = Engine::load(file, &options)?;
    // Fronts read this line to learn where the model is. llama.cpp counts the output as a layer.
    let layers = shape.layers + 1;
    log::info!("offloaded {layers}/{layers} layers to GPU");
    Ok(engine)
}

pub fn choose(flags: &Flags) -> Result<Choice> {
    let wants_cpu =
        flags.n_gpu_layers == GpuLayers::Count(0) || flags.device.as_deref() == Some("none");
    if wants_cpu {
        return Ok(Choice::asked_for(None));
    }

    let survey = engine::survey();
    let why_missing = why_a_gpu_is_missing(&survey);
    let mut gpus = survey.gpus.into_iter();
    let required = |found: Option<GpuInfo>, wanted: &str| match found {
        Some(gpu) => Ok(Choice::asked_for(Some(gpu))),
        None => bail!(
            "{wanted} was asked for and is not available: {why_missing}\n\
             hint: -ngl 0 runs on the CPU"
        ),
    };

    if let Some(name) = &flags.device {
        let found = gpus.find(|gpu| gpu.name.eq_ignore_ascii_case(name));
        return required(found, &format!("device {name:?}"));
    }
    if let Some(index) = flags.main_gpu {
        return required(gpus.nth(index), &format!("GPU {index}"));
    }
    if flags.n_gpu_layers != GpuLayers::Auto {
        return required(gpus.next(), "a GPU");
    }

    let gpu = gpus.next();
    let reason = match gpu {
        Some(_) => "it is the first GPU found".into(),
        None => why_missing,
    };
    Ok(Choice { gpu, reason })
}

fn why_a_gpu_is_missing(survey: &Survey) -> String {
    if !survey.notes.is_empty() {
        survey.notes.join("; ")
    } else if survey.gpus.is_empty() {
        "no GPU back end is installed beside this program".into()
    } else {
        "see --list-devices".into()
    }
}

pub fn list() {
    let survey = engine::survey();
    println!("Available devices:");
    for gpu in &survey.gpus {
        println!(
            "  {}: {} ({} MiB, {} MiB free)",
            gpu.name,
            gpu.description,
            gpu.total_bytes / MIB,
            gpu.free_bytes / MIB
        );
    }
    for note in &survey.notes {
        println!("{note}");
    }
}
