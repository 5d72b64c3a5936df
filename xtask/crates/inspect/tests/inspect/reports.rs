//! What a brief report folds, and what it never does.

use dunnage_inspect::{CheckOptions, Coverage, Detail, Style, Target};

use crate::formats::fatbins;
use crate::support::*;

const PACKAGE: &str = "/py/site-packages/p";

/// A library at `path` that needs one which is not in the image.
fn lacking(root: &Root, path: &str, absent: &str, source: &str) {
    let absent = format!("/absent/{absent}");
    root.library(&absent, "", &[]);
    root.library(path, source, &[&absent]);
    root.remove(&absent);
}

#[track_caller]
fn assert_verdict(root: &Root, options: &CheckOptions, verdict: &str, alarms: &str) {
    let report = root.check(options);
    let binaries = report.binaries;
    let expected = format!("{verdict}: {binaries} binaries{alarms}");
    assert_eq!(report.summary(), expected, "{}", report.to_text());
}

#[test]
fn plugins_for_a_cluster_share_one_line_and_verbose_has_each() {
    let root = Root::with_glibc();
    lacking(&root, &format!("{PACKAGE}/mpi.so"), "libmpi.so.40", "");
    lacking(&root, &format!("{PACKAGE}/ib.so"), "libmlx5.so.1", "");
    assert_verdict(&root, &plain(), "passed", "");

    let report = root.check(&plain());
    assert_eq!(report.findings.len(), 2);
    let brief = report.to_text();
    assert!(
        brief.contains("lack a library: ib.so, mpi.so\n") && !brief.contains("libmpi"),
        "{brief}"
    );
    let verbose = report.render(Style::Text, Detail::Verbose);
    assert!(verbose.contains("mpi.so needs libmpi.so.40"), "{verbose}");
}

#[test]
fn what_may_be_the_point_of_a_package_is_not_folded() {
    let path = format!("{PACKAGE}/core.so");
    for (absent, source) in [
        ("libgomp.so.1", ""),
        ("libmpi.so.40", "void PyInit_core() {}"),
    ] {
        let root = Root::with_glibc();
        lacking(&root, &path, absent, source);
        assert_verdict(&root, &plain(), "passed", ", 1 warning");
    }

    let root = Root::with_glibc();
    lacking(&root, &path, "libmpi.so.40", "");
    let built = CheckOptions {
        built: strings(&[&path]),
        ..plain()
    };
    assert_verdict(&root, &built, "failed", ", 1 failure");
}

#[test]
fn debians_own_plugins_may_lack_what_it_only_recommends() {
    let plugin = "/usr/lib/x86_64-linux-gnu/tc/q_atm.so";
    let root = Root::with_glibc();
    lacking(&root, plugin, "libatm.so.1", "");
    assert_verdict(&root, &plain(), "failed", ", 1 failure");

    root.write("/var/lib/dpkg/status", "");
    assert_verdict(&root, &plain(), "passed", "");
    assert_verdict(&root, &payload(plugin), "failed", ", 1 failure");

    lacking(
        &root,
        "/usr/lib/x86_64-linux-gnu/libx.so.1",
        "liby.so.1",
        "",
    );
    lacking(&root, "/usr/lib/app/plugin.so", "liby.so.1", "");
    assert_verdict(&root, &plain(), "failed", ", 2 failures");
}

#[test]
fn a_program_may_put_its_own_folder_on_the_search_path() {
    let plugin = "/usr/lib/app/gpu/plugin.so";
    let root = Root::with_glibc();
    root.library("/usr/lib/app/libbase.so", "", &[]);
    root.library(plugin, "", &["/usr/lib/app/libbase.so"]);
    assert_verdict(&root, &plain(), "failed", ", 1 failure");

    root.program("/usr/bin/app", &[]);
    assert_eq!(
        root.warnings(&plain()),
        [
            "/usr/lib/app/gpu has plugins that load only if /usr/bin/app sets LD_LIBRARY_PATH for them"
        ]
    );
    assert_verdict(&root, &plain(), "passed", ", 1 warning");

    let launched_with = |folder| CheckOptions {
        library_path: strings(&[folder]),
        ..plain()
    };
    assert_verdict(&root, &launched_with("/usr/lib/app"), "passed", "");
    assert_verdict(&root, &launched_with("/other"), "failed", ", 1 failure");
    let built = CheckOptions {
        built: strings(&[plugin]),
        ..plain()
    };
    assert_verdict(&root, &built, "failed", ", 1 failure");

    root.remove("/usr/lib/app/libbase.so");
    assert_verdict(&root, &plain(), "failed", ", 1 failure");
}

#[test]
fn a_wheel_holds_copies_in_place_of_links() {
    for (folder, alarms) in [(PACKAGE, ""), ("/opt", ", 1 warning")] {
        let root = Root::with_glibc();
        let library = format!("{folder}/libx.so.1");
        root.library(&library, "", &[]);
        root.write(&format!("{folder}/libx.so"), root.read(&library));
        assert_verdict(&root, &plain(), "passed", alarms);
    }
}

#[test]
fn nvidias_libraries_are_native_on_the_gpus_that_they_were_made_for() {
    let code = fatbins(&["sm_80 sm_90 compute_90", "sm_80"]);
    let root = Root::with_glibc();
    root.library_with_section("/cuda/libcublas.so.13", ".nv_fatbin", &code);
    let on = |gpu| root.check(&targets(&format!("sm_{gpu}"))).gpu["/cuda"][&Target::Sm(gpu)];
    assert_eq!(on(90), Coverage::Native);
    assert_verdict(&root, &targets("sm_90"), "passed", "");
    assert_eq!(on(120), Coverage::Partial);
    assert_verdict(&root, &targets("sm_120"), "passed", ", 1 warning");
    assert_verdict(&root, &targets("sm_75"), "failed", ", 2 failures");

    root.library_with_section(
        "/cuda/libcufile.so.0",
        ".nv_fatbin",
        &fatbins(&["compute_86"]),
    );
    assert_eq!(on(90), Coverage::Native);
    assert_verdict(&root, &targets("sm_90"), "passed", "");

    root.library_with_section("/cuda/libother.so", ".nv_fatbin", &code);
    assert_eq!(on(90), Coverage::Partial);
    assert_verdict(&root, &targets("sm_90"), "passed", ", 1 warning");
}

#[test]
fn one_line_lists_the_gpus_for_which_nothing_would_fail() {
    let root = Root::with_glibc();
    let ours = fatbins(&["sm_70 sm_75 sm_80 compute_90", "sm_80 sm_70 compute_90"]);
    let others = fatbins(&["sm_75 sm_80 sm_90"]);
    root.library_with_section("/a/liba.so", ".nv_fatbin", &ours);
    root.library_with_section("/b/libb.so", ".nv_fatbin", &others);
    let text = root.check(&plain()).to_text();
    assert!(
        text.contains("GPUs: sm_75, sm_80; with JIT, sm_90\n"),
        "{text}"
    );

    root.library_with_section(
        "/a/liba.so",
        ".nv_fatbin",
        &fatbins(&["sm_75 sm_80", "sm_80"]),
    );
    let text = root.check(&plain()).to_text();
    assert!(text.contains("GPUs: sm_80; in part, sm_75\n"), "{text}");
}
