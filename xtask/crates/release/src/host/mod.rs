//! Measures a machine's profile. It needs no root, and no program of a vendor's.

mod amd;
mod nvidia;

use std::path::Path;

use dunnage_inspect::{CpuLevel, Gpu, Host, Target};
use dunnage_oci::Platform;
use dunnage_remote::docker::Engine;
use dunnage_store::{Context, Result};

/// What cannot be found out is left absent.
pub fn this_machine() -> Host {
    let architecture = Platform::host().architecture;
    let mut host = Host {
        cpu_level: cpu_level(),
        page_size: Some(rustix::param::page_size() as u64),
        ..Host::default()
    };
    if cfg!(target_os = "macos") {
        host.platform = Some(format!("darwin/{architecture}"));
        host.gpus = Some(vec![Gpu::of(Target::Metal)]);
        return host;
    }

    let nvidia = nvidia::find();
    let amd = amd::gpus(Path::new(amd::NODES));
    host.gpus = nvidia
        .gpus
        .zip(amd)
        .map(|(one, other)| [one, other].concat());
    host.nvidia_driver = nvidia.driver;
    host.platform = Some(format!("linux/{architecture}"));
    host.kernel = own_kernel().parse().ok();
    host
}

/// The machine that an engine's containers run on. Of another machine, or of the virtual one of
/// Docker Desktop, an engine tells only the platform and the kernel.
pub fn of_engine(engine: &Engine) -> Result<Host> {
    let version = engine.version()?;
    let kernel = version.kernel_version.as_deref().unwrap_or_default();
    if engine.address().starts_with("unix://") && kernel == own_kernel() {
        return Ok(this_machine());
    }
    let platform = version.os.as_ref().zip(version.arch.as_ref());
    Ok(Host {
        platform: platform.map(|(os, architecture)| format!("{os}/{architecture}")),
        kernel: kernel.parse().ok(),
        ..Host::default()
    })
}

pub fn read(file: &Path) -> Result<Host> {
    let json = std::fs::read_to_string(file).or_bad_input(file.display())?;
    Host::parse(&json).map_err(|error| error.within(file.display()))
}

fn own_kernel() -> String {
    let names = rustix::system::uname();
    names.release().to_string_lossy().into_owned()
}

/// The features of each level are those of the x86-64 psABI.
#[cfg(target_arch = "x86_64")]
fn cpu_level() -> Option<CpuLevel> {
    macro_rules! has_all {
        ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
    }
    Some(
        if !has_all!("cmpxchg16b", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2") {
            CpuLevel::V1
        } else if !has_all!(
            "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe"
        ) {
            CpuLevel::V2
        } else if !has_all!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl") {
            CpuLevel::V3
        } else {
            CpuLevel::V4
        },
    )
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu_level() -> Option<CpuLevel> {
    None
}
