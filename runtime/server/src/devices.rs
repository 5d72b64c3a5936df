//! Choosing and listing devices.

use anyhow::{Result, anyhow, ensure};
use engine::{Engine, GpuInfo, Options, Shape, Survey};
use gguf::Gguf;

use crate::flags::{Flags, GpuLayers};
use crate::memory::{self, MIB};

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
        sequences,
        context,
        batch: flags.batch(),
        threads: flags.threads(),
    };

    let Some(gpu) = &options.gpu else {
        log::info!("using the CPU: {reason}");
        memory::check_fit(file, &shape, sequences * context)?;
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
        let digits = gpu.name.trim_start_matches(char::is_alphabetic);
        index = index.max(digits.parse().ok()?);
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
