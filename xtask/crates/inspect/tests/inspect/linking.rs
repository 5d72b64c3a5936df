//! The ways in which an ELF program or plugin fails to find its libraries.

use std::process::Command;

use dunnage_inspect::{CheckOptions, Severity, Status};

use crate::support::*;

const LIBB_NOT_FOUND: [&str; 1] = ["/app/liba.so needs libb.so, which is not found"];

#[test]
fn runpath_is_not_inherited_and_the_finding_says_why() {
    let root = Root::with_chain(&[RUNPATH_ORIGIN], &[]);
    let report = root.check(&plain());
    assert_eq!(findings(&report, Severity::Failure), LIBB_NOT_FOUND);

    let finding = &report.findings[0];
    assert_eq!(finding.chain, ["/app/main", "/app/liba.so"]);
    let default_folder = format!("{SYSTEM} (default)");
    assert!(finding.searched.contains(&default_folder), "{finding:?}");
    let hint = finding.hint.as_ref().unwrap();
    assert!(hint.ends_with("--library-path /app"), "{hint}");

    let with_launcher = CheckOptions {
        library_path: strings(&["/app"]),
        ..plain()
    };
    assert_eq!(root.failures(&with_launcher), NONE);

    let with_variable = CheckOptions {
        env: strings(&["LD_LIBRARY_PATH=/x:/app"]),
        ..plain()
    };
    assert_eq!(root.failures(&with_variable), NONE);
}

#[test]
fn rpath_is_inherited() {
    let root = Root::with_chain(&["-Wl,--disable-new-dtags,-rpath,$ORIGIN"], &[]);
    assert_eq!(root.failures(&plain()), NONE);
}

#[test]
fn a_plugin_needs_its_own_way_to_its_siblings() {
    let root = Root::with_chain(&[RUNPATH_ORIGIN], &[]);
    root.remove("/app/main");
    assert_eq!(root.failures(&plain()), LIBB_NOT_FOUND);
}

#[test]
fn a_plugin_may_lean_on_what_a_program_has_loaded() {
    let root = Root::with_sound_chain();
    let plugin = "/plugins/plugin.so";
    let source = "void b(); void a(); void p() { a(); b(); }";
    root.library(plugin, source, &["/app/libb.so"]);
    let report = root.check(&plain());
    assert!(report.passed());
    let warnings = findings(&report, Severity::Warning);
    assert!(warnings[0].ends_with("has loaded it already, such as /app/main"));

    // That program is a guess, so it is not to blame for the plugin's faults.
    root.library("/sdk/libgone.so", "", &[]);
    root.library(plugin, "", &["/app/libb.so", "/sdk/libgone.so"]);
    assert_eq!(
        root.failures(&plain()),
        ["/plugins/plugin.so needs libgone.so, which is not found"]
    );
    assert_eq!(root.failures(&payload("/app/main")), NONE);
}

#[test]
fn python_and_java_open_libraries_that_their_extensions_then_name() {
    let root = Root::with_glibc();
    let core = "/py/site-packages/core/lib/libcore.so";
    let extension = "/py/site-packages/vision/_C.so";
    root.library(core, "", &[]);
    root.library(extension, "void PyInit__C() {}", &[core]);
    root.library("/jre/lib/server/libjvm.so", "", &[]);
    root.library("/jre/lib/libnet.so", "", &["/jre/lib/server/libjvm.so"]);
    assert_eq!(root.failures(&plain()), NONE);

    root.library("/libgl.so", "", &[]);
    root.library(core, "", &["/libgl.so"]);
    assert_eq!(
        root.failures(&plain()),
        [format!("{core} needs libgl.so, which is not found")]
    );

    // An extension whose own library is absent may be an optional one.
    root.remove(core);
    assert_eq!(
        root.warnings(&plain()),
        [format!("{extension} needs libcore.so, which is not found")]
    );
}

#[test]
fn what_a_needed_library_needs_must_ship_too() {
    let root = Root::with_sound_chain();
    assert_eq!(root.failures(&plain()), NONE);

    root.remove("/app/libb.so");
    assert_eq!(root.failures(&plain()), LIBB_NOT_FOUND);
    assert_eq!(root.failures(&host_library("libb.so")), NONE);

    let linker_script = "INPUT(libb.so.1)";
    root.write("/app/libb.so", linker_script);
    assert_eq!(
        root.failures(&plain()),
        ["/app/liba.so needs libb.so, but /app/libb.so is not a shared library"]
    );
}

#[test]
fn a_folder_in_ld_so_conf_counts_only_through_the_cache() {
    let root = Root::with_chain(&[], &[]);
    root.write("/etc/ld.so.conf", "/app\n");
    assert_eq!(
        root.failures(&plain())[1],
        "/app/main needs liba.so, which is not found"
    );

    if !can_run(&["unshare", "--map-root-user", "/sbin/ldconfig", "--version"]) {
        return;
    }
    for format in ["new", "compat"] {
        run(Command::new("unshare")
            .args(["--map-root-user", "/sbin/ldconfig", "-c", format, "-r"])
            .arg(root.path()));
        assert_eq!(root.failures(&plain()), NONE);
    }
}

#[test]
fn the_driver_comes_from_the_host_and_a_stub_must_not_hide_it() {
    let root = Root::with_glibc();
    let stub = "/cuda/stubs/libcuda.so";
    root.library(stub, "void cuInit() {}", &["-Wl,-soname,libcuda.so.1"]);
    let source = "void cuInit(); int main() { cuInit(); }";
    root.compile("cc", "/app/main", source, &[stub]);
    assert_eq!(root.failures(&plain()), NONE);

    root.link(&format!("{SYSTEM}/libcuda.so.1"), stub);
    let hidden = ["/cuda/stubs/libcuda.so is a stub of NVIDIA's driver, and hides the host's"];
    assert_eq!(root.failures(&plain()), hidden);

    // A program that opens the driver at run time fares no better.
    root.program("/app/main", &[]);
    assert_eq!(root.failures(&plain()), hidden);
}

#[test]
fn declared_libraries_and_their_symbols_must_be_there() {
    let root = Root::with_sound_chain();
    root.program("/app/main", &[RUNPATH_ORIGIN]);
    assert_eq!(root.status("dlopen", &plain()), Status::NotRun);

    let with_its_needs = main_opens("liba.so", &["a", "b"]);
    assert_eq!(root.status("dlopen", &with_its_needs), Status::Passed);

    let from_the_host = main_opens("libcuda.so.1", &["cuInit"]);
    assert_eq!(root.failures(&from_the_host), NONE);

    assert_eq!(
        root.failures(&main_opens("libplugin.so", &[])),
        ["/app/main opens libplugin.so, which is not found"]
    );
    assert_eq!(
        root.failures(&main_opens("/app/libb.so", &["a", "b", "c"])),
        ["/app/main looks up a, c in /app/libb.so, which does not define them"]
    );
}

#[test]
fn a_file_for_another_machine_fails_where_it_is_meant_to_run() {
    let root = Root::with_glibc();
    root.program("/main", &[]);
    root.write("/other", for_another_machine(root.read("/main")));
    assert_eq!(root.failures(&plain()), NONE);

    let failures = root.failures(&entrypoint("/other"));
    let expected = "/other is for riscv64, and the image is for";
    assert!(failures[0].starts_with(expected), "{failures:?}");
}

#[test]
fn without_a_c_library_the_host_must_supply_one() {
    let root = Root::empty();
    root.library("/libone.so", "", &["-lm"]);
    root.library("/libtwo.so", "", &[]);
    root.program("/main", &[]);

    let loader = glibc_loader();
    assert_eq!(
        root.failures(&plain()),
        [
            "/libone.so needs libc.so.6, which is not found",
            &format!("/main needs the interpreter {loader}, which is not in the image"),
        ]
    );
    assert_eq!(root.failures(&host_library("libc.so.6")), NONE);
}

#[test]
fn a_fault_in_the_base_fails_only_a_payload_that_meets_it() {
    let root = Root::with_chain(&[RUNPATH_ORIGIN], &[]);
    root.program("/ours", &[]);
    let report = root.check(&payload("/ours"));
    assert!(report.passed());
    assert_eq!(report.base.len(), 1);

    let runpath = "-Wl,--enable-new-dtags,-rpath,/app";
    root.library("/ours", "", &["/app/liba.so", runpath]);
    assert_eq!(root.failures(&payload("/ours")), LIBB_NOT_FOUND);
}
