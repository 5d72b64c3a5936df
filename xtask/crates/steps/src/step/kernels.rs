//! `[kernels.NAME]`. One step for each GPU compiles the source with no vendor headers. Another step
//! then bundles the results as each driver wants them.

use std::fs;
use std::process::Command;

use dunnage_inspect::{Arch, Target};
use dunnage_recipe::KernelsTable;
use dunnage_store::{Context, Result, Tree, bad_input, disk, path};

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder};
use crate::Package;

/// The one file that the step for a GPU makes.
const CODE: &str = "code";
const CLANG_OUTPUT: &str = "tmp/between";

/// CUDA 13 dropped the GPUs before Turing.
const OLDEST_SM: u32 = 75;
/// The targets that clang can write PTX 8.7 for. ptxas compiles that PTX for any later GPU too.
const PTX_TARGETS: [u32; 8] = [OLDEST_SM, 80, 86, 87, 89, 90, 100, 120];

struct Compile {
    source: String,
    flags: Vec<String>,
    arch: Arch,
}

pub(super) fn derive(planner: &Planner, table: &KernelsTable, arch: Arch) -> Result<Derived> {
    // Refuse an old GPU before any step runs.
    if let Target::Sm(number) = arch.target {
        ptx_target(number, arch)?;
    }

    let source = path::normalize(&table.source)?;
    let files = planner.files.select_all(&[
        source.clone(),
        path::parent(&source).into(),
        "!**/*.md".into(),
        "!**/.*".into(),
    ])?;
    let compile = Compile {
        source: format!(".{source}"),
        flags: table.flags.clone(),
        arch,
    };
    Ok(Derived::new(files, compile).with_setting("target", arch.to_string()))
}

/// The name of the step that compiles for `arch`. A colon would split its folder in `PATH`.
pub(super) fn step_name(name: &str, arch: Arch) -> String {
    format!("{name}.{arch}").replace(':', "_")
}

impl Action for Compile {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        match self.arch.target {
            Target::Sm(number) => self.compile_for_nvidia(work, number)?,
            Target::Gfx(_) => self.compile_for_amd(work)?,
            Target::Metal | Target::Cpu => self.preprocess_for_metal(work)?,
        }
        Ok(Vec::new())
    }
}

/// The newest PTX target whose instructions the GPU `sm_{number}` has, such as `sm_90a`.
fn ptx_target(number: u32, arch: Arch) -> Result<String> {
    let newest = PTX_TARGETS.into_iter().rfind(|&known| known <= number);
    let newest = newest.ok_or_else(|| {
        bad_input!("kernels cannot be compiled for sm_{number}, which CUDA 13 does not support")
            .hint(format!("the oldest NVIDIA target is sm_{OLDEST_SM}"))
    })?;

    let is_exact = newest == number && arch.suffix != Some('f');
    if arch.is_ptx && !is_exact {
        let error = bad_input!("kernels cannot be compiled to PTX for {arch}");
        return Err(error.hint(format!("compute_{newest} runs there too")));
    }
    let suffix = String::from_iter(arch.suffix.filter(|_| is_exact));
    Ok(format!("sm_{newest}{suffix}"))
}

impl Compile {
    fn compile_for_nvidia(&self, work: &WorkFolder, number: u32) -> Result<()> {
        let mut clang = work.command("clang");
        clang
            .args(["-x", "cuda", "--cuda-device-only"])
            .args(["-nocudainc", "-nocudalib", "--cuda-feature=+ptx87", "-S"])
            .arg(format!(
                "--cuda-gpu-arch={}",
                ptx_target(number, self.arch)?
            ));
        self.run_clang(work, clang)?;
        if self.arch.is_ptx {
            return work.deliver(&work.path(CLANG_OUTPUT), CODE);
        }

        let mut ptxas = work.command("ptxas");
        ptxas.arg(format!("-arch={}", self.arch)).arg("-O3");
        ptxas.arg(work.path(CLANG_OUTPUT));
        ptxas.arg("-o").arg(work.path("out").join(CODE));
        work.run_in_sandbox(&ptxas)
    }

    fn compile_for_amd(&self, work: &WorkFolder) -> Result<()> {
        let mut clang = work.command("clang");
        clang
            .args(["-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output"])
            .args(["-nogpulib", "-nogpuinc", "-mcode-object-version=5"])
            .arg(format!("--offload-arch={}", self.arch));
        self.run_clang(work, clang)?;
        work.deliver(&work.path(CLANG_OUTPUT), CODE)
    }

    /// Linux has no Metal compiler, so the source is gathered into one file for the Mac to compile.
    fn preprocess_for_metal(&self, work: &WorkFolder) -> Result<()> {
        disk::replace(&work.path("tmp/metal_stdlib"), b"")?;
        let mut clang = work.command("clang");
        clang
            .args(["-x", "c++", "-E", "-P", "-nostdinc"])
            .args(["-D__METAL_VERSION__=310", "-I"])
            .arg(work.path("tmp"));
        self.run_clang(work, clang)?;

        let mut shader = b"#include <metal_stdlib>\n".to_vec();
        shader.extend(fs::read(work.path(CLANG_OUTPUT)).or_failed("shader")?);
        disk::replace(&work.path("out").join(CODE), &shader)
    }

    /// Adds the arguments that every target has, and runs the compiler.
    fn run_clang(&self, work: &WorkFolder, mut clang: Command) -> Result<()> {
        // The compilation unit's ID would be a hash of its path.
        clang.arg("-fuse-cuid=none");
        clang.args(["-Wno-unused-command-line-argument", "-std=c++17", "-O3"]);
        clang.args(&self.flags).arg(&self.source);
        clang.arg("-o").arg(work.path(CLANG_OUTPUT));
        work.run_in_sandbox(&clang)
    }
}

struct Bundle {
    name: String,
    arches: Vec<Arch>,
}

pub(super) fn derive_bundle(name: &str, arches: &[Arch]) -> Derived {
    let bundle = Bundle {
        name: name.into(),
        arches: arches.into(),
    };
    Derived::new(Tree::new(), bundle)
}

impl Bundle {
    /// Features are in a file's name only where they tell two files apart, as in `gfx90a-xnack+`.
    fn amd_name(&self, arch: Arch) -> String {
        let for_same_gpu = self.arches.iter().filter(|it| it.target == arch.target);
        match for_same_gpu.count() {
            1 => arch.target.to_string(),
            _ => arch.to_string().replace(':', "-"),
        }
    }
}

impl Action for Bundle {
    /// It takes less time than sending its files would.
    fn runs_on_builder(&self) -> bool {
        false
    }

    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        let name = &self.name;
        let mut cubins = Vec::new();
        for &arch in &self.arches {
            let code = format!("deps/{}/{CODE}", step_name(name, arch));
            match arch.target {
                Target::Sm(_) => {
                    let kind = if arch.is_ptx { "ptx" } else { "elf" };
                    let number = arch.nvidia_number().unwrap_or_default();
                    cubins.push(format!("--image3=kind={kind},sm={number},file=../{code}"));
                }
                Target::Gfx(_) => {
                    let file = format!("rocm/{name}-{}.hsaco", self.amd_name(arch));
                    work.deliver(&work.path(&code), &file)?;
                }
                Target::Metal | Target::Cpu => {
                    work.deliver(&work.path(&code), &format!("metal/{name}.metal"))?;
                }
            }
        }

        if !cubins.is_empty() {
            disk::make_folder(&work.path("out/cuda"))?;
            let mut fatbinary = work.command("fatbinary");
            fatbinary
                .arg("--64")
                .arg(format!("--create=../out/cuda/{name}.fatbin"))
                .args(cubins);
            work.run_in_sandbox(&fatbinary)?;
        }
        Ok(Vec::new())
    }
}
