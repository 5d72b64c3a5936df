//! `[kernels.NAME]`: one source, compiled for each GPU with no vendor headers, then bundled as each driver wants it.

use std::fs;

use dunnage_inspect::Target;
use dunnage_store::{Context, Result, Tree, disk, path};

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder};
use crate::Package;
use dunnage_recipe::Kernels;

/// What each target's part of the step makes.
const CODE: &str = "code";

struct Compile {
    source: String,
    flags: Vec<String>,
    target: Target,
}

pub(super) fn derive(planner: &Planner, table: &Kernels, target: Target) -> Result<Derived> {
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
        target,
    };
    Ok(Derived::new(files, compile).with("target", target.to_string()))
}

impl Action for Compile {
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>> {
        let (code, between) = (
            work_folder.path("out").join(CODE),
            work_folder.path("tmp/between"),
        );
        let mut clang = work_folder.command("clang");
        match self.target {
            Target::Sm(_) => {
                clang.args([
                    "-x",
                    "cuda",
                    "--cuda-device-only",
                    "-nocudainc",
                    "-nocudalib",
                    "--cuda-feature=+ptx87",
                    "-S",
                ]);
                clang.arg(format!("--cuda-gpu-arch={}", self.target));
            }
            Target::Gfx(_) => {
                clang.args([
                    "-x",
                    "hip",
                    "--cuda-device-only",
                    "--no-gpu-bundle-output",
                    "-nogpulib",
                    "-nogpuinc",
                ]);
                clang.args([
                    "-mcode-object-version=5",
                    &format!("--offload-arch={}", self.target),
                ]);
            }
            // Linux has no Metal compiler, so the source is only gathered into one file, to be compiled on the Mac.
            Target::Metal | Target::Cpu => {
                disk::replace(&work_folder.path("tmp/metal_stdlib"), b"")?;
                clang
                    .args([
                        "-x",
                        "c++",
                        "-E",
                        "-P",
                        "-nostdinc",
                        "-D__METAL_VERSION__=310",
                        "-I",
                    ])
                    .arg(work_folder.path("tmp"));
            }
        }
        // The compilation unit's ID is a hash of its path.
        clang
            .args([
                "-fuse-cuid=none",
                "-Wno-unused-command-line-argument",
                "-std=c++17",
                "-O3",
            ])
            .args(&self.flags);
        work_folder.isolated(clang.arg(&self.source).arg("-o").arg(&between))?;
        match self.target {
            Target::Sm(_) => {
                let arch = format!("-arch={}", self.target);
                work_folder.isolated(
                    work_folder
                        .command("ptxas")
                        .args([&arch, "-O3"])
                        .arg(&between)
                        .arg("-o")
                        .arg(&code),
                )?;
            }
            Target::Gfx(_) => work_folder.deliver(&between, CODE)?,
            Target::Metal | Target::Cpu => {
                disk::replace(
                    &code,
                    &[
                        b"#include <metal_stdlib>\n".to_vec(),
                        fs::read(&between).or_failed("shader")?,
                    ]
                    .concat(),
                )?;
            }
        }
        Ok(Vec::new())
    }
}

struct Bundle {
    name: String,
    targets: Vec<Target>,
}

pub(super) fn derive_bundle(name: &str, targets: &[Target]) -> Derived {
    Derived::new(
        Tree::new(),
        Bundle {
            name: name.into(),
            targets: targets.into(),
        },
    )
}

impl Action for Bundle {
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>> {
        let (name, mut cubins) = (&self.name, Vec::new());
        for target in &self.targets {
            let code = format!("{name}.{target}/{CODE}");
            let deliver =
                |to: String| work_folder.deliver(&work_folder.path("deps").join(&code), &to);
            match target {
                Target::Sm(number) => {
                    cubins.push(format!("--image3=kind=elf,sm={number},file=../deps/{code}"))
                }
                Target::Gfx(_) => deliver(format!("rocm/{name}-{target}.hsaco"))?,
                Target::Metal | Target::Cpu => deliver(format!("metal/{name}.metal"))?,
            }
        }
        if !cubins.is_empty() {
            disk::make_folder(&work_folder.path("out/cuda"))?;
            let create = format!("--create=../out/cuda/{name}.fatbin");
            work_folder.isolated(
                work_folder
                    .command("fatbinary")
                    .args(["--64", &create])
                    .args(cubins),
            )?;
        }
        Ok(Vec::new())
    }
}
