//! `check` on folders, and on images that another tool built.

use dunnage_testkit::have;
use serde_json::json;

use crate::support::Project;

/// `root/app/main` needs `libdep.so`, which is in `root/opt/lib`, and the host's C library.
fn with_root() -> Project {
    let project = Project::new();
    project.sh("mkdir -p root/app root/opt/lib
        echo 'void dep() {}' | cc -shared -xc - -o root/opt/lib/libdep.so
        echo 'void dep(); int main() { dep(); }' | cc -xc - -Lroot/opt/lib -ldep -o root/app/main");
    project
}

/// The same files as `oci:layout:v1`, with the host's loader and C library, by umoci.
fn with_image() -> Project {
    let project = with_root();
    project.sh(
        "for file in $(ldd /bin/true | grep -o '/[^ ]*'); do install -D $file root$file; done
        umoci init --layout layout
        umoci new --image layout:v1
        umoci insert --rootless --image layout:v1 root /
        umoci config --image layout:v1 --config.cmd main --config.env PATH=/app",
    );
    project
}

#[test]
fn a_folder_is_checked_as_its_launcher_and_host_would_run_it() {
    let project = with_root();
    project
        .try_sh("dunnage check ./root")
        .expect(1, &["needs the interpreter", "--host-library libc.so.6"]);
    let on_host = "dunnage check ./root --host-library libc.so.6";
    project.try_sh(on_host).expect(
        1,
        &[
            "/app/main needs libdep.so, which is not found",
            "--library-path /opt/lib",
        ],
    );
    let launched = format!("{on_host} --library-path /opt/lib");
    let checks = &project.json(&launched)["checks"];
    assert_eq!(
        (&checks["libraries"], &checks["gpu"]),
        (&json!("passed"), &json!("not run"))
    );
    project
        .try_sh(&format!("{launched} --markdown"))
        .expect(0, &["| libraries | passed |"]);
    project
        .try_sh(&format!("{launched} --arch 'SM_90, cpu'"))
        .expect(1, &["no folder that serves sm_90"]);
}

#[test]
fn an_image_is_checked_with_its_own_environment_in_every_form() {
    if !have("umoci") || !have("skopeo") {
        return;
    }
    let project = with_image();
    project
        .try_sh("dunnage check oci:layout:v1")
        .expect(1, &["/app/main needs libdep.so"]);
    project.sh("umoci config --image layout:v1 --config.env LD_LIBRARY_PATH=/opt/lib");
    let report = project.json("dunnage check oci:layout:v1");
    assert_eq!(report["checks"]["entrypoint"], "passed");
    for (form, flags) in [
        ("oci-archive:o.tar", ""),
        ("docker-archive:d.tar", ""),
        ("oci:zstd:v1", "--dest-compress-format zstd"),
    ] {
        project.sh(&format!(
            "skopeo --insecure-policy copy -q {flags} oci:layout:v1 {form}"
        ));
        assert_eq!(
            project.json(&format!(
                "DUNNAGE_CACHE=$(mktemp -dp .) dunnage check {form}"
            )),
            report,
            "{form}"
        );
    }
    project.sh("umoci insert --rootless --image layout:v1 --whiteout /opt/lib/libdep.so");
    project
        .try_sh("dunnage check oci:layout:v1")
        .expect(1, &["/app/main needs libdep.so"]);
}

#[test]
fn what_cannot_be_read_is_status_2_and_names_the_cause() {
    if !have("umoci") {
        return;
    }
    let project = with_image();
    project
        .try_sh("dunnage check ./absent")
        .expect(2, &["absent"]);
    project
        .try_sh("dunnage check ./root --arch sm90")
        .expect(2, &["did you mean sm_90?"]);
    project.sh("truncate -s 9000 layout/blobs/sha256/$(ls -S layout/blobs/sha256 | head -1)");
    project
        .try_sh("dunnage check oci:layout:v1")
        .expect(2, &["truncated"]);
}

#[test]
fn a_name_cannot_write_to_the_terminal() {
    let project = Project::new();
    project.sh("mkdir root; ln -s nowhere \"root/$(printf '\\033[2J\\nfake\\377')\"");
    for flag in ["", "--markdown", "--json"] {
        let printed = project.sh(&format!("dunnage check ./root {flag}"));
        assert!(
            printed.contains("fake") && !printed.contains('\x1b') && !printed.contains("\nfake"),
            "{printed}"
        );
    }
}
