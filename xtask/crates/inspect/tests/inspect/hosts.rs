//! Whether an image will run on a host.

use dunnage_inspect::{Acceptance, CheckOptions, Host, HostVerdict, Severity, check_host};
use serde_json::{Value, json};

use crate::formats::{bundle, fatbins};
use crate::support::*;

fn verdict(root: &Root, options: &CheckOptions, profile: &Value) -> HostVerdict {
    let host = Host::parse(&profile.to_string()).unwrap();
    check_host(&root.facts(), options, &host)
}

#[track_caller]
fn assert_verdict(verdict: &HostVerdict, runs: bool, words: &str) {
    let text = verdict.to_text("host");
    assert!(verdict.runs == runs && text.contains(words), "{text}");
    assert_eq!(verdict.suits(), runs, "{text}");
}

fn with_gpus(names: &str) -> Value {
    let gpus: Vec<_> = names.split(' ').map(|it| json!({"arch": it})).collect();
    json!({"gpus": gpus})
}

fn nvidia(names: &str, driver: &str) -> Value {
    let mut profile = with_gpus(names);
    profile["nvidia_driver"] = driver.into();
    profile
}

fn branded(brand: &str, driver: &str) -> Value {
    json!({"gpus": [{"arch": "sm_90", "brand": brand}], "nvidia_driver": driver})
}

/// Each library is given as its path, and what its one fatbin holds.
fn with_cuda(libraries: &[(&str, &str)]) -> Root {
    let root = Root::with_glibc();
    for (path, contents) in libraries {
        root.library_with_section(path, ".nv_fatbin", &fatbins(&[contents]));
    }
    root
}

fn with_variables(pairs: &[&str]) -> CheckOptions {
    CheckOptions {
        env: strings(pairs),
        ..plain()
    }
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
fn only_the_gpus_of_a_vendor_that_it_has_code_for_must_be_served() {
    let cuda = with_cuda(&[("/libk.so", "sm_90")]);
    let on = |root: &Root, host| verdict(root, &plain(), &host);
    assert_verdict(
        &on(&cuda, with_gpus("sm_90 gfx1036")),
        true,
        "no code for the host's gfx1036",
    );
    assert_verdict(
        &on(&cuda, with_gpus("gfx1151")),
        false,
        "no folder that serves gfx1151",
    );
    assert_verdict(&on(&cuda, json!({"gpus": []})), true, "the host has no GPU");
    assert_verdict(
        &on(&Root::with_glibc(), with_gpus("sm_90")),
        true,
        "no code for",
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

fn with_rocr(name: &str, source: &str) -> Root {
    let root = Root::with_glibc();
    root.library_with_section("/rocm/libk.so", ".hip_fatbin", &bundle("gfx1151 gfx1100"));
    root.library(&format!("/rocm/{name}"), source, &[]);
    root
}

#[test]
fn gfx1151_needs_a_rocr_that_suits_the_kernel() {
    let old = with_rocr("libhsa-runtime64.so.1.14.0", "");
    let new_by_name = with_rocr("libhsa-runtime64.so.1.18.70200", "");
    let new_by_strings = with_rocr("libhsa-runtime64.so.1", r#"char key[] = "cwsr_size";"#);
    let on = |root: &Root, gpu: Value, kernel: &str| {
        verdict(root, &plain(), &json!({"gpus": [gpu], "kernel": kernel}))
    };
    let gfx1151 = || json!({"arch": "gfx1151"});

    for kernel in ["6.18.4", "6.12.64+deb13-amd64", "7.0.0-14-generic"] {
        assert_verdict(&on(&old, gfx1151(), kernel), false, "too small");
        assert_eq!(on(&new_by_name, gfx1151(), kernel).findings, []);
        assert_eq!(on(&new_by_strings, gfx1151(), kernel).findings, []);
        assert_eq!(on(&old, json!({"arch": "gfx1100"}), kernel).findings, []);
    }
    for kernel in ["6.18.3", "6.12.63", "6.14.0-1018-oem"] {
        assert_verdict(&on(&old, gfx1151(), kernel), true, "can crash");
    }
    let back_ported = json!({"arch": "gfx1151", "cwsr_size": 19_185_664});
    assert_verdict(
        &on(&old, back_ported, "6.14.0-1018-oem"),
        false,
        "too small",
    );

    let stated = old.check(&plain()).to_text();
    assert!(stated.contains("only Linux before 6.18.4"), "{stated}");
}

#[test]
fn an_override_changes_which_amd_code_is_needed() {
    let root = with_rocr("libhsa-runtime64.so.1.18.0", "");
    let host = with_gpus("gfx1103");
    assert_verdict(
        &verdict(&root, &plain(), &host),
        false,
        "no code for gfx1103",
    );
    let options = with_variables(&["HSA_OVERRIDE_GFX_VERSION=11.0.0"]);
    assert_verdict(&verdict(&root, &options, &host), true, "gfx1100 is served");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_platform_the_level_and_the_kernel_must_do() {
    let needs_linux_5_15 = r#"__asm__(".pushsection .note.ABI-tag,\"a\",%note\n.balign 4\n"
        ".long 4, 16, 1\n.asciz \"GNU\"\n.long 0, 5, 15, 0\n.popsection");"#;
    let root = Root::with_glibc();
    root.library("/libq.so", needs_linux_5_15, &["-Wl,-z,x86-64-v3"]);
    for (host, runs, words) in [
        (
            json!({"platform": "linux/amd64", "cpu_level": "x86-64-v3"}),
            true,
            "will run",
        ),
        (
            json!({"platform": "linux/arm64"}),
            false,
            "is for linux/amd64",
        ),
        (
            json!({"platform": "darwin/amd64"}),
            false,
            "is for linux/amd64",
        ),
        (
            json!({"cpu_level": "x86-64-v2"}),
            false,
            "/libq.so needs a processor of level x86-64-v3",
        ),
        (json!({"kernel": "5.15.0-91-generic"}), true, "will run"),
        (
            json!({"kernel": "5.4.0"}),
            false,
            "/libq.so needs Linux 5.15",
        ),
    ] {
        assert_verdict(&verdict(&root, &plain(), &host), runs, words);
    }
}

#[test]
fn code_for_small_pages_does_not_run_on_large_ones() {
    const E_MACHINE: usize = 18;
    const EM_AARCH64: u8 = 183;
    let root = Root::empty();
    root.library("/libq.so", "", &["-nostdlib", "-Wl,-z,max-page-size=4096"]);
    root.edit("/libq.so", |elf| elf[E_MACHINE] = EM_AARCH64);
    let on = |size: u32| verdict(&root, &plain(), &json!({"page_size": size}));
    assert_verdict(&on(4096), true, "will run");
    assert_verdict(&on(65_536), false, "pages of at most 4096 bytes");
}

#[test]
fn an_image_that_fails_anywhere_runs_on_no_host() {
    let verdict = verdict(&Root::with_chain(&[], &[]), &plain(), &json!({}));
    assert!(!verdict.runs && verdict.suits());
    assert!(
        verdict
            .findings
            .iter()
            .all(|it| it.severity != Severity::Failure)
    );
}

#[test]
fn a_profile_that_could_be_misread_is_refused() {
    let typed = "\u{feff}{\"gpus\": [{\"arch\": \" SM_90\"}],\r\n\"kernel\": \"6.8\"}\r\n";
    assert_eq!(Host::parse(typed).unwrap().to_string(), "sm_90, kernel 6.8");

    for (profile, words) in [
        (
            r#"{"nvidia-driver": "580"}"#,
            "unknown field `nvidia-driver`",
        ),
        (r#"{"nvidia_driver": 580.1}"#, "expected a string"),
        (r#"{"kernel": "latest"}"#, "`latest` is not a version"),
        (
            r#"{"gpus": [{"arch": "h100"}]}"#,
            "`h100` is not an architecture",
        ),
        (r#"{"gpus": [{"arch": "cpu"}]}"#, "not a GPU"),
        (r#"{"platform": "linux/x86_64"}"#, "not a platform"),
        (r#"{"platform": "amd64"}"#, "not a platform"),
        (r#"{"cpu_level": "v3"}"#, "x86-64-v3"),
        (r#"{"page_size": 64}"#, "in bytes"),
    ] {
        let message = Host::parse(profile).unwrap_err().message;
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn what_the_entrypoint_links_to_must_load_and_what_it_opens_need_not() {
    let root = Root::with_glibc();
    root.library("/usr/lib/libcudart.so.13", "", &[]);
    root.library("/opt/unused/libcudart.so.12", "", &[]);
    root.program("/app/main", &["/usr/lib/libcudart.so.13"]);
    root.library("/build/libcuda.so.1", "", &[]);
    root.library("/app/libbackend.so", "", &["/build/libcuda.so.1"]);
    root.remove("/build/libcuda.so.1");
    let options = CheckOptions {
        entrypoint: Some("/app/main".into()),
        ..main_opens("/app/libbackend.so", &[])
    };

    let on = |host| verdict(&root, &options, &host);
    assert_verdict(&on(nvidia("sm_90", "550")), false, "libcudart.so.13 needs");
    assert_verdict(&on(json!({"gpus": []})), true, "will run");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_file_for_a_later_processor_can_be_accepted_and_hides_no_other() {
    let root = Root::with_glibc();
    root.library("/libwide.so", "", &["-Wl,-z,x86-64-v4"]);
    let host = json!({"cpu_level": "x86-64-v2"});
    let name = &verdict(&root, &plain(), &host).findings[0].name;
    let options = CheckOptions {
        accept: vec![Acceptance::new(name, "chosen by cpuid").unwrap()],
        ..plain()
    };
    assert_verdict(
        &verdict(&root, &options, &host),
        true,
        "accepted: chosen by cpuid",
    );
    assert_eq!(root.check(&options).unmatched, []);

    root.library("/libother.so", "", &["-Wl,-z,x86-64-v3"]);
    assert_verdict(
        &verdict(&root, &options, &host),
        false,
        "/libother.so needs",
    );
}

#[test]
fn the_system_that_an_image_states_counts() {
    let options = CheckOptions {
        os: Some("windows".into()),
        architecture: Some("amd64".into()),
        ..plain()
    };
    let verdict = verdict(
        &Root::empty(),
        &options,
        &json!({"platform": "linux/amd64"}),
    );
    assert_verdict(&verdict, false, "is for windows/amd64");
}
