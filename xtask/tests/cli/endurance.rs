//! Kills, a full disk, builds side by side, and damage. After each, the next run gives the right
//! digest and nothing is lost.
//!
//! `DUNNAGE_TEST_KILLS=200` is the long mode.

use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use dunnage_store::Digest;
use dunnage_testkit::require;

use crate::support::Project;
use crate::swapping::GATED;

/// Cuts the demo's front back to the bare program, without what a test has appended.
const RESET_FRONT: &str = "truncate -s 132 server";

/// The same on every run.
fn random(seed: impl std::fmt::Display, below: u64) -> u64 {
    u64::from_str_radix(&Digest::of(seed.to_string()).short(), 16).unwrap() % below
}

/// The demo with a few megabytes in it, gated at version 1.
fn heavy_demo() -> Project {
    let project = Project::demo();
    project.sh(&format!(
        "seq 900000 > vendor/libs/numbers
        VERSION=1 dunnage image --arch cpu --to oci:../layout:1
        dunnage gate {GATED} --exec true"
    ));
    project
}

fn require_nothing_lost(project: &Project) {
    project.sh("dunnage cache verify; dunnage verify oci:../layout:1");
    project
        .try_sh(&format!("dunnage verify {GATED}"))
        .expect(0, &["passed, and matches it"]);
}

/// Starts `job` and kills it after `delay`. Returns whether that cut it short.
fn kill_after(project: &Project, job: &str, delay: Duration) -> bool {
    let mut shell = project.shell(job);
    shell.stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = shell.spawn().unwrap();
    std::thread::sleep(delay);
    child.kill().unwrap();
    !child.wait().unwrap().success()
}

#[test]
fn a_kill_at_any_moment_loses_nothing() {
    let project = heavy_demo();
    let verbs = [
        "image --arch cpu --to oci:../layout:new",
        "swap example/demo:1-cpu --to oci:../layout:new",
        "copy oci:../layout:new oci-archive:../new.tar",
        "cache trim --max-gb 0",
    ];
    let kills = std::env::var("DUNNAGE_TEST_KILLS").map_or(24, |kills| kills.parse().unwrap());
    // How long each verb took last time. The first cycle only measures, and kills nothing.
    let mut durations: [Option<Duration>; 4] = [None; 4];
    let mut interrupted = 0;

    for round in 0.. {
        let cycle = round / verbs.len();
        let turn = round % verbs.len();
        let verb = verbs[turn];
        let job = format!("VERSION=r{cycle} exec dunnage {verb}");
        // The build and the swap each get a front of their own.
        let edition = cycle * 2 + usize::from(turn > 0);
        project.sh(&format!("{RESET_FRONT}; seq {edition} 500000 >> server"));

        if let Some(duration) = durations[turn] {
            let delay = duration / 1000 * random(round, 1000) as u32;
            if kill_after(&project, &job, delay) {
                interrupted += 1;
            }
            require_nothing_lost(&project);
            project.sh("dunnage verify --bytes-only oci:../layout:new
                dunnage verify --bytes-only oci-archive:../new.tar");
        }

        let started = Instant::now();
        let result = project.json(&job);
        durations[turn] = Some(started.elapsed());

        let makes_an_image = verb.starts_with("image") || verb.starts_with("swap");
        if makes_an_image {
            let clean = project.digest(&format!(
                "rm -rf ../clean
                DUNNAGE_CACHE=../clean VERSION=r{cycle} dunnage image --arch cpu"
            ));
            assert_eq!(result["digest"], clean, "{job}");
            let written = project.digest("dunnage verify --bytes-only oci:../layout:new");
            assert_eq!(result["digest"], written);
        }
        if interrupted >= kills {
            break;
        }
    }
}

#[test]
fn a_full_disk_is_an_error_and_the_next_run_succeeds() {
    let project = heavy_demo();
    let in_namespace = "unshare --user --map-root-user --mount sh -e";
    let has_namespaces = project.try_sh(&format!("{in_namespace} -c true")).status == 0;
    if !require("user namespaces", has_namespaces) {
        return;
    }

    project.sh("seq 2 900000 >> server");
    let right = project.digest("DUNNAGE_CACHE=../clean dunnage image --arch cpu");
    let script = format!(
        r#"mkdir ../small
        mount -t tmpfs -o size=24m small ../small
        export DUNNAGE_CACHE=$PWD/../small/cache
        for left in 0 8 600 2100 2400 3000; do
            rm -rf ../small/*
            cp -a ../cache ../layout ../small

            # Fills the disk until only $left KiB are free.
            head -c ${{left}}k /dev/zero > ../small/room
            cat /dev/zero > ../small/filler 2>/dev/null || rm ../small/room

            status=0
            dunnage image --arch cpu --to oci:../small/layout:2 2> ../said || status=$?
            test $status = 3
            grep -qi space ../said

            rm ../small/filler
            dunnage image --arch cpu --to oci:../small/layout:2 | grep -x {right}
            dunnage cache verify
            dunnage verify {GATED}
            dunnage verify oci:../small/layout:1
            dunnage verify --bytes-only oci:../small/layout:2
        done"#
    );
    project.write("../fill.sh", script);
    project.sh(&format!("{in_namespace} -x ../fill.sh >/dev/null"));
}

#[test]
fn eight_builds_at_once_share_a_cache_and_a_layout() {
    let project = heavy_demo();
    project.sh("seq 3 900000 > vendor/libs/numbers");
    let build = |number: usize| format!("VERSION=n{number} dunnage image --arch cpu");
    let digests: Vec<_> = std::thread::scope(|scope| {
        let project = &project;
        let threads: Vec<_> = (0..8)
            .map(|number| {
                scope.spawn(move || {
                    project.digest(&format!("{} --to oci:../layout:n{number}", build(number)))
                })
            })
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });

    for (number, digest) in digests.iter().enumerate() {
        let clean = format!("DUNNAGE_CACHE=../clean {}", build(number));
        assert_eq!(*digest, project.digest(&clean));
        let verify = format!("dunnage verify --bytes-only oci:../layout:n{number}");
        assert_eq!(*digest, project.digest(&verify));
    }
    require_nothing_lost(&project);
}

#[test]
fn any_one_file_of_the_cache_can_be_damaged() {
    let project = Project::demo();
    let build = "rm -rf ../out; dunnage image --arch cpu --to oci:../out:v1";
    let right = project.digest(&format!("sleep 0.1; {build}"));
    project.sh("cp -a ../cache ../whole");

    let files = project.sh("cd ../cache; find . -type f -size +0");
    for (number, name) in files.lines().enumerate() {
        project.sh("rm -rf ../cache; cp -a ../whole ../cache");
        // As a failing disk would, this leaves the size and the time as they were.
        let file = std::fs::File::options()
            .write(true)
            .open(project.cache.join(name))
            .unwrap();
        let meta = file.metadata().unwrap();
        file.write_all_at(b"\x01", random(number, meta.len()))
            .unwrap();
        file.set_modified(meta.modified().unwrap()).unwrap();
        assert_eq!(project.digest(build), right, "{name}");
        assert_eq!(
            project.digest("dunnage verify --bytes-only oci:../out:v1"),
            right,
            "{name}"
        );
    }
}

#[test]
fn a_file_that_changes_during_the_build_never_gives_a_mixture() {
    let project = heavy_demo();
    let mut writer = project
        .shell("while :; do echo more >> vendor/libs/numbers; done")
        .spawn()
        .unwrap();
    let ran = project.try_sh("sleep 0.2; dunnage image --arch cpu");
    writer.kill().unwrap();
    writer.wait().unwrap();

    ran.expect(3, &["vendor/libs/numbers changed while it was being read"]);
    assert_eq!(
        project.digest("dunnage image --arch cpu"),
        project.digest("DUNNAGE_CACHE=../clean dunnage image --arch cpu")
    );
    require_nothing_lost(&project);
}

#[test]
fn a_layer_far_larger_than_the_memory_allowed_is_built_and_read() {
    let project = Project::demo();
    project.sh("truncate -s 600M vendor/libs/large
        ulimit -d 200000
        export RAYON_NUM_THREADS=2
        dunnage image --arch cpu --to oci:../out:t
        dunnage verify --bytes-only oci:../out:t");
}

#[test]
fn a_trim_keeps_tagged_images_and_the_records_of_gates_and_drops_the_rest() {
    let project = heavy_demo();
    let gated = project.digest(&format!("dunnage verify {GATED}"));
    let untagged = project.digest("seq 5 900000 >> server; VERSION=2 dunnage image --arch cpu");
    project.sh(&format!(
        "{RESET_FRONT}
        printf three >> server
        VERSION=3 dunnage image --arch cpu
        dunnage cache untag {GATED}
        dunnage cache untag example/demo:2-cpu"
    ));
    project.sh(&format!(
        "dunnage cache trim; dunnage verify --bytes-only {untagged}"
    ));

    let trimmed = project.json("dunnage cache trim --older-than 0");
    assert!(trimmed["freed"].as_u64().unwrap() > 1_000_000);
    project
        .try_sh(&format!("dunnage verify --bytes-only {untagged}"))
        .expect(2, &["no such image"]);
    project.sh("dunnage verify --bytes-only example/demo:3-cpu");
    project
        .try_sh(&format!("dunnage verify {gated}"))
        .expect(2, &["no such image"]);

    // The gate was kept, and counts again once its image is rebuilt.
    project.sh(&format!(
        "{RESET_FRONT}
        VERSION=1 dunnage image --arch cpu
        dunnage verify {GATED}"
    ));
}
