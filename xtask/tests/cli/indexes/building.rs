//! Building and locking for several platforms.

use serde_json::json;

use super::{ARM, BOTH, NAME, build, demo, digest_at, entries, write_fronts};

#[test]
fn an_index_holds_the_images_that_each_platform_builds_alone() {
    let project = demo();
    let built = build(&project);
    let listed = entries(&project, &built);
    for (entry, architecture) in listed.iter().zip(["amd64", "arm64"]) {
        let alone = project.digest(&format!(
            "VERSION=1 DUNNAGE_CACHE=../{architecture} \
                dunnage image --arch cpu --platform linux/{architecture}"
        ));
        assert_eq!(entry["digest"], alone);
        assert_eq!(entry["platform"]["architecture"], architecture);
    }
    let reversed = "VERSION=1 dunnage image --arch cpu --platform linux/arm64,linux/amd64 --repro";
    assert_eq!(built["digest"], project.digest(reversed));

    // A trim keeps all that a tagged index lists.
    project.sh(&format!(
        "dunnage cache trim --max-gb 0; dunnage verify {NAME} --bytes-only"
    ));
}

#[test]
fn nothing_is_tagged_or_sent_if_one_platform_fails_its_check() {
    let project = demo();
    project.sh("cp server server-arm64");
    project
        .try_sh(&format!(
            "VERSION=1 dunnage image --arch cpu {BOTH} --to oci:../out"
        ))
        .expect(1, &["/usr/bin/server", "arm64", "was not tagged"]);
    assert_eq!(project.json("dunnage cache")["images"], json!({}));
    assert!(!project.outside("out/index.json").exists());
}

#[test]
fn each_platform_is_built_on_its_own_image_of_a_base() {
    let project = demo();
    let base = build(&project);
    project.write("images/top.toml", "name = 'top'\nbase = 'oci:../out:t'\n");
    let build_top = format!("dunnage image top --arch cpu {BOTH}");

    project.sh("dunnage lock");
    project
        .try_sh(&build_top)
        .expect(2, &["linux/arm64", "lock --platform"]);
    project.sh(&format!("dunnage lock {BOTH}; dunnage lock --update"));
    let top = project.json(&build_top);
    for number in 0..2 {
        assert_eq!(
            top["images"][number]["layers"],
            base["images"][number]["layers"]
        );
    }

    // A lock file of the first release has one pin for a base, of whichever platform.
    let arm = digest_at(&base, "/images/1/digest");
    let first_release = format!("format = 1\n[images]\n\"oci:../out:t\" = \"{arm}\"\n");
    project.write("checksums/linux-64.toml", first_release);
    let top = project.json(&format!(
        "DUNNAGE_CACHE=../old dunnage image top --arch cpu {ARM}"
    ));
    assert_eq!(top["layers"], base["images"][1]["layers"]);
}

#[test]
fn a_lock_says_what_it_drops_and_never_mixes_two_releases_of_a_base() {
    let project = demo();
    build(&project);
    project.write("images/top.toml", "name = 'top'\nbase = 'oci:../out:t'\n");
    project.sh("dunnage lock");

    write_fronts(&project, "two");
    project.sh(&format!(
        "VERSION=2 dunnage image demo --arch cpu {BOTH} --to oci:../out:t"
    ));
    project
        .try_sh(&format!("dunnage lock {BOTH}"))
        .expect(2, &["no longer what was pinned", "--update"]);
    let updated = project.try_sh(&format!("dunnage lock {BOTH} --update"));
    assert_eq!(updated.expect(0, &[]).stderr, "");

    project.try_sh(&format!("dunnage lock {ARM}")).expect(
        0,
        &[
            "linux/amd64 is no longer locked",
            "a plain build is for linux/arm64",
        ],
    );
}

#[test]
fn a_base_for_arm64_never_gets_the_files_of_amd64() {
    let project = demo();
    let base = "name = 'base'\npayloads = ['libs']\nplatform = 'linux/arm64/v8'\n";
    project.write("images/base.toml", base);
    project.sh("dunnage image base --arch cpu --to oci:../base:t");
    project.replace(
        "images/demo.toml",
        "payloads = [\"libs\"]",
        "base = 'oci:../base:t'",
    );
    let build_gate_and_swap = |flag: &str| {
        project.try_sh(&format!(
            "VERSION=1 dunnage image demo --arch cpu {flag}
            dunnage gate {NAME} --exec true
            VERSION=2 dunnage swap {NAME}"
        ))
    };

    project.sh("dunnage lock");
    build_gate_and_swap("").expect(2, &["payloads would be for linux/amd64", "lock --platform"]);
    build_gate_and_swap(ARM).expect(0, &[]);

    // A recipe that is the same everywhere needs no platform, and a swap plans it as its build did.
    let front = "[[files]]\nfrom = 'server-arm64'\nto = '/usr/bin/server'\n";
    project.write("payloads/server.toml", front);
    build_gate_and_swap("").expect(0, &[]);
}
