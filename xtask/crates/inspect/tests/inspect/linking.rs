//! The ways in which an ELF program or plugin fails to load.

use std::collections::BTreeSet;
use std::process::Command;

use dunnage_inspect::{CheckOptions, Dlopen, Severity, Status, closure};

use crate::support::*;

const ORIGIN: &str = "-Wl,--enable-new-dtags,-rpath,$ORIGIN";

/// `/app/main` needs `liba.so`, which needs `libb.so`, all in one folder.
fn chain_of_three(main_flag: &str, liba_flags: &[&str]) -> Root {
    let root = Root::with_glibc();
    root.library("/app/libb.so", "void b() {}", &[]);
    root.library(
        "/app/liba.so",
        "void b(); void a() { b(); }",
        &[&["/app/libb.so"], liba_flags].concat(),
    );
    root.program("/app/main", &["/app/liba.so", main_flag]);
    root
}

fn opening(library: &str, symbols: &[&str]) -> CheckOptions {
    let declared = Dlopen {
        by: "/app/main".into(),
        library: library.into(),
        symbols: strings(symbols),
    };
    CheckOptions {
        dlopen: vec![declared],
        ..plain()
    }
}

#[test]
fn runpath_is_not_inherited_and_the_finding_says_why() {
    let root = chain_of_three(ORIGIN, &[]);
    let report = root.check(&plain());
    assert_eq!(
        findings(&report, Severity::Failure),
        ["/app/liba.so needs libb.so, which is not found"]
    );
    let finding = &report.findings[0];
    assert_eq!(finding.chain, ["/app/main", "/app/liba.so"]);
    assert!(
        finding.searched.contains(&format!("{SYSTEM} (default)")),
        "{:?}",
        finding.searched
    );
    assert!(
        finding
            .hint
            .as_ref()
            .unwrap()
            .ends_with("--library-path /app")
    );

    assert_eq!(
        root.failures(&CheckOptions {
            library_path: strings(&["/app"]),
            ..plain()
        }),
        NONE
    );
    assert_eq!(
        root.failures(&CheckOptions {
            env: strings(&["LD_LIBRARY_PATH=/x:/app"]),
            ..plain()
        }),
        NONE
    );
    assert_eq!(
        chain_of_three("-Wl,--disable-new-dtags,-rpath,$ORIGIN", &[]).failures(&plain()),
        NONE
    );
}

#[test]
fn a_plugin_needs_its_own_way_to_its_siblings() {
    let root = chain_of_three(ORIGIN, &[]);
    root.remove("/app/main");
    assert_eq!(
        root.failures(&plain()),
        ["/app/liba.so needs libb.so, which is not found"]
    );
}

#[test]
fn a_plugin_may_lean_on_what_a_program_has_loaded() {
    let root = chain_of_three(ORIGIN, &[ORIGIN]);
    root.library(
        "/plugins/plugin.so",
        "void b(); void a(); void p() { a(); b(); }",
        &["/app/libb.so"],
    );
    let report = root.check(&plain());
    assert!(report.passed());
    assert!(
        findings(&report, Severity::Warning)[0]
            .ends_with("has loaded it already, such as /app/main")
    );
    // That program is a guess, so it is not to blame for the plugin's faults.
    root.library("/sdk/libgone.so", "", &[]);
    root.library(
        "/plugins/plugin.so",
        "",
        &["/app/libb.so", "/sdk/libgone.so"],
    );
    assert_eq!(
        root.failures(&plain()),
        ["/plugins/plugin.so needs libgone.so, which is not found"]
    );
    assert_eq!(
        root.failures(&CheckOptions {
            payload: Some(strings(&["/app/main"])),
            ..plain()
        }),
        NONE
    );
}

#[test]
fn python_and_java_open_libraries_that_their_extensions_then_name() {
    let root = Root::with_glibc();
    root.library("/py/site-packages/core/lib/libcore.so", "", &[]);
    root.library(
        "/py/site-packages/vision/_C.so",
        "void PyInit__C() {}",
        &["/py/site-packages/core/lib/libcore.so"],
    );
    root.library("/jre/lib/server/libjvm.so", "", &[]);
    root.library("/jre/lib/libnet.so", "", &["/jre/lib/server/libjvm.so"]);
    assert_eq!(root.failures(&plain()), NONE);
    root.library("/libgl.so", "", &[]);
    root.library("/py/site-packages/core/lib/libcore.so", "", &["/libgl.so"]);
    assert_eq!(
        root.failures(&plain()),
        ["/py/site-packages/core/lib/libcore.so needs libgl.so, which is not found"]
    );
    // An extension whose own library is absent may be an optional one.
    root.remove("/py/site-packages/core/lib/libcore.so");
    let warnings = findings(&root.check(&plain()), Severity::Warning);
    assert_eq!(
        warnings,
        ["/py/site-packages/vision/_C.so needs libcore.so, which is not found"]
    );
}

#[test]
fn what_a_needed_library_needs_must_ship_too() {
    let root = chain_of_three(ORIGIN, &[ORIGIN]);
    assert_eq!(root.failures(&plain()), NONE);
    root.remove("/app/libb.so");
    assert_eq!(
        root.failures(&plain()),
        ["/app/liba.so needs libb.so, which is not found"]
    );
    assert_eq!(
        root.failures(&CheckOptions {
            host_libraries: strings(&["libb.so"]),
            ..plain()
        }),
        NONE
    );
    root.write("/app/libb.so", "INPUT(libb.so.1)");
    assert_eq!(
        root.failures(&plain()),
        ["/app/liba.so needs libb.so, but /app/libb.so is not a shared library"]
    );
}

#[test]
fn a_folder_in_ld_so_conf_counts_only_through_the_cache() {
    let root = chain_of_three("-O", &[]);
    root.write("/etc/ld.so.conf", "/app\n");
    assert_eq!(
        root.failures(&plain())[1],
        "/app/main needs liba.so, which is not found"
    );
    if has(&["unshare", "--map-root-user", "/sbin/ldconfig", "--version"]) {
        for format in ["new", "compat"] {
            run(Command::new("unshare")
                .args(["--map-root-user", "/sbin/ldconfig", "-c", format, "-r"])
                .arg(root.path()));
            assert_eq!(root.failures(&plain()), NONE);
        }
    }
}

#[test]
fn a_library_must_have_the_symbol_versions_that_were_linked_against() {
    let root = Root::with_glibc();
    root.library(
        "/app/libv.so",
        "void f() {}",
        &[&root.versions("V1 {}; V2 { f; } V1;")],
    );
    root.compile(
        "cc",
        "/app/main",
        "void f(); int main() { f(); }",
        &["/app/libv.so", ORIGIN],
    );
    assert_eq!(root.failures(&plain()), NONE);
    root.library(
        "/app/libv.so",
        "void f() {}",
        &[&root.versions("V1 { f; }; OTHER_7 {};")],
    );
    assert_eq!(
        root.failures(&plain()),
        ["/app/main needs version V2 of libv.so, but /app/libv.so ends at V1"]
    );
    root.library(
        "/app/libv.so",
        "void f() {}",
        &[&root.versions("V1 { f; }; V2 {} V1;")],
    );
    assert_eq!(
        root.failures(&plain()),
        ["/app/main uses f@V2, which nothing that is loaded defines"]
    );
}

#[test]
fn a_build_against_a_newer_glibc_fails_and_shows_its_floor() {
    let root = Root::with_glibc();
    root.library(
        "/sdk/libc.so.6",
        "void strlcpy() {}",
        &[
            "-nostdlib",
            "-w",
            &root.versions("GLIBC_2.99 { strlcpy; };"),
        ],
    );
    root.library(
        "/app/libnew.so",
        "void strlcpy(); void f() { strlcpy(); }",
        &["-nostdlib", "-w", "/sdk/libc.so.6"],
    );
    root.remove("/sdk/libc.so.6");
    let report = root.check(&plain());
    assert!(
        findings(&report, Severity::Failure)[0]
            .starts_with("/app/libnew.so needs version GLIBC_2.99 of libc.so.6")
    );
    assert_eq!(report.glibc_floor.unwrap().version, "2.99");
}

#[test]
fn an_undefined_symbol_fails_unless_a_host_program_could_define_it() {
    let root = chain_of_three(ORIGIN, &[ORIGIN]);
    root.library("/app/libb.so", "", &[]);
    assert_eq!(
        root.failures(&plain()),
        ["/app/liba.so uses b, which nothing that is loaded defines"]
    );
    root.remove("/app/main");
    assert_eq!(
        root.failures(&plain()),
        ["/app/liba.so uses b, which nothing in the image defines"]
    );
    root.compile(
        "cc",
        "/bin/host",
        "void b() {} int main() {}",
        &["-rdynamic"],
    );
    assert_eq!(root.failures(&plain()), NONE);

    root.library(
        "/app/adapter.so",
        "void MPI_Init(); __attribute__((weak)) void w(); void f() { MPI_Init(); w(); }",
        &[],
    );
    let warnings = findings(&root.check(&plain()), Severity::Warning);
    assert_eq!(
        warnings,
        ["/app/adapter.so uses MPI_Init, which nothing in the image defines"]
    );
}

#[test]
fn the_driver_comes_from_the_host_and_a_stub_must_not_hide_it() {
    let root = Root::with_glibc();
    root.library(
        "/cuda/stubs/libcuda.so",
        "void cuInit() {}",
        &["-Wl,-soname,libcuda.so.1"],
    );
    root.compile(
        "cc",
        "/app/main",
        "void cuInit(); int main() { cuInit(); }",
        &["/cuda/stubs/libcuda.so"],
    );
    assert_eq!(root.failures(&plain()), NONE);
    root.link(&format!("{SYSTEM}/libcuda.so.1"), "/cuda/stubs/libcuda.so");
    let hidden = ["/cuda/stubs/libcuda.so is a stub of NVIDIA's driver, and hides the host's"];
    assert_eq!(root.failures(&plain()), hidden);
    // One that opens the driver at run time fares no better.
    root.program("/app/main", &[]);
    assert_eq!(root.failures(&plain()), hidden);
}

#[test]
fn flattened_links_are_reported_and_fail_when_both_copies_load() {
    let root = Root::with_glibc();
    root.library("/app/libx.so.1", "", &[]);
    root.write("/app/libx.so", root.read("/app/libx.so.1"));
    root.program("/app/main", &["/app/libx.so.1", ORIGIN]);
    let warnings = findings(&root.check(&plain()), Severity::Warning);
    assert_eq!(
        warnings,
        ["/app/libx.so.1 has the same SONAME, libx.so.1, as /app/libx.so"]
    );
    let failures = root.failures(&opening("libx.so", &[]));
    assert_eq!(
        failures,
        ["/app/libx.so is loaded as well as /app/libx.so.1, and both are libx.so.1"]
    );
}

#[test]
fn declared_libraries_and_their_symbols_must_be_there() {
    let root = chain_of_three(ORIGIN, &[ORIGIN]);
    root.program("/app/main", &[ORIGIN]);
    assert_eq!(root.check(&plain()).statuses()["dlopen"], Status::NotRun);
    assert_eq!(
        root.check(&opening("liba.so", &["a", "b"])).statuses()["dlopen"],
        Status::Passed
    );
    assert_eq!(root.failures(&opening("libcuda.so.1", &["cuInit"])), NONE);
    assert_eq!(
        root.failures(&opening("libplugin.so", &[])),
        ["/app/main opens libplugin.so, which is not found"]
    );
    let failures = root.failures(&opening("/app/libb.so", &["a", "b", "c"]));
    assert_eq!(
        failures,
        ["/app/main looks up a, c in /app/libb.so, which does not define them"]
    );
}

#[test]
fn a_broken_link_fails_only_where_it_stands_for_a_library() {
    let root = Root::empty();
    root.link("/etc/mtab", "/proc/mounts");
    root.link("/models", "/mnt/models");
    root.link("/lib/libx.so.1", "libx.so.1.2");
    let report = root.check(&plain());
    assert_eq!(
        findings(&report, Severity::Failure),
        ["/lib/libx.so.1 is a link to libx.so.1.2, which is not in the image"]
    );
    assert_eq!(
        findings(&report, Severity::Warning),
        ["/models is a link to /mnt/models, which is not in the image"]
    );
}

#[test]
fn the_entrypoint_must_be_able_to_start() {
    let root = Root::with_glibc();
    let failures = |name: &str| {
        root.failures(&CheckOptions {
            entrypoint: Some(name.into()),
            ..plain()
        })
    };
    root.program("/usr/bin/main", &[]);
    root.write("/start", "#!/usr/bin/main -x\n");
    assert_eq!([failures("main"), failures("./start")].concat(), NONE);
    assert_eq!(
        failures("start"),
        ["start is the entrypoint, but is not in the image"]
    );
    root.write("/start", "#!/usr/bin/main\r\n");
    assert_eq!(
        failures("/start"),
        ["/start has a carriage return in its #! line"]
    );
    root.write("/start", "#!/bin/sh\n");
    assert_eq!(
        failures("/start"),
        ["/start is run by /bin/sh, which is not in the image"]
    );
    root.chmod("/usr/bin/main", 0o644);
    assert_eq!(
        failures("main"),
        ["/usr/bin/main is to be started, but is not executable"]
    );
}

#[test]
fn a_file_for_another_machine_fails_where_it_is_meant_to_run() {
    let root = Root::with_glibc();
    root.program("/main", &[]);
    root.write("/other", for_another_machine(root.read("/main")));
    assert_eq!(root.failures(&plain()), NONE);
    let failures = root.failures(&CheckOptions {
        entrypoint: Some("/other".into()),
        ..plain()
    });
    assert!(
        failures[0].starts_with("/other is for riscv64, and the image is for"),
        "{failures:?}"
    );
}

#[test]
fn without_a_c_library_the_host_must_supply_one() {
    let root = Root::empty();
    root.library("/libone.so", "", &["-lm"]);
    root.library("/libtwo.so", "", &[]);
    root.program("/main", &[]);
    let interpreter = format!(
        "/main needs the interpreter {}, which is not in the image",
        glibc_loader()
    );
    assert_eq!(
        root.failures(&plain()),
        [
            "/libone.so needs libc.so.6, which is not found",
            &interpreter
        ]
    );
    assert_eq!(
        root.failures(&CheckOptions {
            host_libraries: strings(&["libc.so.6"]),
            ..plain()
        }),
        NONE
    );
}

#[test]
fn a_fault_in_the_base_fails_only_a_payload_that_meets_it() {
    let root = chain_of_three(ORIGIN, &[]);
    root.program("/ours", &[]);
    let options = CheckOptions {
        payload: Some(strings(&["/ours"])),
        ..plain()
    };
    let report = root.check(&options);
    assert_eq!((report.passed(), report.base.len()), (true, 1));
    root.library(
        "/ours",
        "",
        &["/app/liba.so", "-Wl,--enable-new-dtags,-rpath,/app"],
    );
    assert_eq!(
        root.failures(&options),
        ["/app/liba.so needs libb.so, which is not found"]
    );
}

#[test]
fn a_library_that_was_cut_short_is_named() {
    let root = chain_of_three(ORIGIN, &[ORIGIN]);
    root.write("/app/libb.so", &root.read("/app/libb.so")[..2000]);
    let failures = root.failures(&plain());
    assert!(failures[0].starts_with(
        "/app/liba.so needs libb.so, but /app/libb.so is damaged: it is cut short at 2000"
    ));
}

#[test]
fn names_stay_text() {
    let root = Root::empty();
    root.link("/\x1b[2J|<b>", "[x](y)\n# z");
    let report = root.check(&plain());
    assert!(
        report
            .to_text()
            .contains(r"/\u{1b}[2J|<b> is a link to [x](y)\n# z")
    );
    assert!(
        report
            .to_markdown()
            .contains(r"- /\\u{1b}\[2J\|\<b\> is a link to \[x\](y)\\n\# z")
    );
}

#[test]
fn a_closure_has_every_link_on_the_way_and_nothing_else() {
    let root = Root::empty();
    root.library("/real/libdep.so.1.0", "", &["-Wl,-soname,libdep.so.1"]);
    root.link("/real/libdep.so.1", "libdep.so.1.0");
    root.link("/real/libdep.so", "libdep.so.1");
    root.link("/deps", "real");
    root.library("/lib/libsibling.so", "", &[]);
    root.library("/lib/libunused.so", "", &[]);
    root.library("/lib/libcuda.so.1", "", &[]);
    let needs = [
        "/real/libdep.so.1",
        "/lib/libsibling.so",
        "/lib/libcuda.so.1",
    ];
    root.library(
        "/lib/libtop.so.2.1",
        "",
        &[
            &needs[..],
            &["-Wl,-soname,libtop.so.2,-rpath,$ORIGIN/../deps"],
        ]
        .concat(),
    );
    root.link("/lib/libtop.so.2", "libtop.so.2.1");
    let expected: BTreeSet<_> = strings(&[
        "/deps",
        "/lib/libsibling.so",
        "/lib/libtop.so.2",
        "/lib/libtop.so.2.1",
        "/real/libdep.so.1",
        "/real/libdep.so.1.0",
    ]);
    assert_eq!(
        closure(&root.facts(), "/lib/libtop.so.2.1", &plain()).unwrap(),
        expected
    );
    assert!(closure(&root.facts(), "/lib/libnone.so", &plain()).is_err());
}
