//! Gates, swaps and signatures, platform by platform.

use dunnage_store::Digest;
use dunnage_testkit::registry::{Cosign, PASSWORD, Registry};
use serde_json::{Value, json};

use super::{
    ARM, BOTH, NAME, build, demo, digest_at, entries, other_index, read_blob, write_blob,
    write_fronts,
};

#[test]
fn no_platform_rides_on_the_gate_of_another() {
    let project = demo();
    let built = build(&project);
    let expect_refusal = |verdict: &str, words: &str| {
        for verb in ["verify", "swap"] {
            project
                .try_sh(&format!("VERSION=2 dunnage {verb} oci:../out:t"))
                .expect(1, &["linux/arm64: ", words]);
        }
        let copied = project.json("dunnage copy oci:../out:t oci:../copy:t");
        assert_eq!(copied["verdict"], verdict);
        assert_eq!(copied["images"][0]["verdict"], "fit");
        project
            .try_sh("DUNNAGE_CACHE=../stranger dunnage verify oci:../copy:t")
            .expect(1, &["linux/arm64: ", words]);
    };

    project
        .try_sh("dunnage gate oci:../out:t --exec true")
        .expect(0, &["NOT fit to ship", "linux/amd64: gated"]);
    expect_refusal("ungated", "has no gate");
    for verb in ["verify", "swap"] {
        project
            .try_sh(&format!("VERSION=2 dunnage {verb} oci:../out:t"))
            .expect(1, &["dunnage gate oci:../out:t --platform linux/arm64"]);
    }
    project.sh("dunnage verify oci:../out:t --platform linux/amd64");
    project
        .try_sh("dunnage verify oci:../out:t --bytes-only")
        .expect(0, &["only the bytes were checked"]);

    let only_on_amd64 = "--exec 'test $DUNNAGE_PLATFORM = linux/amd64'";
    project
        .try_sh(&format!(
            "dunnage gate oci:../out:t {BOTH} {only_on_amd64} --record '../gates/{{platform}}.json'"
        ))
        .expect(1, &["failed its gate"]);
    project.sh("dunnage gate oci:../out:t --exec true --record ../gates/linux-amd64.json");
    expect_refusal("failed", "failed its last gate");
    project
        .try_sh("dunnage verify oci:../out:t --bytes-only")
        .expect(1, &["failed its last gate"]);
    let matrix = project.try_sh("dunnage matrix ../gates/*.json");
    assert!(matrix.stdout.contains("| **cpu on linux/arm64** |"));
    assert!(matrix.stdout.contains("| **cpu** |"));

    // The tests are given the very image that is gated, and not the index.
    let is_exact = "dunnage copy $DUNNAGE_IMAGE oci:../tested | grep $DUNNAGE_DIGEST";
    let gated = project.json(&format!(
        "dunnage gate oci:../out:t {ARM} --exec '{is_exact}'"
    ));
    assert_eq!(gated["digest"], built["images"][1]["digest"]);
    assert_eq!(gated["index"]["verdict"], "fit");
    let verified = format!("verified {}", digest_at(&built, "/digest"));
    project
        .try_sh("dunnage verify oci:../out:t")
        .expect(0, &[&verified]);
}

#[test]
fn what_could_be_meant_for_either_platform_is_refused() {
    let project = demo();
    build(&project);
    project.sh(&format!("dunnage gate {NAME} {BOTH} --exec true"));
    let cases = [
        (format!("gate {NAME} --run cpu=run.xml"), "which image"),
        (
            format!("gate {NAME} {BOTH} --run cpu=run.xml"),
            "which image",
        ),
        (
            format!("gate {NAME} {BOTH} --exec true --record r"),
            "{platform}",
        ),
        (
            format!("gate {NAME} --platform linux/s390x"),
            "no image for",
        ),
        (format!("swap {NAME} --binary server"), "no --binary is for"),
        (
            format!("swap {NAME} --binary linux/amd64=server"),
            "linux/arm64",
        ),
        (format!("verify {NAME} {BOTH}"), "takes one --platform"),
        (
            format!("payload --arch cpu {BOTH} --out ../a.tgz"),
            "takes one",
        ),
        (
            "image --arch cpu --platform linux/aarch64".into(),
            "linux/arm64",
        ),
    ];
    for (command, words) in cases {
        let ran = project.try_sh(&format!("dunnage {command}"));
        ran.expect(2, &[words]);
    }
}

#[test]
fn an_index_that_misleads_an_engine_does_not_verify() {
    let project = demo();
    let built = build(&project);
    project.sh("dunnage gate oci:../out:t --platform linux/amd64 --exec true");
    let [amd, arm] = entries(&project, &built);
    let relabelled = |entry: &Value, platform: &Value| {
        let mut entry = entry.clone();
        entry["platform"] = platform.clone();
        entry
    };
    let unknown = json!({"os": "unknown", "architecture": "unknown"});
    let mut absent = arm.clone();
    absent["digest"] = json!(Digest::of("absent"));
    let mut both_kinds = read_blob(&project, &digest_at(&arm, "/digest"));
    both_kinds["manifests"] = json!([amd]);
    let both_kinds = relabelled(&write_blob(&project, &both_kinds), &arm["platform"]);

    let cases = [
        (
            json!([amd, relabelled(&amd, &arm["platform"])]),
            "is for linux/amd64",
        ),
        (json!([amd, relabelled(&arm, &Value::Null)]), "has no gate"),
        (json!([amd, relabelled(&arm, &unknown), arm]), "has no gate"),
        (json!([amd, absent]), "missing"),
        (json!([amd, both_kinds]), "both an index and a manifest"),
        (json!([]), "lists no image"),
    ];
    for (entries, words) in cases {
        let index = other_index(&project, entries);
        for verb in ["verify", "swap"] {
            let ran = project.try_sh(&format!("VERSION=2 dunnage {verb} {index}"));
            assert_ne!(ran.status, 0, "{verb}: {words}");
            assert!(ran.stderr.contains(words), "{words}: {}", ran.stderr);
        }
    }
}

#[test]
fn a_swap_of_an_index_is_the_index_of_a_full_build() {
    let project = demo();
    build(&project);
    project.sh(&format!("dunnage gate oci:../out:t {BOTH} --exec true"));
    write_fronts(&project, "two");

    let full = project.digest(&format!(
        "VERSION=2 DUNNAGE_CACHE=../cold dunnage image --arch cpu {BOTH}"
    ));
    let given = "--binary linux/arm64=server-arm64 --binary linux/amd64=server";
    for (number, fronts) in ["", given].into_iter().enumerate() {
        let swapped = project.digest(&format!(
            "VERSION=2 DUNNAGE_CACHE=../s{number} \
                dunnage swap oci:../out:t {fronts} --to oci:../new{number}:t"
        ));
        assert_eq!(swapped, full);
    }
    let verified =
        project.json("DUNNAGE_CACHE=../v dunnage verify oci:../new0:t --against oci:../out:t");
    for image in verified["images"].as_array().unwrap() {
        assert_eq!(image["proofs"].as_array().unwrap().len(), 1);
        assert!(image["against"].is_object());
    }

    // A failure that is found later on one platform follows the swap.
    project.try_sh(&format!("dunnage gate oci:../out:t {ARM} --exec false"));
    project
        .try_sh("dunnage verify oci:../new0:t")
        .expect(1, &["linux/arm64: ", "is a swap", "failed its last gate"]);
}

#[test]
fn a_key_signs_the_index_and_each_image() {
    let (Some(registry), Some(cosign)) = (Registry::distribution(), Cosign::new()) else {
        return;
    };
    let project = demo();
    let name = format!("{}/demo:t", registry.host);
    let private = cosign.private_key().display().to_string();
    let public = cosign.public_key().display().to_string();
    let with_key = |command: &str| {
        project.json(&format!(
            "VERSION=1 COSIGN_PASSWORD='{PASSWORD}' dunnage {command} --key {private}"
        ))
    };
    let verify = |reference: &str| {
        project.try_sh(&format!(
            "DUNNAGE_CACHE=../stranger dunnage verify {reference} --key {public}"
        ))
    };

    // A gate signs the index only once every platform has passed.
    let built = build(&project);
    with_key("gate oci:../out:t --exec true");
    verify("oci:../out:t").expect(1, &["linux/arm64: the image", "the index: "]);
    with_key(&format!("gate oci:../out:t {ARM} --exec true"));
    verify("oci:../out:t").expect(0, &["signatures: valid"]);

    // Another index of the same signed images is not what the key signed.
    let [amd, arm] = entries(&project, &built);
    verify(&other_index(&project, json!([arm, amd]))).expect(1, &["the index: ", "not signed"]);

    // What is pushed of BuildKit's one image is the index around it, so cosign looks there.
    let wrapper = other_index(&project, json!([amd]));
    with_key(&format!("gate {wrapper} --exec true"));
    project.sh(&format!("dunnage copy {wrapper} docker://{name}-wrapper"));
    cosign.verify(&format!("{name}-wrapper")).unwrap();

    write_fronts(&project, "two");
    let swapped = with_key(&format!("swap oci:../out:t --to docker://{name}"));
    verify(&format!("docker://{name}")).expect(0, &["the proof holds", "signatures: valid"]);
    let signed = cosign.verify(&name).unwrap();
    assert!(signed.contains(&digest_at(&swapped, "/digest")), "{signed}");
}

#[test]
fn an_error_on_one_platform_does_not_hide_a_failure_on_another() {
    let project = demo();
    build(&project);
    // The arm64 record cannot be written, since a file has taken the name of its folder.
    let tests = "test $DUNNAGE_PLATFORM = linux/arm64 || { touch ../linux-arm64; false; }";
    let ran = project.try_sh(&format!(
        "dunnage gate oci:../out:t {BOTH} --exec '{tests}' --record '../{{platform}}/gate' --json"
    ));
    let gated: Value = serde_json::from_str(&ran.expect(1, &[]).stdout).unwrap();
    assert_eq!(gated["images"][0]["passed"], false);
    assert!(gated["images"][1]["error"].is_string(), "{gated:#}");
    assert_eq!(gated["index"]["verdict"], "failed");
}
