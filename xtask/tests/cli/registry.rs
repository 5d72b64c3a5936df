//! Every verb against real registries on loopback.

use std::collections::BTreeSet;

use dunnage_store::Digest;
use dunnage_testkit::registry::{Cosign, CountingProxy, PASSWORD, Registry, USER};
use dunnage_testkit::{have, run};
use serde_json::Value;

use crate::support::Project;

const BUILD: &str = "VERSION=1 dunnage image --arch cpu";
const LARGE: u64 = 3_200_000;
/// More than all the manifests, evidence and headers of any one command here.
const SMALL: u64 = 150_000;

/// The demo, with a payload of [`LARGE`] bytes that do not compress.
fn large_demo() -> Project {
    let project = Project::demo();
    let noise = (0..LARGE / 32).flat_map(|number| {
        let hex = Digest::of(number.to_le_bytes()).hex();
        (0..32).map(move |at| u8::from_str_radix(&hex[2 * at..2 * at + 2], 16).unwrap())
    });
    project.write("vendor/libs/large.dat", noise.collect::<Vec<_>>());
    project
}

/// The type and digest of everything that oras finds attached to an image.
fn attached(image: &str) -> BTreeSet<(String, String)> {
    let found = run(std::process::Command::new("oras").args([
        "discover",
        "--plain-http",
        "--format",
        "json",
        image,
    ]));
    let found: Value = serde_json::from_str(&found).unwrap();
    // The key was renamed in oras 1.3.
    let entries = found["referrers"]
        .as_array()
        .or(found["manifests"].as_array())
        .unwrap();
    let text = |entry: &Value, key: &str| entry[key].as_str().unwrap().to_owned();
    entries
        .iter()
        .map(|entry| (text(entry, "artifactType"), text(entry, "digest")))
        .collect()
}

/// `command`, signing with the private key of `cosign`.
fn with_key(cosign: &Cosign, command: &str) -> String {
    format!(
        "COSIGN_PASSWORD='{PASSWORD}' {command} --key {}",
        cosign.private_key().display()
    )
}

#[test]
fn a_pushed_image_satisfies_crane_and_cosign_and_syft_reads_its_sbom() {
    let (Some(registry), Some(cosign)) = (Registry::distribution(), Cosign::new()) else {
        return;
    };
    if !(have("crane") && have("oras") && have("syft")) {
        return;
    }
    let project = Project::demo();
    let name = format!("{}/example/demo", registry.host);

    // Any URL that serves an archive will do for a pinned package.
    let archive = project.sh_json(&format!(
        "tar -czf ../words.tgz vendor
        oras blob push --plain-http --descriptor {name} ../words.tgz"
    ));
    let url = format!(
        "http://{}/v2/example/demo/blobs/{}",
        registry.host,
        archive["digest"].as_str().unwrap()
    );
    let package = format!(
        "[[files]]\nstep = 'words'\nto = '/words'\n[source.words]\nurl = '{url}'\nlicense = 'Zlib'"
    );
    project.append("payloads/libs.toml", &package);
    project.sh("dunnage lock");

    let push = with_key(
        &cosign,
        &format!("{BUILD} --to docker://{}/{{name}}", registry.host),
    );
    let digest = project.digest(&push);
    let image = format!("{name}:1-cpu");
    assert_eq!(project.sh(&format!("crane digest {image}")), digest);
    project
        .try_sh(&format!("crane validate --remote {image}"))
        .expect(0, &["PASS"]);
    cosign.verify(&image).unwrap();

    let evidence = attached(&image);
    let referrer_of_type = |wanted: &str| {
        let (_, digest) = evidence.iter().find(|(kind, _)| kind == wanted).unwrap();
        digest
    };
    let sbom = referrer_of_type("application/spdx+json");
    cosign.verify(&format!("{name}@{sbom}")).unwrap();
    let download = |referrer: &str| {
        let manifest = project.sh_json(&format!("crane manifest {name}@{referrer}"));
        let blob = manifest["layers"][0]["digest"].as_str().unwrap();
        project.sh(&format!("crane blob {name}@{blob}"))
    };
    project.write("sbom.json", download(sbom));
    let converted = project.sh_json(
        "SYFT_CHECK_FOR_APP_UPDATE=false syft convert sbom.json --quiet --output syft-json",
    );
    let packages = converted["artifacts"].as_array().unwrap();
    let words = packages.iter().find(|package| package["name"] == "words");
    let words = words.unwrap_or_else(|| panic!("no `words` in {packages:?}"));
    assert_eq!(words["licenses"][0]["value"], "Zlib");

    // The files are in a referrer of their own.
    let files = download(referrer_of_type("application/vnd.dunnage.files.v1+json"));
    assert!(files.contains("/usr/lib/demo/a.dat"), "{files}");
    assert!(files.contains(&Digest::of("a").hex()), "{files}");

    project.sh(&push);
    assert_eq!(attached(&image), evidence, "a second push attaches nothing");
    project
        .try_sh(&format!("echo more >> server; {push}"))
        .expect(0, &[&format!("moved the tag {image} from")]);
}

#[test]
fn a_swap_in_a_registry_moves_only_the_front_and_the_evidence() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let project = large_demo();
    let proxy = CountingProxy::to(&registry.host);
    let name = format!("docker://{}/demo", proxy.host);
    project.sh(&format!("{BUILD} --to {name}"));
    assert!(proxy.take().up > LARGE);
    project.sh(&format!(
        "rm -r ../cache; dunnage gate {name}:1-cpu --exec true"
    ));
    assert!(
        (LARGE..LARGE + SMALL).contains(&proxy.take().down),
        "a gate reads each layer once"
    );

    project.sh("echo two >> server");
    for to in [name.clone(), format!("{name}-release")] {
        let swapped = project.digest(&format!(
            "rm -r ../cache; VERSION=2 dunnage swap {name}:1-cpu --to {to}"
        ));
        let traffic = proxy.take();
        assert!(traffic.up + traffic.down < SMALL, "{traffic:?}");
        assert_eq!(
            swapped,
            project.digest("DUNNAGE_CACHE=../full VERSION=2 dunnage image --arch cpu")
        );
        project
            .try_sh(&format!("dunnage verify {to}@{swapped}"))
            .expect(0, &["the proof holds"]);
        assert!(proxy.take().down > LARGE, "verify believes no cache");
    }
    project
        .try_sh(&format!("dunnage diff {name}:1-cpu {name}:2-cpu"))
        .expect(1, &["/usr/bin/server"]);
    project.sh(&format!("dunnage check {name}:2-cpu"));
}

#[test]
fn a_base_is_pinned_read_once_and_mounted() {
    let Some(registry) = Registry::distribution().filter(|_| have("crane")) else {
        return;
    };
    let maker = large_demo();
    let project = Project::demo();
    let proxy = CountingProxy::to(&registry.host);
    let direct = &registry.host;
    let host = &proxy.host;
    let push_base = |file: &str| {
        maker.sh(&format!(
            "tar -cf ../base.tar -C vendor/libs {file}
            crane append -f ../base.tar -t {direct}/base:v1"
        ));
        maker.sh(&format!(
            "crane mutate --set-platform linux/amd64 {direct}/base:v1"
        ));
        maker.sh(&format!("crane digest {direct}/base:v1"))
    };

    let pinned = push_base("large.dat");
    project.replace(
        "images/demo.toml",
        "[config]",
        &format!("base = \"docker://{host}/base:v1\"\n[config]"),
    );
    project.sh(&format!("dunnage lock; grep -rq {pinned} checksums"));
    assert!(proxy.take().down < SMALL);
    assert_ne!(push_base("a.dat"), pinned);

    let push = format!("{BUILD} --to docker://{host}/app");
    project.sh(&push);
    let traffic = proxy.take();
    assert!(
        (LARGE..LARGE + SMALL).contains(&traffic.down),
        "{traffic:?}"
    );
    assert!(traffic.up < SMALL, "{traffic:?}");
    project.sh(&format!(
        "echo more >> vendor/libs/a.dat
        {push}
        crane validate --remote {direct}/app:1-cpu"
    ));
    assert!(proxy.take().down < SMALL);

    let manifest = |image: &str| project.sh_json(&format!("crane manifest {direct}/{image}"));
    let base = manifest(&format!("base@{pinned}"));
    let built = manifest("app:1-cpu");
    assert_eq!(built["layers"][0], base["layers"][0]);
    let mut parts = vec![&built, &built["config"]];
    parts.extend(built["layers"].as_array().unwrap());
    for part in parts {
        let media_type = part["mediaType"].as_str().unwrap();
        assert!(media_type.starts_with("application/vnd.docker."), "{part}");
    }

    drop(registry);
    project.sh(&format!("echo offline >> server; {BUILD}"));
}

#[test]
fn a_copy_through_every_transport_keeps_the_digest_and_all_the_evidence() {
    let (Some(first), Some(second), Some(cosign)) =
        (Registry::distribution(), Registry::crane(), Cosign::new())
    else {
        return;
    };
    if !have("oras") {
        return;
    }
    let project = Project::demo();
    let start = format!("{}/demo:v1", first.host);
    project.sh(&format!(
        "{BUILD}; {}",
        with_key(&cosign, "dunnage gate example/demo:1-cpu --exec true")
    ));
    project.sh("echo two >> server");
    let digest = project.digest(&with_key(
        &cosign,
        &format!("VERSION=2 dunnage swap example/demo:1-cpu --to docker://{start}"),
    ));

    let end = format!("{}/end:v1", first.host);
    let places = [
        format!("docker://{start}"),
        format!("docker://{}/other:v1", second.host),
        "oci:../layout:v1".into(),
        "oci-archive:../oci.tar".into(),
        "docker-archive:../docker.tar:demo:v1".into(),
        format!("docker://{end}"),
    ];

    let key = cosign.public_key();
    for (from, to) in places.iter().zip(&places[1..]) {
        let copy = format!("rm -r ../cache; dunnage copy {from} {to}");
        assert_eq!(project.digest(&copy), digest);
        let verify = format!(
            "rm -r ../cache; dunnage verify {to} --key {}",
            key.display()
        );
        project.try_sh(&verify).expect(0, &["the proof holds"]);
    }
    assert_eq!(attached(&end), attached(&start));
    cosign.verify(&format!("{}/other:v1", second.host)).unwrap();
}

#[test]
fn a_key_refuses_a_gate_that_is_unsigned_or_signed_by_another() {
    let (Some(registry), Some(ours), Some(theirs)) =
        (Registry::distribution(), Cosign::new(), Cosign::new())
    else {
        return;
    };
    let project = Project::demo();
    let image = format!("docker://{}/demo:gated", registry.host);
    let gate = format!("dunnage gate {image} --exec true");
    let public = format!("--key {}", ours.public_key().display());
    let expect_of_swap_and_verify = |status, words: &[&str]| {
        project
            .try_sh(&format!(
                "DUNNAGE_CACHE=../other VERSION=2 dunnage swap {image} {public}"
            ))
            .expect(status, words);
        project
            .try_sh(&format!(
                "DUNNAGE_CACHE=../other dunnage verify {image} {public}"
            ))
            .expect(status, words);
    };

    project.sh(&format!("{BUILD} --to {image}; {gate}"));
    expect_of_swap_and_verify(1, &["is not signed\n"]);
    project.sh(&with_key(&theirs, &gate));
    expect_of_swap_and_verify(1, &["is not signed"]);
    // The store has a signature of the image that the registry lacks.
    project.sh(&format!(
        "{}; {}",
        with_key(&ours, BUILD),
        with_key(&ours, &gate)
    ));
    expect_of_swap_and_verify(0, &[]);

    project
        .try_sh(&format!("{gate} {public}"))
        .expect(2, &["this is a public key"]);
    project
        .try_sh(&format!("{gate} --key {}", ours.private_key().display()))
        .expect(2, &["wrong password"]);
    project
        .try_sh(&format!("EMPTY= {gate} --key env://EMPTY"))
        .expect(2, &["EMPTY holds no key"]);
    project
        .try_sh(&format!("dunnage gate {image} --exec ''"))
        .expect(2, &["--exec"]);
}

#[test]
fn a_login_comes_from_docker_s_or_podman_s_files_or_a_helper_and_is_never_shown() {
    let Some(registry) = Registry::secured() else {
        return;
    };
    let project = Project::demo();
    let host = &registry.host;
    let at_home = "unset DOCKER_CONFIG REGISTRY_AUTH_FILE XDG_RUNTIME_DIR XDG_CONFIG_HOME
        export HOME=$PWD/../home";
    let push = |before: &str, status, words: &[&str]| {
        let trust = format!("export SSL_CERT_FILE={}", registry.authority().display());
        let ran = project
            .try_sh(&format!(
                "{at_home}
                {trust}
                {before}
                {BUILD} --to docker://{host}/demo"
            ))
            .expect(status, words);
        // Every password in this test has that word in it.
        assert!(!ran.stdout.contains("horse"));
        assert!(!ran.stderr.contains("horse"));
    };
    push(
        "unset SSL_CERT_FILE",
        3,
        &["invalid peer certificate", "SSL_CERT_FILE"],
    );
    push("true", 3, &["401", "no credentials were found"]);

    let docker = project.outside("home/.docker");
    registry.log_in(&docker, "wrong horse");
    push("true", 3, &["401", ".docker/config.json are wrong"]);
    registry.log_in(&docker, PASSWORD);
    push("true", 0, &[]);
    let move_to_podman = "mkdir -p ../run/containers
        mv ~/.docker/config.json ../run/containers/auth.json
        export XDG_RUNTIME_DIR=../run";
    push(move_to_podman, 0, &[]);

    project.write("../home/.docker/config.json", r#"{"credsStore": "test"}"#);
    let with_helper = |script: &str, status, words: &[&str]| {
        project.write_program(
            "../bin/docker-credential-test",
            format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {host}' ] || exit 9\n{script}"),
        );
        push("PATH=$PWD/../bin:$PATH", status, words);
    };
    with_helper(
        &format!(r#"echo '{{"Username": "{USER}", "Secret": "{PASSWORD}"}}'"#),
        0,
        &[],
    );
    with_helper(
        "echo credentials not found in native keychain; exit 1",
        3,
        &["no credentials were found"],
    );
    with_helper(
        "echo horse; exit 1",
        3,
        &["`docker-credential-test get` failed"],
    );
    push("true", 3, &["cannot run its credential helper"]);
    project.try_sh("grep -r horse ../cache").expect(1, &[]);
}

#[test]
fn a_cut_connection_is_ridden_out_and_what_is_absent_is_named() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let project = large_demo();
    let proxy = CountingProxy::to(&registry.host);
    let name = format!("docker://{}/demo", proxy.host);
    proxy.cut_once_after(LARGE / 2);
    let digest = project.digest(&format!("{BUILD} --to {name}"));
    assert!(proxy.take().up > LARGE / 2 * 3 - SMALL);

    proxy.cut_once_after(LARGE / 2);
    project.sh(&format!("dunnage verify --bytes-only {name}:1-cpu"));
    assert!(proxy.take().down < LARGE + 2 * SMALL);

    project
        .try_sh(&format!("dunnage check {name}:other"))
        .expect(2, &["demo:other", "no such tag"]);
    project
        .try_sh(&format!("dunnage check {name}@{}", Digest::of("")))
        .expect(2, &["no such tag or digest"]);
    project
        .try_sh(&format!(
            "dunnage copy {name}:1-cpu {name}@{}",
            Digest::of("")
        ))
        .expect(2, &[&digest]);
}

#[test]
fn a_registry_serves_as_the_cache_of_another_machine() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let project = Project::demo();
    let cache = format!("docker://{}/cache", registry.host);
    let digest = project.digest(&format!("{BUILD} --cache-from {cache} --cache-to {cache}"));
    let elsewhere = project.json(&format!("rm -r ../cache; {BUILD} --cache-from {cache}"));
    assert_eq!(elsewhere["digest"], digest);
    let reused = elsewhere["reused"].to_string();
    assert!(reused.to_lowercase().contains("shared"), "{reused}");
}

#[test]
fn a_proxy_carries_all_but_loopback() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    // Distribution answers a request for any host, so a relay to it will do as the proxy.
    // No resolver knows `.invalid`.
    let project = Project::demo();
    let proxy = CountingProxy::to(&registry.host);
    let push = format!(
        "unset NO_PROXY no_proxy
        export HTTP_PROXY=http://{0} HTTPS_PROXY=http://{0}
        {BUILD}",
        proxy.host
    );
    let digest = project.digest(&format!(
        "{push} --plain-http lab.invalid:5000 --to docker://lab.invalid:5000/demo"
    ));
    assert_ne!(proxy.take().up, 0);
    assert_eq!(
        project.digest(&format!(
            "dunnage verify --bytes-only docker://{}/demo:1-cpu",
            registry.host
        )),
        digest
    );
    project.sh(&format!("{push} --to docker://{}/direct", registry.host));
    assert_eq!(proxy.take().up, 0);
}
