//! Whether a host's kernel and AMD GPUs will do.

use super::*;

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
