//! What an image can do without, once its GPUs are known.

use dunnage_inspect::{CheckOptions, check, for_other_gpus};

use crate::formats::{bundle, cubin, fatbins, hsaco};
use crate::support::{NONE, RUNPATH_ORIGIN, Root, main_opens, strings, targets};

/// It also asserts that leaving them out adds no finding and loses no coverage.
fn going(root: &Root, options: &CheckOptions) -> Vec<String> {
    let mut tree = root.facts();
    let before = check(&tree, options);
    let items = for_other_gpus(&tree, options);
    for item in &items {
        tree.remove(&item.path);
    }
    if before.passed() {
        let after = check(&tree, options);
        assert!(after.findings.iter().all(|it| before.findings.contains(it)));
        assert!(after.passed(), "{}", after.to_text());
    }
    items.into_iter().map(|item| item.path).collect()
}

fn with_back_ends() -> Root {
    let root = Root::with_glibc();
    root.program("/app/main", &[]);
    root.library_with_section(
        "/app/cuda_v12/libg.so",
        ".nv_fatbin",
        &fatbins(&["sm_61 sm_90"]),
    );
    root.library_with_section(
        "/app/cuda_v13/libg.so",
        ".nv_fatbin",
        &fatbins(&["sm_90 sm_120"]),
    );
    root.library_with_section("/app/rocm/libg.so", ".hip_fatbin", &bundle("gfx1151"));
    root.library("/app/rocm/libdrm.so", "", &[]);
    for harmless in [
        "LICENSE.txt",
        "include/hip.h",
        "rocblas/library/Manifest.txt",
    ] {
        root.write(&format!("/app/rocm/{harmless}"), "");
    }
    root
}

#[test]
fn a_back_end_goes_if_it_serves_no_wanted_gpu() {
    let root = with_back_ends();
    let for_gpus = |list| going(&root, &targets(list));
    assert_eq!(for_gpus("sm_120"), ["/app/cuda_v12", "/app/rocm"]);
    assert_eq!(for_gpus("sm_90"), ["/app/rocm"]);
    assert_eq!(for_gpus("sm_61,gfx1151"), ["/app/cuda_v13"]);
    assert_eq!(for_gpus("cpu").len(), 3);
    // Nothing would take the place of either, and they may hold libraries that need no code.
    assert_eq!(for_gpus("sm_75"), ["/app/rocm"]);
    assert_eq!(going(&root, &CheckOptions::default()), NONE);

    let reasons = for_other_gpus(&root.facts(), &targets("sm_120"));
    assert_eq!(reasons[0].reason, "libraries for sm_61, sm_90");
}

#[test]
fn a_back_end_stays_if_anything_that_stays_may_use_it() {
    let uses: [fn(&Root); 8] = [
        |root| root.program("/bin/a", &["/app/rocm/libdrm.so", "-Wl,-rpath,/app/rocm"]),
        |root| root.library("/app/libunfound.so", "", &["/app/rocm/libdrm.so"]),
        |root| root.link("/app/current", "rocm"),
        |root| root.link("/app/libdrm.so", "rocm/libdrm.so"),
        |root| root.program("/app/rocm/bin/rocminfo", &[]),
        |root| root.write("/app/rocm/module.py", ""),
        |root| root.write("/app/rocm/weights.bin", ""),
        |root| root.write("/app/__init__.py", ""),
    ];
    for (number, add_use) in uses.into_iter().enumerate() {
        let root = with_back_ends();
        add_use(&root);
        assert_eq!(going(&root, &targets("sm_90")), NONE, "use {number}");
    }

    let declared = CheckOptions {
        targets: targets("sm_90").targets,
        ..main_opens("/app/rocm/libg.so", &[])
    };
    assert_eq!(going(&with_back_ends(), &declared), NONE);
}

#[test]
fn what_is_spared_spares_what_it_needs_and_a_namesake_spares_nothing() {
    let root = with_back_ends();
    root.library("/app/libdrm.so", "", &[]);
    root.program("/app/other", &["/app/libdrm.so", RUNPATH_ORIGIN]);
    assert_eq!(
        going(&root, &targets("sm_120")),
        ["/app/cuda_v12", "/app/rocm"]
    );

    root.link("/app/current", "rocm");
    root.link("/app/rocm/libcuda.so", "../cuda_v12/libg.so");
    assert_eq!(going(&root, &targets("sm_120")), NONE);
}

#[test]
fn data_and_kernels_go_one_by_one() {
    const GFX1100: u32 = 0x41;
    let root = Root::with_glibc();
    for gpu in ["gfx942", "gfx1100", "gfx1151", "fallback"] {
        root.write(&format!("/lib/rocblas/library/T_{gpu}.dat"), "");
    }
    root.write("/k/a.cubin", cubin(80));
    root.write("/k/b.cubin", cubin(90));
    root.write("/k/c.hsaco", hsaco(GFX1100));
    root.write("/k/copied_gfx1151.hsaco", hsaco(GFX1100));

    let options = targets("sm_86,gfx1151");
    let gfx942 = "/lib/rocblas/library/T_gfx942.dat";
    let gfx1100 = "/lib/rocblas/library/T_gfx1100.dat";
    assert_eq!(
        going(&root, &options),
        ["/k/b.cubin", "/k/c.hsaco", gfx1100, gfx942]
    );

    let impersonating = CheckOptions {
        env: strings(&["HSA_OVERRIDE_GFX_VERSION=11.0.0"]),
        ..options.clone()
    };
    assert_eq!(going(&root, &impersonating), ["/k/b.cubin", gfx942]);

    root.link("/lib/rocblas/library/U_gfx1151.dat", "T_gfx1100.dat");
    assert_eq!(going(&root, &options), ["/k/b.cubin", "/k/c.hsaco", gfx942]);
}
