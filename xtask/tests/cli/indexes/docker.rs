//! An index and a real engine.

use dunnage_testkit::registry::Registry;

use super::{ARM, build, demo, digest_at};
use crate::shared_engine::{Turn, have_docker};

#[test]
fn docker_pulls_each_platform_and_loads_its_own() {
    let Some(registry) = Registry::distribution().filter(|_| have_docker()) else {
        return;
    };
    let project = demo();
    let built = build(&project);
    let turn = Turn::take();
    let name = &turn.name;
    let pushed = format!("{}/{name}:t", registry.host);
    project.sh(&format!("dunnage copy oci:../out:t docker://{pushed}"));

    let index = format!("Digest: {}", digest_at(&built, "/digest"));
    for (architecture, front) in [("amd64", "server"), ("arm64", "server-arm64")] {
        let pulled = project.try_sh(&format!(
            "trap 'docker rm {name}; docker rmi {pushed}' EXIT
            docker pull --platform linux/{architecture} {pushed}
            docker create --platform linux/{architecture} --name {name} {pushed}
            docker cp {name}:/usr/bin/server ../pulled
            cmp ../pulled {front}"
        ));
        pulled.expect(0, &[&index]);
    }

    project
        .try_sh(&format!(
            "dunnage copy oci:../out:t docker-daemon:{name}:copied
            docker run --rm --network none {name}:copied
            dunnage copy oci:../out:t docker-archive:../a.tar:{name}:loaded
            docker load --input ../a.tar
            docker run --rm --network none {name}:loaded"
        ))
        .expect(0, &["Docker gets the image for linux/amd64 alone"]);
}

#[test]
fn an_engine_with_no_emulator_records_no_failure() {
    if !have_docker() {
        return;
    }
    let project = demo();
    project.append(
        "images/demo.toml",
        "[smoke]\ncommands.starts.run = ['/usr/bin/server']\n",
    );
    build(&project);
    let turn = Turn::take();
    let name = &turn.name;
    let direct = project.try_sh(&format!(
        "dunnage copy oci:../out:t docker-daemon:{name}:arm {ARM}
        docker run --rm --network none {name}:arm"
    ));

    let gated = project.try_sh(&format!("dunnage gate oci:../out:t {ARM}"));
    let has_emulator = direct.status == 0;
    let verdict = if has_emulator {
        gated.expect(0, &["passed   smoke: starts"]);
        "fit"
    } else {
        gated.expect(3, &["no emulator for linux/arm64"]);
        "ungated"
    };
    let copied = project.json(&format!("dunnage copy oci:../out:t oci:../copy {ARM}"));
    assert_eq!(copied["verdict"], verdict);
}
