//! Compilers that have no wrapper, as ROCm's have none. The toolchain's own stand in for them.

use super::Subject;
use crate::steps::{BUILD, PACK};
use crate::support::{EMPTY_KERNEL, Project, repository};

/// All that `cc` gives clang, but for the mapping of paths.
const HOST_FLAGS: &str = "--no-default-config --target=x86_64-conda-linux-gnu -fuse-ld=lld -w \
    --sysroot=$TOOLCHAIN/x86_64-conda-linux-gnu/sysroot --gcc-toolchain=$TOOLCHAIN";

const LIBRARIES: &str = "cmake_minimum_required(VERSION 3.24)
    project(app C)
    add_library(inner SHARED other.c)
    add_library(outer SHARED other.c)
    target_link_libraries(outer PRIVATE inner)
    install(TARGETS outer DESTINATION .)";

/// Builds `script` in two folders, and once more with what the first build shared. Expects the same
/// bytes each time, and `hits` in the last.
fn expect_same_in_another_folder(script: &str, hits: &str) {
    let subject = Subject::empty();
    let elsewhere = Project::with_toolchains();
    for project in [&subject.project, &elsewhere] {
        subject.write_c(project, script);
        // With `cache = true`, each project's step runs in a folder of its own.
        let keys = "cache = true\ntoolchain = ['@nvcc', 'cmake=4', 'ninja']\n";
        project.append("payloads/app.toml", keys);
        project.replace(
            "payloads/app.toml",
            "'libc.so.6'",
            "'libc.so.6', 'libinner.so'",
        );
        project.write("src/CMakeLists.txt", LIBRARIES);
        project.write("src/kernel.cu", EMPTY_KERNEL);
        project.write("src/kernel.hip", "const char *file = __FILE__;");
        let pins = repository().join("examples/cmake-cuda/checksums");
        project.sh(&format!("cp -r '{}' .; dunnage lock", pins.display()));
    }

    let shared = format!("oci:{}", elsewhere.outside("shared").display());
    let digest = |project: &Project, nonce: &str, options: &str| {
        project.write("src/nonce", nonce);
        let script = format!("{PACK} {options}; tar -xzOf ../out.tgz app | sha256sum");
        project.try_sh(&script).expect(0, &["running"])
    };
    let first = digest(&subject.project, "1", &format!("--cache-to {shared}"));
    assert_eq!(digest(&elsewhere, "2", "").stdout, first.stdout);

    elsewhere.sh(&format!("rm -r {}", subject.objects()));
    let fetched = digest(&elsewhere, "3", &format!("--cache-from {shared}"));
    assert_eq!(fetched.expect(0, &[hits]).stdout, first.stdout);
}

#[test]
fn what_cmake_builds_with_its_own_clang_is_the_same_in_another_folder() {
    let script = format!(
        r#"cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Debug \
            -DCMAKE_C_COMPILER="$TOOLCHAIN/bin/clang-21" -DCMAKE_C_FLAGS="{HOST_FLAGS}"
        cmake --build build
        cmake --install build --prefix "$OUT""#
    );
    expect_same_in_another_folder(&script, "2 of 2");
}

#[test]
fn hip_code_is_the_same_in_another_folder() {
    let script = r#"$COMPILER_LAUNCHER "$TOOLCHAIN/bin/clang-21" --no-default-config -g -MD \
            --offload-arch=gfx90a --cuda-host-only -nogpulib -nogpuinc -c "$PWD/kernel.hip"
        nm kernel.o | grep -q __hip_cuid_; sha256sum kernel.o > $OUT/digest"#;
    expect_same_in_another_folder(script, "1 of 1");
}

#[test]
fn what_another_nvcc_makes_is_the_same_in_another_folder() {
    let script = r#"$COMPILER_LAUNCHER "$TOOLCHAIN/bin/nvcc" -ccbin c++ -allow-unsupported-compiler \
            -arch=sm_90 -g -c "$PWD/kernel.cu"
        sha256sum kernel.o > $OUT/digest"#;
    expect_same_in_another_folder(script, "1 of 1");
}

#[test]
fn the_launcher_is_there_when_the_cache_is_not() {
    let script =
        "$COMPILER_LAUNCHER $TOOLCHAIN/bin/clang-21 -g -c other.c; sha256sum *.o > $OUT/sum";
    let subject = Subject::in_c(script);
    let repro = format!("{BUILD} --repro");
    subject.project.try_sh(&repro).expect(0, &["0 of 1"]);

    let off = "env.COMPILER_LAUNCHER = ''\n";
    subject.project.append("payloads/app.toml", off);
    subject.project.try_sh(&repro).expect(1, &["app/sum"]);
}
