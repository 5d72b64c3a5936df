//! Steps that fail, and builders that do.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use super::{payload_of, with_commands};
use crate::steps::BUILD;
use crate::support::{Project, unique};

/// Kills a process and all below it, as a machine that goes down would.
const KILL_TREE: &str = r#"
    tree() { echo $1; for child in $(cat /proc/$1/task/*/children); do tree $child; done; }
    kill -9 $(tree $(cat "$DUNNAGE_TEST_DOOMED")) || true"#;

/// A step tells which engine it is on by the paths of its mounts.
const WAIT_IF_DOOMED: &str =
    "if grep /etc/hosts /proc/self/mountinfo | grep -q doomed; then echo waiting; sleep 120; fi";

const LOG_SAYS_WAITING: &str = "grep -qx waiting $DUNNAGE_CACHE/v1/logs/command.*";

fn await_success(project: &Project, script: &str) {
    for _ in 0..1000 {
        if project.try_sh(script).status == 0 {
            return;
        }
        thread::sleep(Duration::from_millis(100));
    }
    panic!("`{script}` never succeeded");
}

#[test]
#[ignore = "needs builders"]
fn steps_run_side_by_side_and_a_builder_that_dies_costs_only_its_own() {
    let mut payload = payload_of("uses = ['one', 'two']", "cat $DEPS/*/name > $OUT/names");
    for name in ["one", "two"] {
        let script = format!("{WAIT_IF_DOOMED}; echo {name} > $OUT/name");
        payload += &format!("[command.{name}]\nrun = '{script}'\n");
    }
    let project = with_commands(&payload);
    let here = project.digest(&format!("DUNNAGE_CACHE=../elsewhere {BUILD}"));

    let mut build = project.shell(&format!("{BUILD} --builder doomed --builder classic"));
    let build = build.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut build = build.spawn().unwrap();
    let mut stderr = BufReader::new(build.stderr.take().unwrap());

    // One step ends while the other is under way.
    let mut notes = String::new();
    while !notes.contains(": done in") {
        assert_ne!(stderr.read_line(&mut notes).unwrap(), 0, "{notes}");
    }
    await_success(&project, LOG_SAYS_WAITING);
    project.sh(KILL_TREE);

    stderr.read_to_string(&mut notes).unwrap();
    let ended = build.wait_with_output().unwrap();
    assert!(ended.status.success(), "{notes}");
    assert!(String::from_utf8_lossy(&ended.stdout).contains(&here));
    for (note, count) in [
        ("running on doomed", 1),
        ("lost the builder doomed", 1),
        ("running on classic", 3),
    ] {
        assert_eq!(notes.matches(note).count(), count, "{notes}");
    }

    // A Dockerfile that fails is not taken for a builder that does, nor the other way round.
    let dockerfile = "files = [{ step = 'make', to = '/app' }]
        dockerfile.make = { inputs = ['src'], take = ['/src'] }";
    project.write("payloads/app.toml", dockerfile);
    project.write("Dockerfile", "FROM scratch\nCOPY absent /src\n");
    let on_both = format!("{BUILD} --builder doomed --builder classic");
    let failed = project.try_sh(&on_both);
    let failed = failed.expect(3, &["lost the builder doomed", "absent"]);
    assert!(!failed.stderr.contains("lost the builder classic"));
    project
        .try_sh(&format!("{BUILD} --builder doomed"))
        .expect(3, &["no builder is left", "doomed: "]);
}

#[test]
#[ignore = "needs builders"]
fn a_step_that_fails_says_why_once_and_no_other_starts() {
    let mut payload = payload_of("uses = ['one', 'two']", "true");
    for name in ["one", "two"] {
        payload += &format!("[command.{name}]\nrun = 'seq 500000; cat notes.txt'\n");
    }
    let project = with_commands(&payload);
    project.write("notes.txt", "undeclared");

    let failed = project.try_sh(&format!("{BUILD} --builder classic"));
    let failed = failed.expect(3, &["| 500000", "`notes.txt` is in the project"]);
    let runs = failed.stderr.matches("running on").count();
    assert_eq!(runs, 1, "{}", failed.stderr);
    // BuildKit itself keeps only the start of so long a log.
    let numbers = project.sh("grep -cx '[0-9]*' $DUNNAGE_CACHE/v1/logs/command.*");
    assert_eq!(numbers, "500000");

    project
        .try_sh(&format!("{BUILD} --builder classic --builder clasic"))
        .expect(2, &["no builder `clasic`", "docker buildx ls"]);
}

#[test]
#[ignore = "needs builders"]
fn a_step_on_a_builder_ends_with_dunnage() {
    let marker = unique();
    let script = format!("echo waiting; sleep 300; echo {marker}");
    let project = with_commands(&payload_of("", &script));
    let mut build = project.shell(&format!("exec {BUILD} --builder classic"));
    let mut build = build.stderr(Stdio::null()).spawn().unwrap();
    await_success(&project, LOG_SAYS_WAITING);

    project.write("../marker", marker);
    let is_running = "grep -qsf ../marker /proc/[0-9]*/cmdline";
    project.sh(is_running);
    build.kill().unwrap();
    build.wait().unwrap();
    await_success(&project, &format!("! {is_running}"));
}

#[test]
#[ignore = "needs builders"]
fn a_step_may_not_write_outside_its_folders_or_outlive_its_command() {
    let build = format!("{BUILD} --builder classic");
    let script = "mkdir -p /usr/local; echo > /usr/local/stray; echo > $OUT/file";
    with_commands(&payload_of("", script))
        .try_sh(&build)
        .expect(3, &["wrote `/usr/local/stray`, outside its own folders"]);

    let script = "head -c 30000000 /dev/zero > $OUT/log; while :; do echo >> $OUT/log; done &";
    with_commands(&payload_of("", script)).sh(&build);
}

#[test]
#[ignore = "needs builders"]
fn a_full_disk_here_is_not_blamed_on_a_builder() {
    let project = with_commands(&payload_of("", "head -c 400000000 /dev/zero > $OUT/large"));
    let failed = project.try_sh(&format!(
        "mkdir ../cache; unshare --mount sh -ec 'mount -t tmpfs -o size=400m small ../cache
            {BUILD} --builder classic --builder default'"
    ));
    let failed = failed.expect(3, &["running on classic", "not enough space"]);
    assert!(!failed.stderr.contains("lost the"), "{}", failed.stderr);
}
