//! The ways in which a macOS artifact fails to load.

use dunnage_inspect::{CheckOptions, Coverage, Severity, Status, Target};

use crate::formats::{MachO, metallib, universal};
use crate::support::*;

const LIBRARY: MachO = MachO {
    install_name: Some("@rpath/libk.dylib"),
    ..MachO::PROGRAM
};

/// `/bin/main`, which uses Metal and needs `/lib/libk.dylib`.
fn artifact() -> Root {
    let main = MachO {
        needed: &[
            "@rpath/libk.dylib",
            "/usr/lib/libSystem.B.dylib",
            "/System/Library/Frameworks/Metal.framework/Metal",
        ],
        rpaths: &["@executable_path/../lib"],
        ..MachO::PROGRAM
    };
    let root = Root::empty();
    root.write("/bin/main", main.bytes());
    root.write("/lib/libk.dylib", LIBRARY.bytes());
    root
}

#[test]
fn libraries_resolve_through_rpaths_and_the_system() {
    let root = artifact();
    assert_eq!(root.check(&plain()).findings, []);

    let library = MachO {
        needed: &["@loader_path/libdep.dylib", "/opt/homebrew/libz.dylib"],
        ..LIBRARY
    };
    let dependency = MachO {
        install_name: Some("libdep.dylib"),
        ..LIBRARY
    };
    root.write("/lib/libk.dylib", library.bytes());
    root.write("/lib/libdep.dylib", dependency.bytes());
    assert_eq!(
        root.failures(&plain()),
        ["/lib/libk.dylib needs /opt/homebrew/libz.dylib, which is not found"]
    );
}

#[test]
fn code_must_be_for_arm64_and_signed() {
    let root = artifact();
    let unsigned = MachO {
        is_signed: false,
        ..LIBRARY
    };
    let intel = MachO {
        is_arm: false,
        ..unsigned
    };

    let both = universal(&[LIBRARY.bytes(), intel.bytes()]);
    root.write("/lib/libk.dylib", both);
    assert_eq!(root.failures(&plain()), NONE);

    root.write("/lib/libk.dylib", intel.bytes());
    assert_eq!(
        root.failures(&plain())[1],
        "/lib/libk.dylib is for amd64, and the image is for arm64"
    );

    root.write("/lib/libk.dylib", unsigned.bytes());
    assert_eq!(
        root.failures(&plain()),
        ["/lib/libk.dylib is not signed, and Apple Silicon runs only signed code"]
    );
}

#[test]
fn a_metallib_must_not_be_newer_than_the_deployment_target() {
    let root = artifact();
    root.write("/lib/k.metallib", metallib(14));
    assert_eq!(root.check(&targets("metal")).findings, []);

    root.write("/lib/k.metallib", metallib(26));
    let report = root.check(&targets("metal"));
    assert_eq!(
        findings(&report, Severity::Failure),
        ["/lib/k.metallib needs macOS 26.0, but /bin/main is built for 14.0"]
    );
    assert_eq!(report.macos_floor.unwrap().version, "26.0");
}

#[test]
fn shader_source_serves_metal_and_without_any_the_check_never_passes() {
    let root = artifact();
    assert_eq!(root.status("gpu", &targets("metal")), Status::NotRun);

    let built = CheckOptions {
        built: strings(&["/bin/main"]),
        ..targets("metal")
    };
    assert_eq!(
        root.failures(&built),
        ["the image has no folder that serves metal"]
    );

    root.write("/lib/k.metal", "kernel void k() {}");
    let report = root.check(&built);
    assert_eq!(report.statuses()["gpu"], Status::Passed);
    assert_eq!(report.gpu["/lib"][&Target::Metal], Coverage::JitOnly);
}
