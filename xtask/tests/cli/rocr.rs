//! The two ROCrs that this repository's image ships, against what Linux demands of a queue.

use crate::repository::checkout;
use crate::support::Project;

const PAGE: u32 = 4096;

const HIP: &str = "lib/ollama/rocm/libamdhip64.so.6";
const CORRECTED_ROCR: &str = "lib/ollama/rocm/libhsa-runtime64-gfx1151.so.1";

/// The image without its programs, which take long to compile.
const RECIPE: &str = r#"
name = "example/hip"
payloads = ["glibc", "hip", "kernels"]
install_root = "/usr"
install_omits = ["/lib64"]
"#;

/// The sizes of a queue's control stack and save area on gfx11 and gfx12, as
/// `kfd_queue_ctx_save_restore_size` has them. The kernel refuses another control stack or a
/// smaller area. Before 6.17.9 it also refused a larger area.
fn demanded_sizes(compute_units: u32, vector_register_bytes: u32) -> String {
    const HEADER_BYTES: u32 = 40 + 8;
    const WAVES_PER_UNIT: u32 = 32;
    const STACK_BYTES_PER_WAVE: u32 = 12;
    // Scalar registers, shared memory and hardware registers.
    const OTHER_BYTES_PER_UNIT: u32 = 0x4000 + 0x10000 + 0x1000;

    let waves = compute_units * WAVES_PER_UNIT;
    let stack = (HEADER_BYTES + waves * STACK_BYTES_PER_WAVE).next_multiple_of(PAGE);
    let data = compute_units * (vector_register_bytes + OTHER_BYTES_PER_UNIT);
    format!("{stack} {}", stack + data.next_multiple_of(PAGE))
}

#[test]
fn queues_have_the_save_area_that_linux_demands() {
    let project = checkout(Project::with_toolchains());
    project.write("images/ollama.toml", RECIPE);
    project.write("queue.c", include_str!("rocr_queue.c"));
    project.sh("dunnage payload --arch gfx1151 --out hip.tgz; tar -xzf hip.tgz");

    project.sh(&format!(
        r#"offsets=$(nm {CORRECTED_ROCR} | awk '$3 ~ /^hsa[Kk]mt[A-Za-z_]*$/ {{ print "-DAT_" $3 "=0x" $1 }}')
        cc $offsets queue.c -ldl -o queue"#
    ));

    // The bytes of vector registers that Linux counts for a compute unit, before 6.18.4 and since.
    for (version, compute_units, bytes_before, bytes_since) in [
        ("11 5 1", 40, 0x40000, 0x60000),
        ("11 5 1", 32, 0x40000, 0x60000),
        // One ROCr serves all of a machine's GPUs, so the correction must leave these as they were.
        ("11 5 0", 16, 0x40000, 0x40000),
        ("11 0 0", 96, 0x60000, 0x60000),
        ("11 0 1", 60, 0x60000, 0x60000),
        ("11 0 2", 32, 0x40000, 0x40000),
        ("12 0 1", 64, 0x60000, 0x60000),
    ] {
        let queue = format!("./queue {version} {compute_units}");
        assert_eq!(
            project.sh(&format!("{queue} {HIP}")),
            demanded_sizes(compute_units, bytes_before),
            "the original on gfx {version}"
        );
        assert_eq!(
            project.sh(&format!("{queue} {CORRECTED_ROCR} {HIP}")),
            demanded_sizes(compute_units, bytes_since),
            "the corrected copy on gfx {version}"
        );
    }

    let notice = project.read("share/licenses/rocr-runtime/ALTERED");
    assert!(notice.contains("libhsa-runtime64-gfx1151.so.1"));
    // The corrected library stands for any with other code.
    project
        .try_sh(&format!("sh runtime/rocr/correct.sh {CORRECTED_ROCR}"))
        .expect(1, &["other code than expected"]);
}
