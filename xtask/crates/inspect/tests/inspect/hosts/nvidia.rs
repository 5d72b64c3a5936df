//! Whether a host's NVIDIA driver and GPUs will do.

use super::*;

fn branded(brand: &str, driver: &str) -> Value {
    json!({"gpus": [{"arch": "sm_90", "brand": brand}], "nvidia_driver": driver})
}

#[test]
fn every_gpu_needs_code_that_the_driver_can_read() {
    for (code, gpus, driver, runs, words) in [
        (
            "sm_90",
            "sm_90",
            "525.60.13",
            true,
            "sm_90 is served by /gpu",
        ),
        ("sm_90", "sm_90 sm_75", "580.65", false, "no code for sm_75"),
        ("compute_80@8.4", "sm_90", "550.54", true, "/gpu (JIT only)"),
        (
            "compute_80@8.5",
            "sm_90",
            "550.54",
            false,
            "driver 555 (CUDA 12.5) or later for its PTX",
        ),
        (
            "sm_90 compute_90@8.8",
            "sm_90",
            "535",
            true,
            "served by /gpu",
        ),
        (
            "sm_90 compute_90@8.8",
            "sm_120",
            "570.26",
            false,
            "driver 575",
        ),
        (
            "sm_90@1.8",
            "sm_90",
            "575.57",
            false,
            "driver 580 (CUDA 13.0) or later for its cubins",
        ),
        ("sm_90@1.8", "sm_90", "580.65.06", true, "served by /gpu"),
        (
            "sm_90@1.7 sm_120@1.8",
            "sm_120",
            "570.26",
            true,
            "served by /gpu",
        ),
        (
            "sm_90@1.8 sm_120@1.8",
            "sm_120",
            "570.26",
            false,
            "driver 580",
        ),
        (
            "compute_80@9.9",
            "sm_90",
            "610.43",
            false,
            "a driver of CUDA 13.9",
        ),
        ("compute_80@9.9", "sm_90", "700.1", true, "JIT only"),
    ] {
        let root = with_cuda(&[("/gpu/libk.so", code)]);
        let words = words.replace("a driver", "an NVIDIA driver");
        assert_verdict(
            &verdict(&root, &plain(), &nvidia(gpus, driver)),
            runs,
            &words,
        );
    }
}

#[test]
fn ptx_that_is_too_new_for_some_kernels_fails_only_our_own_code() {
    let root = Root::with_glibc();
    let contents = fatbins(&["sm_90", "compute_80@8.7"]);
    root.library_with_section("/libk.so", ".nv_fatbin", &contents);
    let host = nvidia("sm_90", "535.54");
    assert_verdict(
        &verdict(&root, &plain(), &host),
        true,
        "may fail in some kernels",
    );

    let ours = CheckOptions {
        built: strings(&["/libk.so"]),
        ..plain()
    };
    assert_verdict(&verdict(&root, &ours, &host), false, "for its PTX");
}

#[test]
fn the_folders_that_serve_all_gpus_are_named() {
    let root = with_cuda(&[
        ("/lib/cuda_v12/libk.so", "sm_75 sm_90"),
        ("/lib/cuda_v13/libk.so", "sm_90 sm_120"),
    ]);
    root.library("/lib/cuda_v12/libcudart.so.12", "", &[]);
    root.library("/lib/cuda_v13/libcudart.so.13", "", &[]);
    let on = |gpus, driver| verdict(&root, &plain(), &nvidia(gpus, driver));

    assert_eq!(
        on("sm_90", "580").serving_all,
        ["/lib/cuda_v12", "/lib/cuda_v13"]
    );
    assert_eq!(on("sm_90", "550").serving_all, ["/lib/cuda_v12"]);
    assert_verdict(&on("sm_90", "550"), true, "served by /lib/cuda_v12");
    assert_verdict(&on("sm_120", "570"), false, "for its CUDA runtime");
    assert_verdict(&on("sm_90", "470"), false, "driver 525");
    let fallback =
        "/lib/cuda_v13 does not serve sm_75, so all of the GPUs can use only /lib/cuda_v12";
    assert_verdict(&on("sm_90 sm_75", "580"), true, fallback);
    assert_verdict(
        &on("sm_120 sm_75", "580"),
        false,
        "no alternative serves all",
    );

    // A folder that is needed as well is no alternative, however many GPUs it serves.
    root.library_with_section(
        "/opt/blas/libblas.so",
        ".nv_fatbin",
        &fatbins(&["sm_75 sm_120"]),
    );
    assert_verdict(
        &on("sm_120 sm_75", "580"),
        false,
        "no alternative serves all",
    );
}

#[test]
fn a_library_that_is_too_new_fails_although_an_unrelated_one_serves() {
    let root = with_cuda(&[
        ("/app/libk.so", "sm_90@1.8"),
        ("/opt/blas/libblas.so", "sm_90"),
    ]);
    let verdict = verdict(&root, &plain(), &nvidia("sm_90", "550"));
    assert_verdict(&verdict, false, "/app/libk.so serves no GPU");
}

#[test]
fn a_runtime_counts_where_there_is_no_gpu_code() {
    let root = Root::with_glibc();
    root.library("/usr/lib/libcudart.so.13", "", &[]);
    let on = |driver| verdict(&root, &plain(), &nvidia("sm_90", driver));
    assert_verdict(
        &on("575"),
        false,
        "/usr/lib/libcudart.so.13 needs NVIDIA driver 580",
    );
    assert_verdict(&on("580"), true, "will run");
}

#[test]
fn requirements_are_judged_as_nvidias_toolkit_judges_them() {
    const USUAL: &str = "NVIDIA_REQUIRE_CUDA=cuda>=12.4 brand=tesla,driver>=535,driver<536";
    let root = with_cuda(&[("/libk.so", "sm_90")]);
    for (variables, host, runs, words) in [
        (&[USUAL][..], branded("geforce", "550.54"), true, "will run"),
        (&[USUAL], branded("geforce", "535.104"), false, "cuda>=12.4"),
        (&[USUAL], branded("Tesla", "535.104"), true, "will run"),
        (&[USUAL], branded("tesla", "545.23"), false, "does not meet"),
        (
            &[USUAL],
            nvidia("sm_90", "535.104"),
            true,
            "not checked: the image asks",
        ),
        (&[USUAL], nvidia("sm_90", "545.23"), false, "does not meet"),
        (
            &[USUAL, "NVIDIA_DISABLE_REQUIRE=true"],
            nvidia("sm_90", "545"),
            true,
            "will run",
        ),
        (
            &["NVIDIA_REQUIRE_ARCH=arch<9.0"],
            nvidia("sm_90", "580"),
            false,
            "arch<9.0",
        ),
        (
            &["NVIDIA_REQUIRE_CUDA=cuda>=12.x"],
            nvidia("sm_90", "580"),
            false,
            "cannot read",
        ),
        (
            &["NVIDIA_REQUIRE_JETPACK_HOST_MOUNTS=all"],
            nvidia("sm_90", "580"),
            true,
            "will run",
        ),
    ] {
        assert_verdict(
            &verdict(&root, &with_variables(variables), &host),
            runs,
            words,
        );
    }
}

#[test]
fn a_driver_in_the_image_helps_only_older_hosts_with_the_right_brand() {
    const COPY: &str = "/usr/local/cuda/compat/libcuda.so.580.65.06";
    let root = with_cuda(&[("/libk.so", "sm_90@1.8")]);
    root.library(
        COPY,
        "char large[1 << 20] = {1};",
        &["-Wl,-soname,libcuda.so.1"],
    );
    root.link("/usr/local/cuda/compat/libcuda.so.1", COPY);
    let on = |options: &CheckOptions, host| verdict(&root, options, &host);

    assert_verdict(&on(&plain(), branded("nvidia", "535")), true, "stand in");
    assert_verdict(
        &on(&plain(), branded("geforce", "535")),
        false,
        "driver 580",
    );
    assert_verdict(&on(&plain(), branded("nvidia", "590")), true, "will run");
    let on_path = with_variables(&["LD_LIBRARY_PATH=/usr/local/cuda/compat"]);
    assert_verdict(
        &on(&on_path, branded("nvidia", "590")),
        false,
        "it is older",
    );
}

#[test]
fn a_program_that_links_to_the_driver_needs_one() {
    let root = Root::with_glibc();
    root.library("/build/libcuda.so.1", "", &[]);
    root.program("/main", &["/build/libcuda.so.1"]);
    root.remove("/build/libcuda.so.1");
    let on = |host| verdict(&root, &entrypoint("/main"), &host);
    assert_verdict(&on(json!({"gpus": []})), false, "/main needs libcuda.so.1");
    assert_verdict(&on(nvidia("sm_90", "580")), true, "will run");
    assert_verdict(
        &on(json!({})),
        true,
        "not checked: gpus, nvidia_driver, platform",
    );
}
