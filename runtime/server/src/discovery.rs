//! Lists the GPUs in the words of llama.cpp, which Ollama reads to find them.

use engine::{GpuInfo, Survey};

use crate::memory::MIB;

pub fn list_devices(is_verbose: bool) {
    let survey = engine::survey();
    if is_verbose {
        describe_system(&survey);
    }

    println!("Available devices:");
    let mut listed = 0;
    for gpu in &survey.gpus {
        // Ollama numbers GPUs by their lines, and skips those with no memory. So each one that was
        // passed over needs a line, or Ollama would start the server on the wrong GPU.
        let (back_end, number) = split_name(gpu);
        while is_verbose && listed < number {
            println!("  {back_end}{listed}: not served by this build (0 MiB, 0 MiB free)");
            listed += 1;
        }
        println!(
            "  {}: {} ({} MiB, {} MiB free)",
            gpu.name,
            gpu.description,
            gpu.total_bytes / MIB,
            gpu.free_bytes / MIB
        );
        listed += 1;
    }
    for note in &survey.notes {
        println!("{note}");
    }
}

/// Ollama starts the server without a model, and stops it on seeing `system_info`.
pub fn describe_system(survey: &Survey) {
    let mut cuda_architectures = Vec::new();
    for gpu in &survey.gpus {
        let (_, number) = split_name(gpu);
        let architecture = match compute_capability(gpu) {
            Some(capability) => {
                cuda_architectures.push((capability * 10).to_string());
                format!("compute capability {}.{}", capability / 10, capability % 10)
            }
            None => gpu.target.clone(),
        };
        let description = &gpu.description;
        let memory = gpu.total_bytes / MIB;
        eprintln!("  Device {number}: {description}, {architecture} ({memory} MiB)");
    }

    if cuda_architectures.is_empty() {
        eprintln!("system_info: CPU");
    } else {
        let list = cuda_architectures.join(",");
        eprintln!("system_info: CUDA : ARCHS = {list} | CPU");
    }
}

/// `CUDA1` is the back end `CUDA` and the number 1.
pub fn split_name(gpu: &GpuInfo) -> (&str, usize) {
    let back_end = gpu.name.trim_end_matches(|c: char| c.is_ascii_digit());
    (back_end, gpu.name[back_end.len()..].parse().unwrap_or(0))
}

/// 90 for `sm_90`.
fn compute_capability(gpu: &GpuInfo) -> Option<u32> {
    gpu.target.strip_prefix("sm_")?.parse().ok()
}
