//! Under `[adopt]`, a link counts by what it leads to.

use crate::support::{Project, repository};

const GATE: &str = "dunnage gate example/demo:1-cpu --exec true --commit HEAD";
const SWAP: &str = "VERSION=2 dunnage swap example/demo:1-cpu";
const COMMIT: &str = "git add -A; git commit -qm more";

/// The demo with the folders `native` and `shared`, gated after `script` has filled them.
fn gated(patterns: &str, script: &str) -> Project {
    let project = Project::demo();
    let table = format!("\n[adopt]\nnative = [{patterns}]\n");
    project.append("images/demo.toml", &table);
    project.sh(&format!(
        "mkdir native shared; echo 1 > shared/a.h; echo 1 > shared/other.h; git init -q
        {script}
        {COMMIT}; VERSION=1 dunnage image --arch cpu; {GATE}; printf two >> server; {SWAP}"
    ));
    project
}

/// Changes a file, expects a refusal that names `input`, and changes it back.
#[track_caller]
fn assert_guarded(project: &Project, file: &str, input: &str) {
    let before = project.read(file);
    project.append(file, "edited");
    project.try_sh(SWAP).expect(1, &["inputs differ", input]);
    project.write(file, before);
}

#[test]
fn every_link_of_a_chain_counts_and_so_does_its_end() {
    let project = gated(
        "'native'",
        "ln -s shared alias; ln -s a.h shared/middle.h; ln -s ../alias/middle.h native/a.h
        ln -s $PWD/shared/b.h native/absolute.h; echo 1 > shared/b.h
        ln -s ../shared/later.h native/dangling.h; ln -s loop native/loop",
    );
    assert_guarded(&project, "native/a.h", "shared/a.h");
    assert_guarded(&project, "native/absolute.h", "shared/b.h");
    project.sh(&format!("echo 2 > shared/other.h; {SWAP}"));

    let changes = [
        ("ln -sf other.h shared/middle.h", "shared/middle.h"),
        ("cp -r shared copy; ln -sfn copy alias", "alias"),
        ("touch shared/later.h", "shared/later.h"),
    ];
    for (change, input) in changes {
        let committed = format!("{change}; {COMMIT}; {SWAP}");
        project.try_sh(&committed).expect(1, &[input]);
        project.sh("git reset -q --hard HEAD~; printf two >> server");
    }
}

#[test]
fn a_commit_is_read_through_its_own_links() {
    let project = gated("'native'", "ln -s ../shared/a.h native/a.h");
    for change in ["echo 2 > shared/a.h", "ln -sf ../shared/other.h native/a.h"] {
        let gate_then_swap = format!("{change}; {GATE}; {SWAP}");
        project.try_sh(&gate_then_swap).expect(1, &["shared/a.h"]);
        project.sh(&format!("git checkout -q native shared; {SWAP}"));
    }
}

#[test]
fn the_patterns_apply_inside_a_linked_folder() {
    let project = gated(
        "'native/**/*.h', '!**/other.h'",
        "ln -s ../shared native/include; ln -s . shared/again
        mkdir deep; echo 1 > deep/c.h; ln -s ../deep shared/deep",
    );
    assert_guarded(&project, "shared/a.h", "shared/a.h");
    assert_guarded(&project, "deep/c.h", "deep/c.h");
    project.sh(&format!(
        "touch shared/x.go; echo 2 > shared/other.h; {SWAP}"
    ));
    let added = format!("touch shared/new.h; {SWAP}");
    project.try_sh(&added).expect(1, &["shared/new.h"]);
}

#[test]
fn what_git_does_not_keep_counts_as_it_was_at_the_gate() {
    let project = gated(
        "'native'",
        "mkdir ../sdk made; echo 1 > ../sdk/s.h; echo 1 > made/m.h; echo '/made/*.h' > .gitignore
        ln -s ../../sdk native/sdk; ln -s ../made/m.h native/m.h",
    );
    project.try_sh(GATE).expect(0, &["as they are now"]);
    assert_guarded(&project, "../sdk/s.h", "native/sdk/s.h (not in git)");
    assert_guarded(&project, "made/m.h", "native/m.h (not in git)");
    let removed = format!("{SWAP}; rm -r ../sdk; {SWAP}");
    project.try_sh(&removed).expect(1, &["native/sdk/s.h"]);
}

#[test]
fn links_into_and_out_of_a_submodule_count() {
    let submodule = "git init -q ../library; cd ../library
        echo 1 > l.h; git add .; git commit -qm one; cd ../project
        git -c protocol.file.allow=always submodule -q add ../library library";

    let script = format!("{submodule}; ln -s ../library/l.h native/l.h");
    let project = gated("'native'", &script);
    assert_guarded(&project, "native/l.h", "library");
    project.sh(&format!("git submodule -q deinit library; {SWAP}"));
    let bump = format!(
        "git submodule -q update --init; git -C library commit -qm two --allow-empty; {SWAP}"
    );
    project.try_sh(&bump).expect(1, &["library"]);

    let script = format!(
        "{submodule}; cd library; ln -s ../shared/a.h a.h; git add .; git commit -qm two; cd .."
    );
    let project = gated("'library'", &script);
    assert_guarded(&project, "library/a.h", "shared/a.h");
}

#[test]
fn a_project_in_a_subfolder_may_link_to_the_rest_of_its_repository() {
    let project = gated(
        "'native'",
        "rm -r .git; git init -q ..; echo cache > ../.gitignore
        echo 1 > ../top.h; ln -s ../../top.h native/top.h",
    );
    assert_guarded(&project, "native/top.h", "../top.h");
}

/// The archive holds the demo with `native/a.h` linked to `shared/a.h`, and the store in which the
/// first release gated it.
#[test]
fn a_gate_of_the_first_release_is_completed_from_its_commit() {
    let project = Project::new();
    let archive = repository().join("xtask/tests/cli/listed-v1.tgz");
    project.sh(&format!(
        "tar -C .. --no-same-owner -xzf '{}'",
        archive.display()
    ));
    project.sh(&format!("printf two >> server; {SWAP}"));
    assert_guarded(&project, "native/a.h", "shared/a.h");

    let without_commit = format!("rm -r .git; git init -q; {COMMIT}; {SWAP}");
    let words = ["is not here", "not checked", "shared/a.h"];
    project.try_sh(&without_commit).expect(0, &words);
    assert_guarded(&project, "native/plain.h", "native/plain.h");
}
