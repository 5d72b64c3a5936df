//! The runtime's kernels, compiled for each kind of GPU that takes a path of its own.

use crate::repository::checkout;
use crate::support::Project;

/// A project whose image holds the kernels alone.
fn kernels_only() -> Project {
    let project = checkout(Project::with_toolchains());
    project.sh("rm images/*; find payloads -type f ! -name kernels.toml -delete");
    project.write(
        "images/kernels.toml",
        "name = \"kernels\"\npayloads = [\"kernels\"]\n",
    );
    project
}

#[test]
fn the_kernels_compile_for_old_and_new_gpus() {
    // `repository` builds sm_90, sm_120 and gfx1151.
    let targets = [
        ("sm_75", "/usr/lib/ollama/cuda"),
        ("sm_86", "/usr/lib/ollama/cuda"),
        ("sm_121", "/usr/lib/ollama/cuda"),
        ("gfx1201", "/usr/lib/ollama/rocm"),
    ];
    let arch = targets.map(|(target, _)| target).join(",");

    let built = kernels_only().json(&format!("dunnage image --arch {arch}"));
    for (target, folder) in targets {
        assert_eq!(built["check"]["served_by"][target][0], folder, "{built:#}");
    }
}

#[test]
fn a_gpu_before_sm_75_is_refused_before_anything_is_compiled() {
    let refused = kernels_only()
        .try_sh("dunnage image --arch sm_70,sm_90")
        .expect(2, &["sm_70", "the oldest NVIDIA target is sm_75"]);
    assert!(!refused.stderr.contains("running"), "{}", refused.stderr);
}
