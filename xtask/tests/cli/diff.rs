//! `diff` between folders, and between images that another tool built.

use dunnage_testkit::have;
use serde_json::{Value, json};

use crate::support::Project;

/// `oci:layout:one` has `root` in one layer. `oci:layout:two` reaches the same files in three, at
/// another time, with a label and a hard link.
fn with_two_layerings() -> Project {
    let project = Project::new();
    project.sh("mkdir -p root/lib
        echo same > root/lib/a
        echo same > root/lib/b
        ln -s a root/lib/link
        umoci init --layout layout
        umoci new --image layout:one
        umoci insert --rootless --image layout:one root /
        cp -R root first
        echo old > first/lib/a
        echo gone > first/gone
        cp -R root last
        ln -f last/lib/a last/lib/b
        touch -d 2001-01-01 last/lib/a
        umoci new --image layout:two
        umoci insert --rootless --image layout:two first /
        umoci insert --rootless --image layout:two --whiteout /gone
        umoci insert --rootless --image layout:two last /
        umoci config --image layout:two --config.label version=2");
    project
}

#[test]
fn layering_times_labels_and_hard_links_are_no_difference() {
    if have("umoci") {
        let printed = with_two_layerings().sh("dunnage diff oci:layout:one oci:layout:two");
        let summary = "4 = 4 entries, no SONAME or symlink change";
        assert_eq!(printed.lines().last(), Some(summary));
    }
}

#[test]
fn the_changed_packages_and_the_bytes_to_pull_are_told() {
    if !have("umoci") {
        return;
    }
    let project = Project::new();
    project.sh("wheel() {
            mkdir -p $1/$2-$3.dist-info
            echo $2.py,, > $1/$2-$3.dist-info/RECORD
            echo $4 > $1/$2.py
        }
        wheel old upgraded 1; wheel new upgraded 2
        wheel old patched 1 a; wheel new patched 1 b
        wheel old dropped 1; wheel new gained 1
        wheel base below 1; wheel top above 1
        umoci init --layout layout
        for tag in old new; do
            umoci new --image layout:$tag
            for layer in base $tag top; do
                umoci insert --rootless --image layout:$tag $layer /site
            done
        done");
    let diff = |more: &str| {
        let command = format!("dunnage diff oci:layout:old oci:layout:new {more}");
        project.try_sh(&command).expect(1, &[]).stdout
    };
    let packages = "Packages
  dropped (python): 1 → (none)
  gained (python): (none) → 1
  patched (python): still 1, but differs in 1 path
  upgraded (python): 1 → 2

";
    assert!(diff("").starts_with(packages), "{}", diff(""));
    assert!(diff("").contains("has the first image: 1 layer, "));

    let layers = &project.json("dunnage inspect oci:layout:new")["layers"];
    let size = |position: usize| layers[position]["size"].as_u64().unwrap();
    let report: Value = serde_json::from_str(&diff("--json")).unwrap();
    assert_eq!(
        report["pull"],
        json!({"layers": 1, "bytes": size(1), "bytes_on_classic_store": size(1) + size(2)})
    );

    let part: Value = serde_json::from_str(&diff("--json --path /site/patched.py")).unwrap();
    assert_eq!(part["packages"].as_array().unwrap().len(), 1);
    assert_eq!(part["pull"], Value::Null);
}

#[test]
fn the_run_configuration_is_a_difference_unless_a_path_is_given() {
    if !have("umoci") {
        return;
    }
    let project = with_two_layerings();
    project.sh("umoci config --image layout:two --config.env MODE=fast");
    project
        .try_sh("dunnage diff oci:layout:one oci:layout:two")
        .expect(1, &["Env MODE: (none) → fast"]);
    project.sh("dunnage diff oci:layout:one oci:layout:two --path /lib");
    project
        .try_sh("dunnage diff oci:layout:one oci:layout:two --path /lbi")
        .expect(2, &["neither side has /lbi"]);
}

#[test]
fn a_layer_that_both_name_must_be_in_both() {
    if !have("umoci") {
        return;
    }
    let project = with_two_layerings();
    project.sh("cp -R layout hollow
        for blob in hollow/blobs/sha256/*; do
            if gzip -t < $blob 2>/dev/null; then rm $blob; fi
        done");
    project
        .try_sh("dunnage diff oci:hollow:two oci:layout:two")
        .expect(2, &["is missing from", "hollow"]);
}

#[test]
fn folders_differ_by_content_mode_and_link() {
    let project = Project::new();
    project.sh("mkdir old
        echo 1 > old/a
        echo 1 > old/b
        ln -s a old/link
        cp -a old new
        dunnage diff ./old ./new");
    project.sh("echo 2 > new/a
        chmod +x new/b
        ln -sf b new/link
        touch 'new/*x*'");

    let summary = "3 → 4 entries (1 added, 3 changed), 0 SONAME changes, 1 symlink change";
    project
        .try_sh("dunnage diff ./old ./new --markdown")
        .expect(1, &[r"- /\*x\*", "link target: a → b", summary]);

    let printed = project
        .try_sh("dunnage diff ./old ./new --json")
        .expect(1, &[])
        .stdout;
    let report: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(report["added"], json!(["/*x*"]));
}

#[test]
fn a_version_that_changes_with_no_file_is_told() {
    let project = Project::new();
    project.write("old/lib/apk/db/installed", "P:p\nV:1-r0\n");
    project.write("new/lib/apk/db/installed", "P:p\nV:1-r1\n\nP:meta\nV:2\n");
    project
        .try_sh("dunnage diff ./old ./new")
        .expect(1, &["p (apk): 1-r0 → 1-r1", "meta (apk): (none) → 2"]);
}
