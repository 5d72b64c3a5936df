//! `check` on folders, and on images that another tool built.

use dunnage_store::Digest;
use dunnage_testkit::have;
use dunnage_testkit::registry::Registry;
use serde_json::{Value, json};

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
        .try_sh(&format!("{launched} --markdown --verbose"))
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

#[test]
fn a_user_that_does_not_exist_fails_check_and_image() {
    let project = Project::demo();
    project.append("images/demo.toml", "user = \"nonroot\"\n");
    project
        .try_sh("dunnage image --arch cpu")
        .expect(2, &["there is no `nonroot`"]);

    project.replace("images/demo.toml", "nonroot", "1000:1000");
    project.sh("dunnage image --arch cpu --to oci:layout:v1");
    if have("umoci") {
        project.sh("umoci config --image layout:v1 --config.user nonroot");
        project.try_sh("dunnage check oci:layout:v1").expect(
            1,
            &["runs as `nonroot`, but there is no `nonroot` in /etc/passwd"],
        );
    }
}

#[test]
fn a_path_that_is_twice_in_a_layer_is_reported() {
    if !have("umoci") {
        return;
    }
    let project = Project::new();
    project.sh("echo a > a; tar -cf twice.tar a; tar -rf twice.tar a
        umoci init --layout layout; umoci new --image layout:v1
        umoci raw add-layer --image layout:v1 twice.tar");
    project
        .try_sh("dunnage check oci:layout:v1")
        .expect(0, &["/a is listed twice in layer"]);
}

#[test]
fn a_layer_that_the_store_knows_must_still_be_in_the_layout_or_archive() {
    let project = Project::demo();
    project.sh("dunnage image --arch cpu --to oci:sound:v1
        dunnage gate oci:sound:v1 --exec true
        cp -r sound copy
        sleep 0.1
        dunnage check oci:copy:v1");
    let manifest = project.sh("cat $(grep -l image.layer.v1 sound/blobs/sha256/* | head -1)");
    let manifest: Value = serde_json::from_str(&manifest).unwrap();
    let digest = manifest["layers"][0]["digest"].as_str().unwrap();
    let blob = format!("blobs/{}", digest.replace(':', "/"));

    let is_refused = |cause: &str| {
        project.sh("tar -C copy -cf copy.tar .");
        for image in ["oci:copy:v1", "oci-archive:copy.tar"] {
            for (command, status) in [
                (format!("check {image}"), 2),
                (format!("diff oci:sound:v1 {image}"), 2),
                (format!("diff {image} oci:sound:v1"), 2),
                (format!("gate {image} --exec true"), 2),
                (format!("deploy {image} --dir installed"), 1),
            ] {
                for cache in ["", "DUNNAGE_CACHE=$(mktemp -dp .)"] {
                    project
                        .try_sh(&format!("{cache} dunnage {command}"))
                        .expect(status, &[cause]);
                }
            }
        }
    };
    project.damage(format!("copy/{blob}"), 20);
    is_refused("digest mismatch");
    project.sh(&format!("rm -f copy/{blob}"));
    is_refused("is missing");
}

#[test]
fn a_variant_is_taken_from_an_index_as_skopeo_takes_it() {
    if !have("umoci") || !have("skopeo") {
        return;
    }
    let project = Project::new();
    project.sh("umoci init --layout layout
        for name in plain v2 v3; do
            mkdir $name; ln -s $name $name/link; umoci new --image layout:$name
            umoci insert --rootless --image layout:$name $name /
            umoci config --image layout:$name --architecture amd64
        done");
    let listed: Value = serde_json::from_str(&project.read("layout/index.json")).unwrap();

    for offered in [["plain", "v3", "v2"].as_slice(), &["v3", "plain"]] {
        let mut manifests = Vec::new();
        for name in offered {
            let mut entries = listed["manifests"].as_array().unwrap().iter();
            let is_it =
                |it: &&Value| it["annotations"]["org.opencontainers.image.ref.name"] == *name;
            let mut entry = entries.find(is_it).unwrap().clone();
            entry["platform"] = json!({"os": "linux", "architecture": "amd64"});
            if *name != "plain" {
                entry["platform"]["variant"] = json!(name);
            }
            manifests.push(entry);
        }
        let media_type = "application/vnd.oci.image.index.v1+json";
        let index = json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests});
        let index = index.to_string();
        let digest = Digest::of(&index);
        project.write(&format!("layout/blobs/sha256/{}", digest.hex()), &index);
        let entry = json!({"mediaType": media_type, "digest": digest, "size": index.len()});
        let outer = json!({"schemaVersion": 2, "manifests": [entry]});
        project.write("layout/index.json", outer.to_string());

        project.sh("rm -rf chosen
            skopeo --insecure-policy --override-arch amd64 --override-variant v2 \\
                copy -q oci:layout oci:chosen");
        let taken = if offered.contains(&"v2") {
            "v2"
        } else {
            "plain"
        };
        for image in ["oci:chosen", "oci:layout --platform linux/amd64/v2"] {
            let link = format!("/link is a link to {taken},");
            project
                .try_sh(&format!("dunnage check {image}"))
                .expect(0, &[&link]);
        }
    }
}

#[test]
fn a_layer_that_a_registry_or_the_store_has_lost_is_missed_with_a_warm_cache_too() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let project = Project::demo();
    let remote = format!("docker://{}/demo:1", registry.host);
    project.sh(&format!(
        "VERSION=1 dunnage image --arch cpu --to {remote}; dunnage check {remote}"
    ));
    let manifest = project.sh_json(&format!("crane manifest {}/demo:1", registry.host));
    let (_, layer) = manifest["layers"][0]["digest"]
        .as_str()
        .unwrap()
        .split_once(':')
        .unwrap();

    registry.lose(layer);
    project
        .try_sh(&format!("dunnage check {remote}"))
        .expect(2, &[layer]);
    project.sh(&format!("rm $DUNNAGE_CACHE/v1/blobs/sha256/{layer}"));
    assert_ne!(project.try_sh("dunnage check example/demo:1-cpu").status, 0);
}
