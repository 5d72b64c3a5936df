//! Choosing a device, and loading the model onto it.

use anyhow::{Result, anyhow, ensure};
use engine::{Engine, GpuInfo, Options, Shape, Survey};
use gguf::Gguf;

use crate::discovery::split_name;
use crate::flags::{Flags, GpuLayers};
use crate::memory::{MIB, Need};

/// A larger batch would push its activations out of a core's cache, and delay a cancellation.
const MAX_CPU_BATCH: usize = 128;

pub struct Choice {
    /// The GPUs that the flags allow. A model goes to the first, or with none to the CPU.
    pub gpus: Vec<GpuInfo>,
    pub reason: String,
}

impl Choice {
    fn asked_for(gpus: Vec<GpuInfo>) -> Self {
        Self {
            gpus,
            reason: "it was asked for".into(),
        }
    }
}

/// Loads the model onto the device that the flags choose.
pub fn load(flags: &Flags, file: &Gguf, context: usize, sequences: usize) -> Result<Engine> {
    let shape = Shape::read(file)?;
    let Choice { gpus, reason } = choose(flags)?;
    let mut options = Options {
        gpu: gpus.into_iter().next(),
        context,
        sequences,
        batch: flags.batch(),
        threads: flags.threads(),
    };

    let Some(gpu) = &options.gpu else {
        log::info!("using the CPU: {reason}");
        Need::of(file, context, sequences)?.check_cpu()?;
        options.batch = options.batch.min(MAX_CPU_BATCH);
        let engine = Engine::load(file, &options)?;
        log_memory("CPU", &engine);
        return Ok(engine);
    };

    require_every_layer(flags, &shape)?;
    log::info!(
        "using device {} ({}) - {} MiB free: {reason}",
        gpu.name,
        gpu.description,
        gpu.free_bytes / MIB
    );
    let engine = Engine::load(file, &options)?;
    // Ollama reads this line to learn where the model is. llama.cpp counts the output as a layer.
    let layers = shape.layers + 1;
    log::info!("offloaded {layers}/{layers} layers to GPU");
    log_memory(&gpu.name, &engine);
    Ok(engine)
}

/// Finds what would stop [`load`], if nothing else were on the device.
pub fn check(flags: &Flags, file: &Gguf, context: usize, sequences: usize) -> Result<()> {
    engine::check(file)?;
    let need = Need::of(file, context, sequences)?;
    match choose(flags)?.gpus.first() {
        None => need.check_cpu(),
        Some(gpu) => {
            require_every_layer(flags, &Shape::read(file)?)?;
            need.check(&gpu.name, gpu.total_bytes.into())
        }
    }
}

fn require_every_layer(flags: &Flags, shape: &Shape) -> Result<()> {
    if let GpuLayers::Count(count) = flags.n_gpu_layers {
        ensure!(
            count >= shape.layers,
            "a model cannot be split between GPU and CPU; give -ngl all or 0, not {count}"
        );
    }
    Ok(())
}

/// In llama.cpp's words, from which the front and Ollama learn a model's size.
fn log_memory(device: &str, engine: &Engine) {
    let memory = engine.memory();
    for (kind, bytes) in [
        ("model", memory.weights),
        ("KV", memory.cache),
        ("compute", memory.scratch),
    ] {
        let size = bytes as f64 / MIB as f64;
        log::info!("memory: {device} {kind} buffer size = {size:.2} MiB");
    }
}

pub fn choose(flags: &Flags) -> Result<Choice> {
    let wants_cpu =
        flags.n_gpu_layers == GpuLayers::Count(0) || flags.device.as_deref() == Some("none");
    if wants_cpu {
        return Ok(Choice::asked_for(Vec::new()));
    }

    let survey = engine::survey();
    let why_missing = why_a_gpu_is_missing(&survey);
    let missing = |wanted: &str| {
        anyhow!(
            "{wanted} was asked for and is not available: {why_missing}\n\
             hint: -ngl 0 runs on the CPU"
        )
    };

    if let Some(name) = &flags.device {
        let mut gpus = survey.gpus.into_iter();
        let found = gpus.find(|gpu| gpu.name.eq_ignore_ascii_case(name));
        let gpu = found.ok_or_else(|| missing(&format!("device {name:?}")))?;
        return Ok(Choice::asked_for(vec![gpu]));
    }
    if let Some(index) = flags.main_gpu {
        let gpu = at_index(survey.gpus, index).ok_or_else(|| missing(&format!("GPU {index}")))?;
        return Ok(Choice::asked_for(vec![gpu]));
    }

    let gpu_is_required = flags.n_gpu_layers != GpuLayers::Auto;
    if survey.gpus.is_empty() {
        if gpu_is_required {
            return Err(missing("a GPU"));
        }
        return Ok(Choice {
            gpus: Vec::new(),
            reason: why_missing,
        });
    }

    for note in &survey.notes {
        log::info!("passing over {note}");
    }
    if gpu_is_required {
        return Ok(Choice::asked_for(survey.gpus));
    }
    Ok(Choice {
        gpus: survey.gpus,
        reason: "it is the first GPU found".into(),
    })
}

/// Counts GPUs from 0. One that was passed over keeps its place, so that `CUDA1` is always GPU 1.
fn at_index(gpus: Vec<GpuInfo>, wanted: usize) -> Option<GpuInfo> {
    let mut index = 0;
    for gpu in gpus {
        let (_, number) = split_name(&gpu);
        index = index.max(number);
        if index == wanted {
            return Some(gpu);
        }
        index += 1;
    }
    None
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
