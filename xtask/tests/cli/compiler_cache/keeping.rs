//! Objects that outlast a kill, damage or an upgrade, and those that travel in a shared cache.

use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use super::{COMPILE, LINK, Subject};
use crate::steps::{BUILD, PACK, run_built};
use crate::support::Project;

#[test]
fn a_step_outlasts_an_upgrade_of_dunnage() {
    let subject = Subject::in_c(&format!(
        "until [ -e go ]; do touch waits; sleep 0.1; done\n{COMPILE}"
    ));
    let sources = format!("$DUNNAGE_CACHE/v1/work/command.{}-*/src/src", subject.step);
    let script = format!(
        "cp $(command -v dunnage) ../old; ../old image --arch cpu &
        until [ -e {sources}/waits ]; do kill -0 $!; sleep 0.1; done
        rm ../old; echo new > ../old; touch $(echo {sources})/go; wait $!"
    );
    subject.project.try_sh(&script).expect(0, &["0 of 2"]);
}

#[test]
fn a_damaged_entry_is_a_miss() {
    let subject = Subject::in_c(COMPILE);
    subject.expect_hits("0 of 2");
    for damage in ["truncate -s -9", "sed -i 1s/stderr.:./\\&X/"] {
        let objects = subject.objects();
        let script = format!("{damage} {objects}/*; echo >> src/unrelated");
        subject.project.sh(&script);
        assert_eq!(subject.expect_hits("0 of 2"), "1", "{damage}");
    }
}

#[test]
fn another_folder_gets_the_objects_that_do_not_hold_the_path() {
    // With `cache = true`, each project's step runs in a folder of its own.
    let script = r#"cc -g -isystem "$PWD/second" -c "$PWD/main.c"
        cc -D__FILE__="\"$PWD\"" -w -c other.c
        cc -o $OUT/app main.o; grep -q "$PWD" other.o"#;
    let subject = Subject::in_c(script);
    let elsewhere = Project::with_toolchains();
    subject.write_c(&elsewhere, script);
    elsewhere.write("src/unrelated", "");

    let shared = format!("oci:{}", elsewhere.outside("shared").display());
    for project in [&subject.project, &elsewhere] {
        project.append("payloads/app.toml", "cache = true\n");
    }
    let first = format!("{PACK} --cache-to {shared}");
    subject.project.try_sh(&first).expect(0, &["0 of 2"]);

    let report = elsewhere.json(&format!("{BUILD} --cache-from {shared}"));
    let what = format!("1 of the objects of command.{}", subject.step);
    let expected = serde_json::json!({ "what": what, "from": "shared_cache" });
    assert_eq!(report["reused"][0], expected);
}

#[test]
fn a_build_that_is_killed_goes_on_where_it_stopped() {
    let script = format!("cc -Ifirst -isystem second -MMD -c main.c; sh pause\n{COMPILE}");
    let subject = Subject::in_c(&script);
    let project = &subject.project;
    project.write("src/pause", "sleep 600");
    let mut shell = project.shell(&format!("exec {BUILD} 2>/dev/null"));
    let mut build = shell.process_group(0).spawn().unwrap();
    while project
        .try_sh(&format!("ls {}/*", subject.objects()))
        .status
        != 0
    {
        assert!(build.try_wait().unwrap().is_none());
        thread::sleep(Duration::from_millis(100));
    }
    build.kill().unwrap();
    build.wait().unwrap();

    project.write("src/pause", "");
    assert_eq!(subject.expect_hits("2 of 3"), "1");
}

#[test]
fn objects_travel_in_a_shared_cache_even_from_a_build_that_failed() {
    let subject = Subject::in_c(COMPILE);
    let project = &subject.project;
    let caches = "--cache-from oci:../shared --cache-to oci:../shared";
    let on_new_machine = format!("rm -rf {}; {BUILD} {caches}", subject.objects());

    project.write("src/other.c", "wrong");
    project.try_sh(&on_new_machine).expect(3, &["0 of 1"]);
    project.write("src/other.c", "int right;");
    let ran = project.try_sh(&on_new_machine).expect(0, &["1 of 2"]);
    // The image's tag is worth a note, and those of the cache's entries are not.
    let moves = ran.stderr.matches("moved the tag").count();
    assert_eq!(moves, 1, "{}", ran.stderr);

    // This one never comes to `other.c`, and must not drop it.
    project.append("src/main.c", "int more;");
    project.replace("payloads/app.toml", "$name.c;", "$name.c; false;");
    let only_writing = on_new_machine.replace("--cache-from oci:../shared", "");
    project.try_sh(&only_writing).expect(3, &["0 of 1"]);
    project.replace("payloads/app.toml", " false;", "");
    project.try_sh(&on_new_machine).expect(0, &["2 of 2"]);
}

#[test]
fn an_object_of_a_compiler_that_changed_during_the_build_is_never_a_hit() {
    let subject = Subject::with_sdk(&format!(
        ". ./before; $COMPILER_CACHE $SDK/cc -c main.c; . ./after; {LINK}"
    ));
    let project = &subject.project;
    let build = format!("{BUILD} --cache-from oci:../shared --cache-to oci:../shared");
    let sources = format!("$DUNNAGE_CACHE/v1/work/command.{}-*/src/src", subject.step);
    let kill =
        format!("until [ -e {sources}/compiled ]; do kill -0 $!; sleep 0.1; done; kill -9 $!");

    for (after, end) in [("false", ""), ("sleep 600", &kill)] {
        project.append("src/main.c", "\n");
        project.write(
            "src/before",
            "until [ -e go ]; do touch waits; sleep 0.1; done",
        );
        project.write("src/after", format!("touch compiled; {after}"));
        project.sh(&format!(
            "{build} >&2 &
            until [ -e {sources}/waits ]; do kill -0 $!; sleep 0.1; done
            sed -i s/=1/=2/ ../sdk/cc; touch $(echo {sources})/go
            {end}
            wait; sed -i s/=2/=1/ ../sdk/cc"
        ));

        project.write("src/before", "");
        project.write("src/after", "");
        project.try_sh(&build).expect(0, &["0 of 1"]);
        assert_eq!(run_built(project, "app/app"), "1", "{after}");
    }
}

#[test]
fn a_build_that_fails_keeps_what_an_earlier_one_shared() {
    let subject = Subject::in_c(". ./compile");
    let project = &subject.project;
    let caches = "--cache-from oci:../shared --cache-to oci:../shared";
    let on_new_machine = format!("rm -rf {}; {BUILD} {caches}", subject.objects());
    for (names, hits) in [
        ("main", "0 of 1"),
        ("other", "0 of 1"),
        ("main other", "2 of 2"),
    ] {
        let compile = format!("for name in {names}; do cc -Isecond -c $name.c; done; false");
        project.write("src/compile", compile);
        project.try_sh(&on_new_machine).expect(3, &[hits]);
    }
}

#[test]
fn the_name_of_a_shared_object_is_forgotten_with_the_object() {
    let subject = Subject::in_c(COMPILE);
    let objects = subject.objects();
    let share_and_fetch = format!(
        "echo >> src/main.c; echo >> src/other.c; {BUILD} --cache-to oci:../shared; rm -r {objects}
        echo >> src/unrelated; {BUILD} --cache-from oci:../shared"
    );
    let is_named = "grep -rqFf ../names $DUNNAGE_CACHE/v1/memo/objects-fetched";
    let project = &subject.project;
    project.sh(&format!(
        "{share_and_fetch}; ls {objects} > ../names; {is_named}"
    ));
    project.sh(&share_and_fetch);
    project.try_sh(is_named).expect(1, &[]);
}
