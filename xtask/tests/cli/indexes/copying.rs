//! Copying, comparing and deploying an index.

use dunnage_testkit::have;
use dunnage_testkit::registry::Registry;
use serde_json::json;

use super::{
    ARM, BOTH, NAME, blob_path, build, demo, digest_at, entries, index_of, other_index, read_blob,
    write_blob, write_fronts,
};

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
fn a_tag_does_not_lose_a_platform_in_silence() {
    let project = demo();
    let built = build(&project);
    project
        .try_sh(&format!("dunnage copy oci:../out:t oci:../out:t {ARM}"))
        .expect(2, &["would lose linux/amd64"]);
    let kept = project.digest("dunnage verify oci:../out:t --bytes-only");
    assert_eq!(kept, built["digest"]);

    write_fronts(&project, "two");
    project
        .try_sh("VERSION=1 dunnage image --arch cpu --to oci:../out:t")
        .expect(
            0,
            &[
                &format!("{NAME} will no longer serve linux/arm64"),
                "oci:../out:t will no longer serve linux/arm64",
            ],
        );
}

#[test]
fn diff_compares_every_platform_and_check_says_which_it_took() {
    let project = demo();
    let built = build(&project);
    project.sh(&format!(
        "echo more >> server-arm64
        VERSION=1 dunnage image --arch cpu {BOTH} --to oci:../new:t"
    ));
    let compare = "dunnage diff oci:../out:t oci:../new:t";
    project
        .try_sh(compare)
        .expect(1, &["linux/amd64:", "linux/arm64:", "/usr/bin/server"]);
    project.sh(&format!("{compare} --platform linux/amd64"));
    project.sh("dunnage diff oci:../out:t oci:../out:t");

    let arm = digest_at(&built, "/images/1/digest");
    project
        .try_sh(&format!("dunnage diff oci:../out:t {arm}"))
        .expect(0, &["only linux/arm64 is compared"]);
    project
        .try_sh("dunnage check oci:../out:t")
        .expect(0, &["the image for linux/amd64 alone", "linux/arm64"]);
}

#[test]
fn deploy_takes_the_image_for_the_host_that_it_is_given() {
    let project = demo();
    let built = build(&project);
    project.write("../arm.json", r#"{"platform": "linux/arm64"}"#);
    let deploy = "dunnage deploy oci:../out:t --dir ../install --host ../arm.json";

    project.sh("dunnage gate oci:../out:t --platform linux/amd64 --exec true");
    project.try_sh(deploy).expect(1, &["has no gate"]);
    project.sh(&format!("dunnage gate oci:../out:t {ARM} --exec true"));
    assert_eq!(project.digest(deploy), built["images"][1]["digest"]);
}
