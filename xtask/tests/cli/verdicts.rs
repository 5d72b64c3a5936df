//! What the verbs accept as evidence and say of it. The rules themselves are tested in `release`.

use dunnage_testkit::have;
use dunnage_testkit::registry::Registry;
use serde_json::{Value, json};

use crate::support::{EMPTY_KERNEL, Project, repository, unique};
use crate::swapping::{GATED, gated_demo};

const PASSING_REPORT: &str = "<testsuite><testcase name='a'/></testsuite>";
const NEW_KEY: &str = "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out ../key";

#[test]
fn an_image_that_nothing_vouches_for_is_not_verified() {
    let project = Project::demo();
    project.sh("VERSION=1 dunnage image --arch cpu --to oci:../bare:1");
    let verify = |options: &str| project.try_sh(&format!("dunnage verify oci:../bare:1 {options}"));
    verify("").expect(1, &["has no gate", "--bytes-only"]);
    let bytes_only = verify("--bytes-only").expect(0, &["only the bytes were checked"]);
    assert!(!bytes_only.stdout.contains("verified"));

    project.sh(&format!("dunnage gate {GATED} --exec true"));
    verify("").expect(0, &["in this machine's store, and not beside the image"]);
    project
        .try_sh(&format!("dunnage gate {GATED} --exec false"))
        .expect(1, &[]);
    verify("--bytes-only").expect(1, &["failed its last gate"]);
}

#[test]
fn a_swap_by_another_tool_answers_for_the_failure_of_its_base() {
    let project = gated_demo();
    project.sh("VERSION=2 dunnage image --arch cpu");
    let verify = format!("dunnage verify example/demo:2-cpu --against {GATED}");
    project
        .try_sh(&verify)
        .expect(0, &["tested on: cpu (exec)"]);
    project
        .try_sh(&format!("dunnage gate {GATED} --exec false"))
        .expect(1, &[]);
    project.try_sh(&verify).expect(1, &["failed its last gate"]);
}

#[test]
fn what_did_not_run_is_shown_by_every_verb_downstream() {
    let project = Project::with_toolchains();
    project.write_demo();
    project.append(
        "images/demo.toml",
        "[smoke.commands.self-test]\nrun = ['/usr/bin/server']\n",
    );
    project.append(
        "payloads/libs.toml",
        "[kernels.k]\nsource = 'k/k.cu'\n[[files]]\nstep = 'k'\nto = '/k'\n",
    );
    project.write("k/k.cu", EMPTY_KERNEL);
    project.write(
        "../tests.xml",
        "<testsuite><testcase name='a'/><testcase name='big'><skipped/></testcase></testsuite>",
    );
    project.sh("dunnage lock
        VERSION=1 dunnage image --arch gfx1100,gfx1151 --to oci:../gated:1");

    // From here on the store is new, so that no earlier run's gate is in sight.
    let run = |command: &str| project.try_sh(&format!("export DUNNAGE_CACHE=../store; {command}"));
    let gate = "dunnage gate oci:../gated:1 --no-smoke --record ../gate.json";
    run(&format!("{gate} --run ../tests.xml")).expect(1, &["nothing ran on gfx1100, gfx1151"]);
    run(&format!("{gate} --run ../tests.xml --arch cpu")).expect(1, &["gfx1100, gfx1151"]);
    run(&format!("{gate} --run gfx1151=../tests.xml")).expect(1, &["nothing ran on gfx1100,"]);

    let said = [
        "tested on: gfx1151 (JUnit reports)",
        "NOT tested on: gfx1100",
        "smoke: self-test",
        "skipped by its runs: big",
    ];
    project.sh("printf two >> server");
    for command in [
        &format!("{gate} --run gfx1151=../tests.xml --allow-untested"),
        "dunnage matrix ../gate.json",
        "VERSION=2 dunnage swap oci:../gated:1 --to oci:../swapped:2",
        "dunnage copy oci:../swapped:2 oci:../copy",
        "dunnage verify oci:../copy:2",
        "dunnage deploy oci:../copy:2 --dir ../opt --dry-run",
        "dunnage deploy oci:../copy:2 --dir ../opt",
    ] {
        run(command).expect(0, &said);
    }
    let tested = &project.json("DUNNAGE_CACHE=../store dunnage verify oci:../copy:2")["tested"];
    assert_eq!(
        tested["targets"],
        json!({"gfx1100": [], "gfx1151": ["JUnit reports"]})
    );

    // With its provenance gone, the image's own GPU code says what must be tested.
    project.sh("rm -r ../store");
    let mut index: Value = serde_json::from_str(&project.read("../gated/index.json")).unwrap();
    let manifests = index["manifests"].as_array_mut().unwrap();
    manifests.retain(|entry| entry.get("artifactType").is_none());
    project.write("../gated/index.json", index.to_string());
    run("dunnage gate oci:../gated:1 --run ../tests.xml")
        .expect(1, &["nothing ran on gfx1100, gfx1151"]);

    // Prebuilt kernels give one digest whatever they are built for.
    project.sh("dunnage payload --arch gfx1151 --out ../k.tgz
        mkdir ../prebuilt
        tar -C ../prebuilt -xzf ../k.tgz");
    let kernels = project.outside("prebuilt/k");
    let prebuilt = Project::demo();
    prebuilt.sh(&format!(
        "cp -r '{}' vendor/libs
        export VERSION=1
        dunnage image --arch gfx1151 --to oci:../gpu:1
        dunnage image --arch cpu
        dunnage gate {GATED} --exec true",
        kernels.display()
    ));
    prebuilt
        .try_sh("dunnage verify oci:../gpu:1")
        .expect(1, &["also built for gfx1151"]);
    let tests = project.outside("tests.xml");
    let gate = format!("dunnage gate oci:../gpu:1 --run '{}'", tests.display());
    prebuilt
        .try_sh(&gate)
        .expect(1, &["nothing ran on gfx1151"]);
}

#[test]
fn a_run_does_not_count_for_a_build_with_an_input_that_git_does_not_track() {
    let project = Project::demo();
    let stamp = project.sh("git init -q
        git add .
        git commit -qm one
        git describe --always --abbrev=7");
    let meta = json!({"platform": "cpu", "version": stamp, "finished": true});
    let run = json!({"meta": meta, "results": [{"check": "a", "status": "PASS"}]});
    project.write("../run.json", run.to_string());
    let gate = format!(
        "dunnage image --arch cpu; dunnage gate example/demo:{stamp}-cpu --run ../run.json"
    );

    project
        .try_sh(&format!("touch notes.txt; {gate}"))
        .expect(0, &[]);
    project
        .try_sh(&format!("touch vendor/libs/new; {gate}"))
        .expect(1, &["did not track"]);
}

#[test]
fn a_record_replaces_only_an_earlier_record() {
    let project = gated_demo();
    project.write("../tests.xml", PASSING_REPORT);
    let gate = format!("dunnage gate {GATED} --run ../tests.xml --record");
    for input in ["../tests.xml", "images/demo.toml"] {
        let before = project.read(input);
        project
            .try_sh(&format!("{gate} {input}"))
            .expect(2, &["is no gate record"]);
        assert_eq!(project.read(input), before);
    }
    project.sh(&format!(
        "ln -s real.json ../link.json
        {gate} ../link.json
        {gate} ../link.json
        test -L ../link.json"
    ));
    assert!(project.read("../real.json").contains("supersedes"));
}

#[test]
fn release_refuses_the_same_trees_in_every_verb() {
    let verbs = [
        "image --arch cpu".into(),
        "payload --arch cpu --out ../out.tgz".into(),
        format!("swap {GATED}"),
        format!("swap {GATED} --binary server"),
    ];
    let untrack =
        |file: &str| format!("git rm -q --cached {file}; git commit -qm more; git tag v3");
    for (change, status, words) in [
        ("true".into(), 0, "taken from the local cache"),
        ("printf three >> server".into(), 1, "dirty"),
        ("git commit -q --allow-empty -m more".into(), 1, "no tag"),
        ("export VERSION=9".into(), 1, "VERSION is 9"),
        (
            untrack("server"),
            1,
            "does not track these inputs:\n  server",
        ),
        (untrack("vendor/libs/link"), 1, "vendor/libs/link"),
        (untrack("payloads/server.toml"), 1, "payloads/server.toml"),
    ] {
        let project = gated_demo();
        project.sh("git init -q
            git add .
            git commit -qm two
            git tag v2");
        // A variable lasts only as long as its shell, so it is set again for each verb.
        let mut each_time = "";
        if change.starts_with("export") {
            each_time = &change;
        } else {
            project.sh(&change);
        }
        for verb in &verbs {
            let script = format!("{each_time}\ndunnage {verb} --release");
            project.try_sh(&script).expect(status, &[words]);
        }
    }
}

#[test]
fn provenance_that_the_key_did_not_sign_decides_nothing() {
    if !have("openssl") {
        return;
    }
    for build_key in ["--key ../key", ""] {
        let project = Project::demo();
        let build = "VERSION=1 dunnage image --arch cpu --to oci:../out:1";
        let gate = "dunnage gate oci:../out:1 --exec true --key ../key";
        project.sh(&format!(
            "{NEW_KEY}
            {build} {build_key}
            {gate}"
        ));

        // The same digest, with provenance that says to install only the libraries.
        project.replace(
            "images/demo.toml",
            "[config]",
            "install_root = '/usr/lib'\n[config]",
        );
        project.sh(&format!(
            "DUNNAGE_CACHE=../stranger {build}; rm -r ../cache"
        ));
        project.sh("dunnage deploy oci:../out:1 --key ../key --dir ../opt
            test -x ../opt/current/usr/bin/server");

        let again = project.try_sh(&format!("{gate} --record ../gate.json"));
        if build_key.is_empty() {
            again.expect(1, &["provenance that differs"]);
        } else {
            again.expect(0, &[]);
            assert!(
                project
                    .read("../gate.json")
                    .contains("\"install_root\": null")
            );
        }
    }
}

#[test]
fn of_gates_that_attach_at_once_the_failed_one_is_never_lost() {
    let Some(registry) = Registry::distribution() else {
        return;
    };
    let project = Project::demo();
    project.sh("VERSION=1 dunnage image --arch cpu");
    for round in 0..4 {
        for image in [
            format!("docker://{}/round{round}:1", registry.host),
            format!("oci:../round{round}:1"),
        ] {
            project.sh(&format!(
                r#"dunnage copy {GATED} {image}
                rm -rf ../at ../store-*
                mkdir ../at
                for gate in 1 2 3 4; do
                    wait_for_all="touch ../at/$gate
                        until [ \$(ls ../at | wc -l) = 4 ]; do sleep 0.005; done"
                    DUNNAGE_CACHE=../store-$gate dunnage gate {image} \
                        --exec "$wait_for_all; test $gate != 3" &
                done
                wait"#
            ));
            project
                .try_sh(&format!("dunnage verify {image}"))
                .expect(1, &["failed its last gate"]);
        }
    }
}

/// The first release wrote this layout, record and native install. Its gates have only clocks.
#[test]
fn the_gates_proofs_and_installs_of_the_first_release_still_hold() {
    let project = Project::demo();
    let archive = repository().join("xtask/tests/cli/releases-v1.tgz");
    project.sh(&format!("tar -C .. -xzf '{}'", archive.display()));
    let verify = |tag: &str| {
        project.try_sh(&format!(
            "dunnage verify oci:../layout:{tag} --key ../key.pub"
        ))
    };
    verify("mended").expect(
        0,
        &[
            "passed, and matches it",
            "does not record whether anything ran on: cpu",
        ],
    );
    verify("swapped").expect(0, &["the proof holds"]);
    verify("failed").expect(1, &["failed its last gate: exec"]);
    project
        .try_sh("dunnage matrix ../gate.json")
        .expect(0, &["| **cpu** |", "green"]);

    project.sh("VERSION=new dunnage swap oci:../layout:swapped --key ../key.pub");
    project
        .try_sh("dunnage rollback --dir ../opt")
        .expect(0, &["versions/mended-"]);
    project.sh("dunnage deploy oci:../layout:swapped --dir ../opt
        dunnage deploy example/demo:new-cpu --dir ../opt");

    project.sh("dunnage gate oci:../layout:failed --exec true
        dunnage verify oci:../layout:failed");
    project
        .try_sh("dunnage gate oci:../layout:mended --exec false")
        .expect(1, &[]);
    project
        .try_sh("dunnage verify oci:../layout:swapped")
        .expect(1, &["failed its last gate"]);
}

#[test]
fn a_failed_run_is_recorded_beside_one_that_is_refused() {
    let project = gated_demo();
    project.write(
        "../failed.xml",
        "<testsuite><testcase name='a'><failure/></testcase></testsuite>",
    );
    project.write(
        "../skipped.xml",
        "<testsuite><testcase name='a'><skipped/></testcase></testsuite>",
    );
    let gate = format!("dunnage gate {GATED} --run ../skipped.xml --run ../failed.xml");
    project
        .try_sh(&gate)
        .expect(1, &["failed its gate", "skipped every check"]);
    project
        .try_sh(&format!("dunnage verify {GATED}"))
        .expect(1, &["JUnit reports"]);
}

#[test]
fn a_swap_is_not_sent_where_its_base_is_known_to_have_failed() {
    let project = gated_demo();
    project.sh(&format!("dunnage copy {GATED} oci:../out:1"));
    project
        .try_sh("DUNNAGE_CACHE=../other dunnage gate oci:../out:1 --exec false")
        .expect(1, &[]);
    let swap = format!("VERSION=2 dunnage swap {GATED} --to oci:../out:2");
    project.try_sh(&swap).expect(1, &["failed its last gate"]);
    project
        .try_sh("dunnage verify oci:../out:2")
        .expect(2, &["no image `2`"]);
}

#[test]
fn a_swap_that_keeps_the_stamp_of_its_base_cannot_use_its_run() {
    let project = gated_demo();
    project.write("../tests.xml", PASSING_REPORT);
    let gate = format!("VERSION=1 dunnage swap {GATED}; dunnage gate {GATED} --run ../tests.xml");
    project
        .try_sh(&gate)
        .expect(1, &["other builds also get the version 1"]);
}

#[test]
fn a_gate_and_a_proof_say_that_a_step_was_not_confined() {
    let project = Project::with_toolchains();
    project.write_demo();
    let version = unique();
    let step = format!(
        "[command.make]
        run = 'echo {version} > $OUT/made'
        [[files]]
        step = 'make'
        to = '/made'\n"
    );
    project.append("payloads/libs.toml", &step);
    let without_landlock = crate::steps_confinement::lacking(&project, "landlock");
    project.sh(&format!(
        "dunnage lock; VERSION={version} {without_landlock} dunnage image --arch cpu"
    ));

    let gated = format!("example/demo:{version}-cpu");
    let gate = project.try_sh(&format!("dunnage gate {gated} --exec true"));
    gate.expect(0, &["built with nothing to confine it: command.make"]);
    project.sh("printf two >> server
        git init -q
        git add .
        git commit -qm two
        git tag v2");
    let swap = format!("VERSION=2 dunnage swap {gated} --to oci:../out:2");
    project
        .try_sh(&format!("{swap} --release"))
        .expect(1, &["command.make ran unconfined"]);
    project.sh(&swap);
    project
        .try_sh("dunnage verify oci:../out:2")
        .expect(0, &["command.make ran unconfined"]);
}
