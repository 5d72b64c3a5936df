//! A native build's life, beside plain CMake and Ninja with the same compilers: a cold build, a patch
//! to one kernel, and that patch on another machine.

use std::fs;
use std::path::{Path, PathBuf};

use dunnage_testkit::cuda_project::CudaProject;

use crate::timing::{Bench, Measurement, start_registry};

pub const NAME: &str = "cuda";
pub const PEER: &str = "CMake and Ninja, cold";

const PROJECT: CudaProject = CudaProject {
    step: "library",
    instances: 64,
    rounds: 1000,
};

/// The peer takes its compilers from dunnage's store, with the flags that aim them at their sysroot.
const FUNCTIONS: &str = r#"
ours() { dunnage image --arch "$ARCH" "$@"; }
forget_builds() { (cd "$DUNNAGE_CACHE/v1"; rm -rf memo/step memo/image memo/layer work/objects.*); }
plain() {
    tools=$(dirname "$DUNNAGE_CACHE"/v1/work/tools-*/nvvm)
    triple=x86_64-conda-linux-gnu
    flags="--no-default-config --target=$triple --sysroot=$tools/$triple/sysroot --gcc-toolchain=$tools"
    flags="$flags -fuse-ld=lld -L$tools/lib -Qunused-arguments"
    printf '#!/bin/sh\nexec %s "$@"\n' "$tools/bin/clang-21 $flags" > cc
    printf '#!/bin/sh\nexec %s "$@"\n' "$tools/bin/clang-21 $flags --driver-mode=g++" > c++
    chmod +x cc c++
    export PATH="$tools/bin:$PATH" CC="$PWD/cc" CXX="$PWD/c++" NVCC_CCBIN="$PWD/c++"
    export CUDAFLAGS=-allow-unsupported-compiler
    cmake --preset cuda -DCMAKE_CUDA_ARCHITECTURES=90-real -DFETCHCONTENT_SOURCE_DIR_TENSORS="$PWD/upstream"
    cmake --build build --parallel "$(nproc)"
}
"#;

pub struct Row {
    pub job: &'static str,
    pub goal: &'static str,
    pub ours: Measurement,
    pub peer: Measurement,
}

/// `pins` is a lock file's folder that has CMake and Ninja. Each job runs once, from what the last
/// one left.
pub fn compare(folder: &Path, binaries: PathBuf, pins: &Path) -> [Row; 3] {
    let bench = Bench {
        folder: folder.join(NAME),
        binaries,
        arch: "sm_90",
    };
    let registry = start_registry();
    let run = |script: &str| bench.run(&format!("{FUNCTIONS}\n{script}"), &registry, 0);

    // A build of the smallest such project fetches and unpacks the toolchain.
    let _ = fs::remove_dir_all(bench.folder.join("upstream"));
    let smallest = CudaProject {
        instances: 0,
        ..PROJECT
    };
    smallest.write(&bench.folder);
    let pins = pins.display();
    run(&format!(
        "cp -r '{pins}' .; dunnage lock; ours; forget_builds; rm -rf build"
    ));
    PROJECT.write(&bench.folder);

    let peer = run("plain");
    let cold = run("ours --cache-to docker://$REGISTRY/cache");
    CudaProject::patch_kernel(&bench.folder, 3);
    let patched = run("ours > patched");
    run("forget_builds");
    let elsewhere = run("ours --cache-from docker://$REGISTRY/cache > elsewhere");
    run(r#"[ "$(tail -1 patched)" = "$(tail -1 elsewhere)" ]"#);

    let jobs = [
        ("cold, and fill a shared cache", "0.95×", cold),
        ("a patch to one kernel", "20×", patched),
        ("that patch, with only `--cache-from`", "10×", elsewhere),
    ];
    jobs.map(|(job, goal, ours)| Row {
        job,
        goal,
        ours,
        peer,
    })
}
