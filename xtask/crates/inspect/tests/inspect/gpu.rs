//! The ways in which an image holds no code for a GPU.

use std::collections::BTreeMap;
use std::process::Command;

use dunnage_inspect::{
    CheckOptions, Coverage, Severity, Status, Target, closure, serves_other_targets_only,
};

use crate::formats::*;
use crate::support::*;

/// Each library is given as its path, and what each of its fatbins holds.
fn with_cuda(libraries: &[(&str, &[&str])]) -> Root {
    let root = Root::with_glibc();
    for (path, contents) in libraries {
        root.library_with_section(path, ".nv_fatbin", &fatbins(contents));
    }
    root
}

/// A folder's row in the coverage table.
fn row(root: &Root, folder: &str, options: &CheckOptions) -> Vec<String> {
    root.check(options).gpu[folder]
        .iter()
        .map(|(target, coverage)| format!("{target} {coverage}"))
        .collect()
}

#[test]
fn without_targets_the_table_shows_what_was_compiled() {
    let contents = ["sm_80 sm_90a compute_100", "sm_75 sm_80 compute_100"];
    let root = with_cuda(&[("/gpu/libk.so", &contents)]);
    assert_eq!(
        row(&root, "/gpu", &plain()),
        [
            "sm_75 partial",
            "sm_80 native",
            "sm_90 partial",
            "sm_100 JIT only"
        ]
    );
    assert_eq!(root.status("gpu", &plain()), Status::NotRun);
}

#[test]
fn code_for_one_capability_alone_does_not_serve_a_later_one() {
    let root = with_cuda(&[("/gpu/libk.so", &["sm_90a compute_90a"])]);
    assert_eq!(root.failures(&targets("sm_90")), NONE);
    assert_eq!(
        root.failures(&targets("sm_120")),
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
fn partial_coverage_fails_what_a_step_built_and_is_a_warning_for_a_vendor() {
    let root = with_cuda(&[("/gpu/libk.so", &["sm_90 sm_120", "sm_90"])]);
    let shortfall = ["/gpu/libk.so holds nothing for sm_120 in 1 of its 2 fatbins"];
    assert_eq!(root.warnings(&targets("sm_120")), shortfall);

    let built = CheckOptions {
        built: strings(&["/gpu/libk.so"]),
        ..targets("sm_90,sm_120")
    };
    assert_eq!(root.failures(&built), shortfall);
}

#[test]
fn a_cubin_with_no_kernels_is_no_code() {
    let root = Root::with_glibc();
    let folders_with_code = |section_names: &[u8]| {
        let mut fatbin = fatbins(&["sm_75"]);
        fatbin.truncate(fatbin.len() - section_names.len());
        fatbin.extend(section_names);
        root.library_with_section("/libfft.so", ".nv_fatbin", &fatbin);
        root.check(&plain()).gpu.len()
    };
    assert_eq!(folders_with_code(b"\0.nv.info\0.text.k"), 1);
    assert_eq!(folders_with_code(b"\0.nv.info\0.symtab"), 0);
}

#[test]
fn ptx_passes_as_jit_only() {
    let root = with_cuda(&[("/gpu/libk.so", &["compute_80"])]);
    let report = root.check(&targets("sm_120"));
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

    let served_by = &report.served_by;
    assert_eq!(served_by.len(), 3);
    assert_eq!(served_by[&Target::Sm(75)], ["/p/cuda_v12"]);
    assert_eq!(served_by[&Target::Sm(90)], ["/p/cuda_v12", "/p/cuda_v13"]);
    assert_eq!(served_by[&Target::Sm(120)], ["/p/cuda_v13"]);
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
fn among_files_for_one_gpu_each_any_that_fits_will_do() {
    let root = Root::empty();
    let ptx = "//\n// Generated\n//\n\n.version 8.7\n.target sm_90a, debug\n";
    root.write("/k/all.fatbin", fatbins(&["sm_90 sm_120"]));
    root.write("/cubins/a", cubin(80));
    root.write("/cubins/b", cubin(120));
    root.write("/ptx/k", ptx);
    root.write("/hip/a.hsaco", hsaco(GFX1100));
    root.write("/hip/b.hsaco", hsaco(GFX12_GENERIC));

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
    let plain_bundle = bundle("gfx1100 gfx90a:xnack+");
    let section = on_pages(&[
        compressed(&plain_bundle, 1, Method::Zstd),
        compressed(&plain_bundle, 2, Method::Zstd),
        compressed(&plain_bundle, 3, Method::Zstd),
        compressed(&plain_bundle, 1, Method::Zlib),
        compressed(&plain_bundle, 2, Method::Zlib),
        plain_bundle,
    ]);
    let root = Root::with_glibc();
    root.library_with_section("/hip/libk.so", ".hip_fatbin", &section);

    let tree = root.facts();
    let facts = tree.get("/hip/libk.so").unwrap().as_file().unwrap();
    let expected = BTreeMap::from([("gfx1100", 6), ("gfx90a:xnack+", 6)]);
    assert_eq!(facts.gpu_objects(), expected);
    assert_eq!(root.check(&targets("gfx1100")).findings, []);
    assert_eq!(
        row(&root, "/hip", &targets("gfx90a,gfx1151")),
        ["gfx90a none", "gfx1151 none"]
    );
}

#[test]
fn bundles_need_not_lie_on_pages() {
    let mut section = vec![0; 16];
    section.extend(bundle("gfx1151"));
    section.extend(compressed(&bundle("gfx1100"), 3, Method::Zstd));
    let root = Root::with_glibc();
    root.library_with_section("/hip/libk.so", ".hip_fatbin", &section);
    assert_eq!(
        row(&root, "/hip", &plain()),
        ["gfx1100 partial", "gfx1151 partial"]
    );
}

#[test]
fn damaged_code_fails() {
    const SIZE_OF_FIRST_PAYLOAD: usize = 16 + 8;
    let mut section = fatbins(&["sm_90", "sm_90"]);
    section[SIZE_OF_FIRST_PAYLOAD] = 0xf8;
    let root = Root::with_glibc();
    root.library_with_section("/libk.so", ".nv_fatbin", &section);

    let failures = root.failures(&plain());
    let expected = "/libk.so is damaged: the GPU code at offset 0x";
    assert!(failures[0].starts_with(expected), "{failures:?}");
}

#[test]
fn code_in_an_unknown_format_is_not_checked() {
    let of_version_9 = compressed(&bundle("gfx1100"), 9, Method::Zstd);
    let section = on_pages(&[bundle("gfx1151"), of_version_9]);
    let root = Root::with_glibc();
    root.library_with_section("/libk.so", ".hip_fatbin", &section);

    let report = root.check(&targets("gfx1151"));
    let not_checked = findings(&report, Severity::NotChecked);
    assert!(not_checked[0].ends_with("is a compressed bundle of an unknown version"));
    assert_eq!(report.statuses()["gpu"], Status::NotRun);
}

#[test]
fn what_only_looks_like_gpu_code_outside_its_section_is_ignored() {
    let sound = fatbins(&["sm_50"]);
    let cut_short = &sound[..40];
    let root = Root::with_glibc();
    root.library_with_section("/libcompiler.so", ".rodata", &[&sound, cut_short].concat());

    let report = root.check(&plain());
    assert_eq!(report.findings, []);
    assert_eq!(report.gpu, BTreeMap::new());
}

#[test]
fn rocblas_needs_kernels_and_an_index_for_the_target() {
    let root = Root::with_glibc();
    let rocblas = "/rocm/librocblas.so.4";
    root.library(rocblas, "", &[]);
    let add_data = |name: &str| root.write(&format!("/rocm/rocblas/library/{name}"), "data");

    add_data("TensileLibrary_lazy_gfx1100.dat");
    add_data("Kernels.so-000-gfx1100.hsaco");
    assert_eq!(root.failures(&targets("gfx1100")), NONE);
    assert_eq!(
        root.failures(&targets("gfx1151"))[1],
        "/rocm/librocblas.so.4 has no kernels for gfx1151 in /rocm/rocblas/library"
    );

    add_data("gfx1151/TensileLibrary_Type_HH_gfx1151.co");
    add_data("gfx1151/TensileLibrary_Type_HH_gfx1151.dat");
    assert_eq!(
        root.failures(&targets("gfx1151"))[1],
        "/rocm/librocblas.so.4 has no index for gfx1151 in /rocm/rocblas/library"
    );

    add_data("gfx1151/TensileLibrary_lazy_gfx1151.dat");
    assert_eq!(root.failures(&targets("gfx1151")), NONE);

    let moved = CheckOptions {
        env: strings(&["ROCBLAS_TENSILE_LIBPATH=/elsewhere"]),
        ..targets("gfx1151")
    };
    assert_eq!(
        root.failures(&moved)[1],
        "/rocm/librocblas.so.4 has no kernels for gfx1151 in /elsewhere"
    );

    let taken = closure(&root.facts(), rocblas, &plain()).unwrap();
    let data_files = taken.iter().filter(|path| path.contains("gfx"));
    assert_eq!(data_files.count(), 5);
}

#[test]
fn hipblaslt_without_kernels_fails_on_the_gpus_that_use_it() {
    let root = Root::with_glibc();
    root.library("/rocm/libhipblaslt.so.4", "", &[]);
    root.library_with_section("/rocm/libk.so", ".hip_fatbin", &bundle("gfx1030 gfx1151"));
    assert_eq!(root.failures(&targets("gfx1030")), NONE);
    assert_eq!(
        root.failures(&targets("gfx1151"))[1],
        "/rocm/libhipblaslt.so.4 has no kernels for gfx1151 in /rocm/hipblaslt/library"
    );
}

#[test]
fn pruning_spares_what_a_target_can_use() {
    let targets = [Target::Gfx(0x1151), Target::Gfx(0x90a)];
    let is_pruned = |path: &str| serves_other_targets_only(path, &targets);

    for name in [
        "K-gfx1100.hsaco",
        "gfx942/index.dat",
        "gfx942",
        "K_gfx12-generic.co",
        "K_gfx1150.co",
    ] {
        let path = format!("/lib/rocblas/library/{name}");
        assert!(is_pruned(&path), "{path}");
    }
    for name in [
        "K-gfx90a-xnack+.hsaco",
        "Type_fallback.dat",
        "K_gfx11-generic.co",
        "gfx1151/index.dat",
    ] {
        let path = format!("/lib/hipblaslt/4.1/library/{name}");
        assert!(!is_pruned(&path), "{path}");
    }
    assert!(!is_pruned("/lib/other/library/K-gfx1100.hsaco"));
}

#[test]
fn a_kpack_reference_needs_its_archive() {
    let root = Root::with_glibc();
    let reference = kpack_reference("../.kpack/k_@GFXARCH@.kpack");
    root.library_with_section("/rocm/lib/libk.so", ".rocm_kpack_ref", &reference);
    root.write("/rocm/.kpack/k_gfx1100.kpack", "archive");
    root.write("/rocm/.kpack/other_gfx1151.kpack", "archive");
    assert_eq!(
        row(&root, "/rocm/lib", &targets("gfx1100,gfx1151")),
        ["gfx1100 native", "gfx1151 none"]
    );

    // The name of a family's archive does not say which GPUs it holds.
    root.write("/rocm/.kpack/k_gfx115X.kpack", "archive");
    assert_eq!(root.status("gpu", &targets("gfx1151")), Status::NotRun);
}

#[test]
fn the_code_objects_are_those_that_cuobjdump_lists() {
    if !can_run(&["cuobjdump", "--version"]) {
        return;
    }
    let contents = [
        "sm_75 sm_90 compute_80",
        "sm_90 sm_120",
        "compute_120 compute_90a sm_120",
    ];
    let root = with_cuda(&[("/libk.so", &contents)]);
    let listing = run(Command::new("cuobjdump")
        .args(["--list-elf", "--list-ptx"])
        .arg(root.on_host("/libk.so")));

    // Each line ends in a name such as `libk.1.sm_80.ptx`.
    let mut listed: BTreeMap<String, u64> = BTreeMap::new();
    for line in listing.lines() {
        let (stem, extension) = line.rsplit_once('.').unwrap();
        let (_, architecture) = stem.rsplit_once('.').unwrap();
        let name = match extension {
            "ptx" => architecture.replace("sm", "compute"),
            _ => architecture.into(),
        };
        *listed.entry(name).or_default() += 1;
    }
    assert_eq!(listed.values().sum::<u64>(), 8);

    let facts = stream("/libk.so", &root.read("/libk.so"), 4096);
    let listed = listed.iter().map(|(name, count)| (name.as_str(), *count));
    assert_eq!(facts.gpu_objects(), listed.collect());
}

#[test]
fn code_in_another_section_serves_and_its_gaps_are_no_fault() {
    let root = Root::with_glibc();
    let mut resources = b"a table of other things ".to_vec();
    resources.extend(fatbins(&["sm_100", "sm_120"]));
    root.library_with_section("/gpu/libk.so", ".cask_resource", &resources);
    assert_eq!(
        row(&root, "/gpu", &plain()),
        ["sm_100 native", "sm_120 native"]
    );
    assert_eq!(root.warnings(&targets("sm_120")), NONE);
    assert_eq!(root.status("gpu", &targets("sm_90")), Status::Failed);

    // Only a linker reads this one.
    root.library_with_section("/gpu/libk.so", "__nv_relfatbin", &resources);
    assert!(root.check(&plain()).gpu.is_empty());
}

#[test]
fn a_library_that_cannot_load_serves_no_gpu() {
    const PACKAGE: &str = "/site-packages/onnx";
    const PROVIDER: &str = "/site-packages/onnx/libprovider.so";
    const BLAS: &str = "/usr/lib/libblas.so.12";

    let root = Root::with_glibc();
    root.library(BLAS, "", &[]);
    root.library_with_section_and_code(PROVIDER, ".nv_fatbin", &fatbins(&["sm_90"]), "", &[BLAS]);
    let report = root.check(&targets("sm_90"));
    assert_eq!(report.served_by[&Target::Sm(90)], [PACKAGE]);

    root.remove(BLAS);
    assert_eq!(root.failures(&plain()), NONE);
    assert_eq!(
        root.failures(&targets("sm_90")),
        [
            "the image has no folder that serves sm_90".into(),
            format!("{PROVIDER} serves no GPU, as it cannot be loaded: it lacks libblas.so.12")
        ]
    );

    // An extension that nobody asks for does not spoil the rest of its package.
    let core = format!("{PACKAGE}/libcore.so");
    root.library_with_section(&core, ".nv_fatbin", &fatbins(&["sm_90"]));
    assert_eq!(root.failures(&targets("sm_90")), NONE);
}
