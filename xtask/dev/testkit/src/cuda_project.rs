//! A project with the shape of a tensor library's CUDA back end, and of the forks that ship one.
//!
//! Its CMake file fetches the library, and its preset names GPUs of its own. The library has C, C++,
//! small kernels, and files that only instantiate one large template, which is where the time goes.

use std::fs;
use std::path::Path;

const IMAGE: &str = "name = 'example/tensors'\npayloads = ['library']\n";

const PAYLOAD: &str = r#"host_libraries = ["libc.so.6", "libgcc_s.so.1", "libstdc++.so.6"]

[source.tensors]
path = "upstream"
patches = ["patches/*.patch"]

[command.STEP]
inputs = ["CMakeLists.txt", "CMakePresets.json"]
uses = ["tensors"]
toolchain = ["@nvcc", "cmake=4", "ninja"]
run = '''
cmake --preset cuda
cmake --build build --parallel "$JOBS"
cmake --install build --prefix "$OUT"
'''

[[files]]
step = "STEP"
to = "/usr/lib/tensors"
"#;

const FORK: &str = "cmake_minimum_required(VERSION 3.24)
project(fork C CXX CUDA)
include(FetchContent)
FetchContent_Declare(tensors GIT_REPOSITORY https://example.invalid/tensors.git GIT_TAG v1)
FetchContent_MakeAvailable(tensors)
";

const PRESETS: &str = r#"{"version": 3, "configurePresets": [{
    "name": "cuda", "generator": "Ninja", "binaryDir": "${sourceDir}/build",
    "cacheVariables": {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CUDA_ARCHITECTURES": "75-virtual"
    }
}]}"#;

const LIBRARY: &str = "file(GLOB sources *.c *.cpp cuda/*.cu cuda/instances/*.cu)
add_library(tensors SHARED ${sources})
target_include_directories(tensors PRIVATE include)
target_compile_options(tensors PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-use_fast_math -compress-mode=size>)
install(TARGETS tensors DESTINATION .)
";

const COMMON: &str = r#"#include "tensors.h"
#include <cassert>

namespace { __device__ float last_seen; }

template <int seed, int rounds> static __global__ void mix(float *values, int count) {
    assert(count > 0);
    float value = values[threadIdx.x];
#pragma unroll
    for (int round = 0; round < rounds; round++)
        value = __sinf(value + seed) * values[(round * seed + threadIdx.x) % count];
    last_seen = values[threadIdx.x] = value;
}

template <int seed, int rounds> void launch(float *values, int count) {
    mix<seed, rounds><<<1, BLOCK>>>(values, count);
}
"#;

const SCALE: &str = r#"#include "common.cuh"
static __global__ void scale(float *values) { values[threadIdx.x] *= 1; }
void launch_scale(float *values) { scale<<<1, BLOCK>>>(values); }
"#;

pub struct CudaProject<'a> {
    /// The name of its `command` step.
    pub step: &'a str,
    /// How many files instantiate the template.
    pub instances: u32,
    /// How large the template is.
    pub rounds: u32,
}

impl CudaProject<'_> {
    /// Writes all but the lock file.
    pub fn write(&self, root: &Path) {
        for (name, text) in [
            ("images/tensors.toml", IMAGE),
            ("payloads/library.toml", &PAYLOAD.replace("STEP", self.step)),
            ("CMakeLists.txt", FORK),
            ("CMakePresets.json", PRESETS),
            ("upstream/CMakeLists.txt", LIBRARY),
            ("upstream/include/tensors.h", "#define BLOCK 32\n"),
            (
                "upstream/block.c",
                "#include \"tensors.h\"\nint block(void) { return BLOCK; }\n",
            ),
            (
                "upstream/name.cpp",
                "#include <string>\nstd::string name() { return __FILE__; }\n",
            ),
            ("upstream/cuda/common.cuh", COMMON),
            ("upstream/cuda/scale.cu", SCALE),
        ] {
            write(&root.join(name), text);
        }
        for seed in 1..=self.instances {
            let rounds = self.rounds;
            let text = format!(
                "#include \"../common.cuh\"\ntemplate void launch<{seed}, {rounds}>(float *, int);\n"
            );
            write(
                &root.join(format!("upstream/cuda/instances/mix-{seed}.cu")),
                &text,
            );
        }
        Self::patch_kernel(root, 2);
    }

    /// Writes the patch that makes one small kernel multiply by `factor`.
    pub fn patch_kernel(root: &Path, factor: u32) {
        let lines: Vec<_> = SCALE.lines().collect();
        let patched = lines[1].replace("*= 1", &format!("*= {factor}"));
        let patch = format!(
            "--- a/cuda/scale.cu\n+++ b/cuda/scale.cu\n@@ -1,3 +1,3 @@\n {}\n-{}\n+{patched}\n {}\n",
            lines[0], lines[1], lines[2]
        );
        write(&root.join("patches/scale.patch"), &patch);
    }
}

fn write(file: &Path, text: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}
