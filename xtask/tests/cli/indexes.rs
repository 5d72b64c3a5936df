//! An index of several platforms, through every verb that takes one. No toolchain is needed.

use dunnage_store::Digest;
use dunnage_testkit::registry::{Cosign, PASSWORD, Registry};
use dunnage_testkit::{have, smallest_arm64_program, smallest_program};
use serde_json::{Value, json};

use crate::support::Project;

const BOTH: &str = "--platform linux/amd64,linux/arm64";
const ARM: &str = "--platform linux/arm64";
const NAME: &str = "example/demo:1-cpu";

/// The demo, with a front for each platform.
pub fn demo() -> Project {
    let project = Project::demo();
    let rule = |platform: &str, from: &str| {
        format!("[[files]]\nplatforms = ['{platform}']\nfrom = '{from}'\nto = '/usr/bin/server'\n")
    };
    let rules = rule("linux/amd64", "server") + &rule("linux/arm64", "server-arm64");
    project.write("payloads/server.toml", rules);
    write_fronts(&project, "one");
    project
}

fn write_fronts(project: &Project, edition: &str) {
    let programs = [
        ("server", smallest_program()),
        ("server-arm64", smallest_arm64_program()),
    ];
    for (name, program) in programs {
        project.write_program(name, [&program, edition.as_bytes()].concat());
    }
}

/// Builds version 1 into the store and `oci:../out:t`.
fn build(project: &Project) -> Value {
    project.json(&format!(
        "VERSION=1 dunnage image --arch cpu {BOTH} --to oci:../out:t"
    ))
}

fn digest_at(document: &Value, pointer: &str) -> String {
    let found = document.pointer(pointer).and_then(Value::as_str);
    found.expect(pointer).into()
}

fn blob_path(digest: &str) -> String {
    format!("../out/blobs/{}", digest.replace(':', "/"))
}

fn read_blob(project: &Project, digest: &str) -> Value {
    serde_json::from_str(&project.read(&blob_path(digest))).unwrap()
}

/// Writes a document into `oci:../out`, and returns a descriptor of it.
fn write_blob(project: &Project, document: &Value) -> Value {
    let bytes = document.to_string();
    let digest = Digest::of(&bytes).to_string();
    project.write(&blob_path(&digest), &bytes);
    json!({"mediaType": document["mediaType"], "digest": digest, "size": bytes.len()})
}

/// Writes an index with these entries beside the built one, and returns its reference.
fn other_index(project: &Project, entries: Value) -> String {
    let written = write_blob(project, &index_of(entries));
    format!("oci:../out:{}", digest_at(&written, "/digest"))
}

fn index_of(entries: Value) -> Value {
    let media_type = "application/vnd.oci.image.index.v1+json";
    json!({"schemaVersion": 2, "mediaType": media_type, "manifests": entries})
}

/// The entries of the built index: amd64, then arm64.
fn entries(project: &Project, built: &Value) -> [Value; 2] {
    let index = read_blob(project, &digest_at(built, "/digest"));
    serde_json::from_value(index["manifests"].clone()).unwrap()
}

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
fn a_copy_keeps_all_of_an_index_unless_one_platform_is_picked() {
    let project = demo();
    let built = build(&project);
    project.sh(&format!("dunnage gate oci:../out:t {BOTH} --exec true"));

    let mut places = vec![
        "oci-archive:../a.tar".to_owned(),
        "docker-archive:../b.tar".into(),
        "oci:../again:t".into(),
    ];
    let registry = Registry::distribution();
    let pushed = registry.as_ref().map(|it| format!("{}/demo:t", it.host));
    places.extend(pushed.iter().map(|name| format!("docker://{name}")));

    // Each step has an empty store, so the gates must have travelled.
    let mut from = "oci:../out:t";
    for (number, to) in places.iter().enumerate() {
        let copied = project.json(&format!(
            "DUNNAGE_CACHE=../c{number} dunnage copy {from} {to}"
        ));
        assert_eq!(copied["digest"], built["digest"]);
        let verified = project.json(&format!("DUNNAGE_CACHE=../v{number} dunnage verify {to}"));
        assert_eq!(verified["digest"], built["digest"]);
        assert_eq!(verified["images"][1]["platform"], "linux/arm64");
        from = to;
    }

    let arm = digest_at(&built, "/images/1/digest");
    for from in [from, NAME] {
        let picked = project.digest(&format!("dunnage copy {from} oci:../one:t {ARM}"));
        assert_eq!(picked, arm);
    }
    if let Some(name) = pushed.filter(|_| have("crane") && have("skopeo")) {
        assert_eq!(project.sh(&format!("crane digest {ARM} {name}")), arm);
        project.sh(&format!(
            "crane validate --remote {name}
            skopeo --insecure-policy copy -q --all --preserve-digests oci-archive:../a.tar oci:../s:t"
        ));
        let by_skopeo = project.digest("dunnage verify oci:../s:t");
        assert_eq!(by_skopeo, built["digest"]);
    }
}

#[test]
fn a_copy_keeps_attestations_and_inner_indexes() {
    let project = demo();
    let built = build(&project);
    let [amd, arm] = entries(&project, &built);
    let statement = write_blob(&project, &json!({"mediaType": "application/json"}));
    let mut attestation = read_blob(&project, &digest_at(&amd, "/digest"));
    attestation["layers"] = json!([statement]);
    let mut attestation = write_blob(&project, &attestation);
    attestation["platform"] = json!({"os": "unknown", "architecture": "unknown"});
    let inner = write_blob(&project, &index_of(json!([arm])));
    let index = other_index(&project, json!([amd, inner, attestation]));

    project.sh(&format!(
        "dunnage copy {index} oci-archive:../a.tar; dunnage copy oci-archive:../a.tar oci:../b:t"
    ));
    for kept in [&statement, &attestation, &inner, &arm] {
        let path = blob_path(&digest_at(kept, "/digest")).replace("/out/", "/b/");
        assert!(project.path(&path).exists(), "{kept}");
    }

    // An image in an inner index needs its gate like any other.
    project.sh("dunnage gate oci:../out:t --platform linux/amd64 --exec true");
    project
        .try_sh("dunnage verify oci:../b:t")
        .expect(1, &["linux/arm64: ", "has no gate"]);
}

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

    write_fronts(&project, "two");
    let swapped = with_key(&format!("swap oci:../out:t --to docker://{name}"));
    verify(&format!("docker://{name}")).expect(0, &["the proof holds", "signatures: valid"]);
    let signed = cosign.verify(&name).unwrap();
    assert!(signed.contains(&digest_at(&swapped, "/digest")), "{signed}");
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
