//! The ways in which an image holds no code for a GPU.

use std::collections::BTreeMap;
use std::process::Command;

use dunnage_inspect::{
    CheckOptions, Coverage, Severity, Status, Target, closure, serves_other_targets_only,
};

use crate::formats::*;
use crate::support::*;

fn with_cuda(libraries: &[(&str, &[&str])]) -> Root {
    let root = Root::with_glibc();
    libraries.iter().for_each(|(path, containers)| {
        root.library_with_section(path, ".nv_fatbin", &fatbins(containers), "")
    });
    root
}

/// The folder of a library, and the cell for each target.
fn row(root: &Root, folder: &str, options: &CheckOptions) -> Vec<String> {
    root.check(options).gpu[folder]
        .iter()
        .map(|(target, coverage)| format!("{target} {coverage}"))
        .collect()
}

#[test]
fn without_targets_the_table_shows_what_was_compiled() {
    let root = with_cuda(&[(
        "/gpu/libk.so",
        &["sm_80 sm_90a compute_100", "sm_75 sm_80 compute_100"],
    )]);
    assert_eq!(
        row(&root, "/gpu", &plain()),
        [
            "sm_75 partial",
            "sm_80 native",
            "sm_90 partial",
            "sm_100 JIT only"
        ]
    );
    assert_eq!(root.check(&plain()).statuses()["gpu"], Status::NotRun);
}

#[test]
fn code_for_one_capability_alone_does_not_serve_a_later_one() {
    let root = with_cuda(&[("/gpu/libk.so", &["sm_90a compute_90a"])]);
    assert_eq!(root.failures(&targets("sm_90")), NONE);
    let failures = root.failures(&targets("sm_120"));
    assert_eq!(
        failures,
        [
            "the image has no folder that serves sm_120",
            "/gpu/libk.so holds no code for sm_120, only compute_90a, sm_90a"
        ]
    );
    assert_eq!(
        root.failures(&targets("gfx1151")),
        ["the image has no folder that serves gfx1151"]
    );
}

#[test]
fn a_container_without_the_target_fails_what_we_built_and_is_counted_for_a_vendor() {
    let root = with_cuda(&[("/gpu/libk.so", &["sm_90 sm_120", "sm_90"])]);
    let shortfall = ["/gpu/libk.so holds nothing for sm_120 in 1 of its 2 containers"];
    assert_eq!(
        findings(&root.check(&targets("sm_120")), Severity::Warning),
        shortfall
    );
    assert_eq!(
        root.failures(&CheckOptions {
            built: strings(&["/gpu/libk.so"]),
            ..targets("sm_90,sm_120")
        }),
        shortfall
    );
}

#[test]
fn a_cubin_with_no_kernels_is_no_code() {
    let root = Root::with_glibc();
    for (name, is_code) in [
        (b"\0.nv.info\0.text.k", true),
        (b"\0.nv.info\0.symtab", false),
    ] {
        let mut section = fatbins(&["sm_75"]);
        section.splice(section.len() - name.len().., *name);
        root.library_with_section("/libfft.so", ".nv_fatbin", &section, "");
        assert_eq!(root.check(&plain()).gpu.len(), usize::from(is_code));
    }
}

#[test]
fn ptx_passes_as_jit_only() {
    let report = with_cuda(&[("/gpu/libk.so", &["compute_80"])]).check(&targets("sm_120"));
    assert!(report.passed());
    assert_eq!(report.gpu["/gpu"][&Target::Sm(120)], Coverage::JitOnly);
}

#[test]
fn the_report_says_which_of_two_alternative_folders_serves() {
    let root = with_cuda(&[
        ("/p/cuda_v12/libk.so", &["sm_75 sm_90"]),
        ("/p/cuda_v12/libblas.so.12", &["sm_75 sm_90 sm_120"]),
        ("/p/cuda_v13/libk.so", &["sm_90 sm_120"]),
        ("/p/cuda_v13/libblas.so.13", &["sm_75 sm_90 sm_120"]),
    ]);
    let report = root.check(&targets("sm_75,sm_90,sm_120"));
    assert!(report.passed());
    let folders: Vec<_> = report
        .served_by
        .values()
        .map(|folders| folders.join(" "))
        .collect();
    assert_eq!(
        folders,
        ["/p/cuda_v12", "/p/cuda_v12 /p/cuda_v13", "/p/cuda_v13"]
    );
    assert!(!root.check(&targets("sm_100")).passed());
}

#[test]
fn a_vendors_folder_that_serves_does_not_excuse_the_programs_own() {
    let root = with_cuda(&[
        ("/app/libk.so", &["sm_90"]),
        ("/cuda/libblas.so", &["sm_90 sm_120"]),
    ]);
    assert_eq!(
        root.failures(&targets("sm_120")),
        ["/app/libk.so holds no code for sm_120, only sm_90"]
    );
}

#[test]
fn files_of_kernels_count_and_those_for_one_gpu_each_are_a_choice() {
    let root = Root::empty();
    root.write("/k/all.fatbin", fatbins(&["sm_90 sm_120"]));
    root.write("/cubins/a", cubin(80));
    root.write("/cubins/b", cubin(120));
    root.write(
        "/ptx/k",
        "//\n// Generated\n//\n\n.version 8.7\n.target sm_90a, debug\n",
    );
    root.write("/hip/a.hsaco", hsaco(0x41));
    root.write("/hip/b.hsaco", hsaco(0x59));
    let options = CheckOptions {
        built: strings(&["/hip/a.hsaco", "/hip/b.hsaco"]),
        ..targets("sm_90,sm_120,gfx1100,gfx1201")
    };
    assert_eq!(root.failures(&options), NONE);
    assert_eq!(
        row(&root, "/cubins", &options),
        ["sm_90 none", "sm_120 native"]
    );
    assert_eq!(
        row(&root, "/ptx", &options),
        ["sm_90 JIT only", "sm_120 none"]
    );
    assert_eq!(root.failures(&targets("gfx1151")).len(), 2);
}

#[test]
fn bundles_are_read_plain_and_in_every_compressed_form() {
    let root = Root::with_glibc();
    let plain_bundle = bundle("gfx1100 gfx90a:xnack+");
    let forms = [(1, 1), (2, 1), (3, 1), (1, 0), (2, 0)]
        .map(|(version, method)| compressed(&plain_bundle, version, method));
    root.library_with_section(
        "/hip/libk.so",
        ".hip_fatbin",
        &on_pages(&[&forms[..], &[plain_bundle]].concat()),
        "",
    );
    let objects = BTreeMap::from([("gfx1100", 6), ("gfx90a:xnack+", 6)]);
    assert_eq!(
        root.facts()
            .get("/hip/libk.so")
            .unwrap()
            .as_file()
            .unwrap()
            .gpu_objects(),
        objects
    );
    assert_eq!(root.check(&targets("gfx1100")).findings, []);
    assert_eq!(
        row(&root, "/hip", &targets("gfx90a,gfx1151")),
        ["gfx90a none", "gfx1151 none"]
    );
}

#[test]
fn bundles_need_not_lie_on_pages() {
    let root = Root::with_glibc();
    let section = [
        vec![0; 16],
        bundle("gfx1151"),
        compressed(&bundle("gfx1100"), 3, 1),
    ]
    .concat();
    root.library_with_section("/hip/libk.so", ".hip_fatbin", &section, "");
    assert_eq!(
        row(&root, "/hip", &plain()),
        ["gfx1100 partial", "gfx1151 partial"]
    );
}

#[test]
fn damaged_code_fails_and_an_unknown_format_is_not_checked() {
    let root = Root::with_glibc();
    let mut section = fatbins(&["sm_90", "sm_90"]);
    section[16 + 8] = 0xf8;
    root.library_with_section("/libk.so", ".nv_fatbin", &section, "");
    let failures = root.failures(&plain());
    assert!(
        failures[0].starts_with("/libk.so is damaged: the GPU code at offset 0x"),
        "{failures:?}"
    );

    root.library_with_section(
        "/libk.so",
        ".hip_fatbin",
        &on_pages(&[bundle("gfx1151"), compressed(&bundle("gfx1100"), 9, 1)]),
        "",
    );
    let report = root.check(&targets("gfx1151"));
    assert!(
        findings(&report, Severity::NotChecked)[0]
            .ends_with("is a compressed bundle of an unknown version")
    );
    assert_eq!(report.statuses()["gpu"], Status::NotRun);
}

#[test]
fn what_only_looks_like_gpu_code_outside_its_section_is_ignored() {
    let root = Root::with_glibc();
    root.library_with_section(
        "/libcompiler.so",
        ".rodata",
        &[fatbins(&["sm_50"]), fatbins(&["sm_50"])[..40].to_vec()].concat(),
        "",
    );
    let report = root.check(&plain());
    assert!(
        report.findings.is_empty() && report.gpu.is_empty(),
        "{}",
        report.to_text()
    );
}

fn with_data(library: &str, files: &[&str]) -> Root {
    let root = Root::with_glibc();
    root.library(&format!("/rocm/lib{library}.so.4"), "", &[]);
    files
        .iter()
        .for_each(|file| root.write(&format!("/rocm/{library}/library/{file}"), "data"));
    root
}

#[test]
fn rocblas_needs_kernels_and_an_index_for_the_target() {
    let root = with_data(
        "rocblas",
        &[
            "TensileLibrary_lazy_gfx1100.dat",
            "Kernels.so-000-gfx1100.hsaco",
        ],
    );
    assert_eq!(root.failures(&targets("gfx1100")), NONE);
    assert_eq!(
        root.failures(&targets("gfx1151"))[1],
        "/rocm/librocblas.so.4 has no kernels for gfx1151 in /rocm/rocblas/library"
    );
    root.write(
        "/rocm/rocblas/library/gfx1151/TensileLibrary_Type_HH_gfx1151.co",
        "data",
    );
    root.write(
        "/rocm/rocblas/library/gfx1151/TensileLibrary_Type_HH_gfx1151.dat",
        "data",
    );
    assert_eq!(
        root.failures(&targets("gfx1151"))[1],
        "/rocm/librocblas.so.4 has no index for gfx1151 in /rocm/rocblas/library"
    );
    root.write(
        "/rocm/rocblas/library/gfx1151/TensileLibrary_lazy_gfx1151.dat",
        "data",
    );
    assert_eq!(root.failures(&targets("gfx1151")), NONE);
    let moved = CheckOptions {
        env: strings(&["ROCBLAS_TENSILE_LIBPATH=/elsewhere"]),
        ..targets("gfx1151")
    };
    assert_eq!(
        root.failures(&moved)[1],
        "/rocm/librocblas.so.4 has no kernels for gfx1151 in /elsewhere"
    );
    assert_eq!(
        closure(&root.facts(), "/rocm/librocblas.so.4", &plain())
            .unwrap()
            .iter()
            .filter(|p| p.contains("gfx"))
            .count(),
        5
    );
}

#[test]
fn hipblaslt_without_kernels_fails_on_the_gpus_that_use_it() {
    let root = with_data("hipblaslt", &[]);
    root.library_with_section(
        "/rocm/libk.so",
        ".hip_fatbin",
        &bundle("gfx1030 gfx1151"),
        "",
    );
    assert_eq!(root.failures(&targets("gfx1030")), NONE);
    assert_eq!(
        root.failures(&targets("gfx1151"))[1],
        "/rocm/libhipblaslt.so.4 has no kernels for gfx1151 in /rocm/hipblaslt/library"
    );
}

#[test]
fn pruning_spares_what_a_target_can_use() {
    let prunes =
        |path: &str| serves_other_targets_only(path, &[Target::Gfx(0x1151), Target::Gfx(0x90a)]);
    for name in [
        "K-gfx1100.hsaco",
        "gfx942/index.dat",
        "gfx942",
        "K_gfx12-generic.co",
        "K_gfx1150.co",
    ] {
        assert!(prunes(&format!("/lib/rocblas/library/{name}")), "{name}");
    }
    for name in [
        "K-gfx90a-xnack+.hsaco",
        "Type_fallback.dat",
        "K_gfx11-generic.co",
        "gfx1151/index.dat",
    ] {
        assert!(
            !prunes(&format!("/lib/hipblaslt/4.1/library/{name}")),
            "{name}"
        );
    }
    assert!(!prunes("/lib/other/library/K-gfx1100.hsaco"));
}

#[test]
fn a_kpack_reference_needs_its_archive() {
    let root = Root::with_glibc();
    root.library_with_section(
        "/rocm/lib/libk.so",
        ".rocm_kpack_ref",
        &kpack_reference("../.kpack/k_@GFXARCH@.kpack"),
        "",
    );
    root.write("/rocm/.kpack/k_gfx1100.kpack", "archive");
    root.write("/rocm/.kpack/other_gfx1151.kpack", "archive");
    assert_eq!(
        row(&root, "/rocm/lib", &targets("gfx1100,gfx1151")),
        ["gfx1100 native", "gfx1151 none"]
    );
    root.write("/rocm/.kpack/k_gfx115X.kpack", "archive");
    assert_eq!(
        root.check(&targets("gfx1151")).statuses()["gpu"],
        Status::NotRun
    );
}

#[test]
fn the_code_objects_are_those_that_cuobjdump_lists() {
    if !has(&["cuobjdump", "--version"]) {
        return;
    }
    let root = with_cuda(&[(
        "/libk.so",
        &[
            "sm_75 sm_90 compute_80",
            "sm_90 sm_120",
            "compute_120 compute_90a sm_120",
        ],
    )]);
    let mut listed: BTreeMap<String, u64> = BTreeMap::new();
    for line in run(Command::new("cuobjdump")
        .args(["--list-elf", "--list-ptx"])
        .arg(root.at("/libk.so")))
    .lines()
    {
        let mut parts = line.rsplit('.');
        let (kind, name) = (parts.next().unwrap(), parts.next().unwrap());
        *listed
            .entry(if kind == "ptx" {
                name.replace("sm", "compute")
            } else {
                name.into()
            })
            .or_default() += 1;
    }
    let facts = stream("/libk.so", &root.read("/libk.so"), 4096);
    assert_eq!(
        facts.gpu_objects(),
        listed
            .iter()
            .map(|(name, count)| (name.as_str(), *count))
            .collect()
    );
    assert_eq!(listed.values().sum::<u64>(), 8);
}
