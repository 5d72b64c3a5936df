//! The ways in which a library is found, but lacks a symbol or a version.

use dunnage_inspect::Severity;

use crate::support::*;

#[test]
fn a_library_must_have_the_symbol_versions_that_were_linked_against() {
    let root = Root::with_glibc();
    let build_library = |script: &str| {
        let versions = root.version_script(script);
        root.library("/app/libv.so", "void f() {}", &[&versions]);
    };
    build_library("V1 {}; V2 { f; } V1;");
    let source = "void f(); int main() { f(); }";
    root.compile("cc", "/app/main", source, &["/app/libv.so", RUNPATH_ORIGIN]);
    assert_eq!(root.failures(&plain()), NONE);

    build_library("V1 { f; }; OTHER_7 {};");
    assert_eq!(
        root.failures(&plain()),
        ["/app/main needs version V2 of libv.so, but /app/libv.so ends at V1"]
    );

    build_library("V1 { f; }; V2 {} V1;");
    assert_eq!(
        root.failures(&plain()),
        ["/app/main uses f@V2, which nothing that is loaded defines"]
    );
}

#[test]
fn a_build_against_a_newer_glibc_fails_and_shows_its_floor() {
    let root = Root::with_glibc();
    let newer_libc = "/sdk/libc.so.6";
    let versions = root.version_script("GLIBC_2.99 { strlcpy; };");
    let source = "void strlcpy() {}";
    root.library(newer_libc, source, &["-nostdlib", "-w", &versions]);
    let source = "void strlcpy(); void f() { strlcpy(); }";
    root.library("/app/libnew.so", source, &["-nostdlib", "-w", newer_libc]);
    root.remove(newer_libc);

    let report = root.check(&plain());
    let failures = findings(&report, Severity::Failure);
    assert!(failures[0].starts_with("/app/libnew.so needs version GLIBC_2.99 of libc.so.6"));
    assert_eq!(report.glibc_floor.unwrap().version, "2.99");
}

#[test]
fn an_undefined_symbol_fails_unless_a_host_program_could_define_it() {
    let root = Root::with_sound_chain();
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

    let source = "void b() {} int main() {}";
    root.compile("cc", "/bin/host", source, &["-rdynamic"]);
    assert_eq!(root.failures(&plain()), NONE);

    // A plugin that links only to the C runtime gets a warning, and a weak symbol not even that.
    let source = "void MPI_Init();
                  __attribute__((weak)) void w();
                  void f() { MPI_Init(); w(); }";
    root.library("/app/adapter.so", source, &[]);
    assert_eq!(
        root.warnings(&plain()),
        ["/app/adapter.so uses MPI_Init, which nothing in the image defines"]
    );
}
