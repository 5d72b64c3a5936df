//! What hides the host's driver.

use dunnage_inspect::CheckOptions;

use crate::formats::fatbins;
use crate::support::*;

const COMPAT: &str = "/cuda/compat/libcuda.so.575.57.08";
const HIDES: &str =
    "/cuda/compat/libcuda.so.575.57.08 is a copy of NVIDIA's driver, and hides the host's";

/// A stand-in that is as large as a driver, and whose `cuInit` returns `result`.
fn add_driver(root: &Root, path: &str, result: u8) {
    let source = format!("char bulk[1 << 20] = {{1}}; int cuInit() {{ return {result}; }}");
    root.library(path, &source, &["-Wl,-soname,libcuda.so.1"]);
}

fn with_compat() -> Root {
    let root = Root::with_glibc();
    add_driver(&root, COMPAT, 1);
    root.link("/cuda/compat/libcuda.so.1", "libcuda.so.575.57.08");
    root.compile(
        "cc",
        "/app/main",
        "int cuInit(); int main() { return cuInit(); }",
        &[COMPAT],
    );
    root
}

#[test]
fn a_copy_is_reported_where_it_really_wins_over_the_hosts_driver() {
    if !can_change_root() {
        return;
    }
    for (configured, library_path) in [
        ("/other", "/other"),
        ("/cuda/compat # for old hosts", "/other"),
        ("/other", "/cuda/compat"),
    ] {
        let root = with_compat();
        root.write("/etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n");
        root.write("/etc/ld.so.conf.d/00-cuda.conf", configured);
        root.write("/etc/ld.so.conf.d/off.disabled", "/cuda/compat");
        let env = vec![format!("LD_LIBRARY_PATH={library_path}")];
        let report = root.check(&CheckOptions {
            env: env.clone(),
            ..plain()
        });

        // As the container toolkit does when a container starts.
        add_driver(&root, &format!("{SYSTEM}/libcuda.so.1"), 0);
        root.ldconfig();
        let uses_hosts_driver = root.start("/app/main", &env).status.success();

        let warnings = findings(&report, dunnage_inspect::Severity::Warning);
        if uses_hosts_driver {
            assert_eq!(warnings, NONE, "{configured} {library_path}");
        } else {
            assert_eq!(warnings, [HIDES], "{configured} {library_path}");
            let copy = &report.floors.driver_copies[0];
            assert_eq!(copy.version.as_deref(), Some("575.57.08"));
        }
    }
}

#[test]
fn a_librarys_own_search_path_and_a_preload_can_hide_it_too() {
    let root = with_compat();
    root.write("/etc/ld.so.preload", COMPAT);
    assert_eq!(root.warnings(&plain()), [HIDES]);

    root.remove("/etc/ld.so.preload");
    root.library("/cuda/libcudart.so.12", "", &["-Wl,-rpath,$ORIGIN/compat"]);
    assert_eq!(root.warnings(&plain()), [HIDES]);
}

#[test]
fn an_empty_file_in_its_place_is_reported() {
    let root = Root::with_glibc();
    root.write(&format!("{SYSTEM}/libcuda.so.1"), "");
    let found =
        "/usr/lib/libcuda.so.1 is found in place of the host's driver, and is not a shared library";
    assert!(root.warnings(&plain()).contains(&found.into()));
}

#[test]
fn a_variable_that_keeps_the_driver_out_is_reported() {
    let root = Root::with_glibc();
    root.library_with_section("/libk.so", ".nv_fatbin", &fatbins(&["sm_90"]));
    let warnings = |setting| {
        root.warnings(&CheckOptions {
            env: strings(&[setting]),
            ..plain()
        })
    };
    assert_eq!(warnings("NVIDIA_DRIVER_CAPABILITIES=compute,utility"), NONE);
    assert_eq!(
        warnings("NVIDIA_DRIVER_CAPABILITIES=utility"),
        ["the image sets NVIDIA_DRIVER_CAPABILITIES to `utility`, \
             so the host's libcuda.so.1 is not mounted"]
    );
}
