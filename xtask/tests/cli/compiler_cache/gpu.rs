//! The cache with the compilers of GPU code.

use dunnage_testkit::cuda_project::CudaProject;

use super::Subject;
use crate::steps::PACK;
use crate::support::repository;

/// The list that a GPU compiler writes covers only one of its passes.
#[test]
fn a_header_of_either_pass_of_a_gpu_compiler_is_an_input() {
    let script = "flags='--offload-arch=gfx90a --cuda-host-only -nogpulib -nogpuinc'
        cc -x hip $flags -MD -c kernel.hip; cp kernel.o $OUT/object";
    let subject = Subject::in_c(script);
    let project = &subject.project;
    let kernel = r#"#ifdef __HIP_DEVICE_COMPILE__
        #include "device.h"
        #else
        #include "host.h"
        #endif"#;
    project.write("src/kernel.hip", kernel);
    project.write("src/host.h", "int host = 1;");
    project.write(
        "src/device.h",
        "__attribute__((device, used)) int device = 1;",
    );

    project.try_sh(PACK).expect(0, &["0 of 1"]);
    for (file, hits) in [
        ("device.h", "0 of 1"),
        ("host.h", "0 of 1"),
        ("other.c", "1 of 1"),
    ] {
        project.append(&format!("src/{file}"), "\nstatic int more;");
        project.try_sh(PACK).expect(0, &[hits]);
    }

    // What the cache adds to the command must not show in the name of the GPU code.
    let archive = format!("{PACK}; sha256sum ../out.tgz");
    let cached = project.sh(&archive);
    project.append("payloads/app.toml", "env.COMPILER_CACHE = ''\n");
    assert_eq!(project.sh(&archive), cached);
}

#[test]
fn a_patch_to_one_kernel_compiles_one_file_and_gives_the_digest_of_a_cold_build() {
    let subject = Subject::empty();
    let project = &subject.project;
    let shape = CudaProject {
        step: &subject.step,
        instances: 1,
        rounds: 4,
    };
    shape.write(&project.root());
    project.sh(&format!(
        "cp -r '{}/examples/cmake-cuda/checksums' .; dunnage lock",
        repository().display()
    ));

    let build = "VERSION=1 dunnage image --arch sm_90a,compute_120";
    project.try_sh(build).expect(0, &["0 of 4 objects"]);
    CudaProject::patch_kernel(&project.root(), 3);
    let warm = project.try_sh(build).expect(0, &["3 of 4 objects"]);

    // The targets are those of the command line, and not the preset's.
    let check = "dunnage check example/tensors:1-sm_90-sm_120";
    let report = project.json(&format!("{check} --arch sm_90a,sm_120"));
    let served = &report["gpu"]["/usr/lib/tensors"];
    assert_eq!(served["sm_90"], "native", "{report}");
    assert_eq!(served["sm_120"], "jit-only");
    project
        .try_sh(&format!("{check} --arch sm_75"))
        .expect(1, &[]);

    // A cold build in another folder, where nvcc's processes have other numbers.
    let cold = "cache = true\nenv.COMPILER_CACHE = ''\nuses =";
    project.replace("payloads/library.toml", "uses =", cold);
    let digest = warm.stdout.lines().last().unwrap();
    project.try_sh(build).expect(0, &["running", digest]);
}
