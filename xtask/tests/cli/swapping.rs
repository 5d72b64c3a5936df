//! Gates, swaps and their refusals, on an image that needs no toolchain.

use serde_json::json;

use crate::support::Project;

pub const GATED: &str = "example/demo:1-cpu";
const SWAP: &str = "VERSION=2 dunnage swap example/demo:1-cpu";

/// The demo, gated at version 1, with its front edited since.
pub fn gated_demo() -> Project {
    let project = Project::demo();
    project.sh(&format!(
        "VERSION=1 dunnage image --arch cpu; dunnage gate {GATED} --exec true"
    ));
    project.sh("printf two >> server");
    project
}

#[test]
fn a_swap_has_the_digest_of_a_full_build_and_does_not_pile_up() {
    let project = gated_demo();
    project.write("docs/notes.md", "words");
    let swap = project.json(SWAP);
    assert_eq!(
        swap["digest"],
        project.digest("DUNNAGE_CACHE=../cold VERSION=2 dunnage image --arch cpu")
    );
    let record = swap["record"].as_str().unwrap();
    let ending =
        "nothing that a native step reads has changed; all 2 other files are hash-identical";
    assert!(record.ends_with(ending), "{record}");
    let changes = &swap["proof"]["comparison"]["config_changes"];
    assert_eq!(
        changes,
        &json!([{"field": "label org.opencontainers.image.version", "before": "1", "after": "2"}])
    );

    // Elsewhere, with nothing but the swap itself.
    project.sh("dunnage copy example/demo:2-cpu oci-archive:../two.tar
        rm -r ../cache
        printf three >> server");
    let again = project.json("VERSION=3 dunnage swap oci-archive:../two.tar --to oci:../three");
    assert_eq!(again["proof"]["gate"], swap["proof"]["gate"]);
    assert_eq!(
        project.json("rm -r ../cache ../two.tar; dunnage verify oci:../three")["layers"],
        2
    );
}

#[test]
fn a_swap_neither_reads_nor_needs_the_layers_below_the_front() {
    let project = gated_demo();
    let built = project.json("VERSION=x dunnage image --arch cpu");
    let digest = built["layers"][0]["blob"]["digest"].as_str().unwrap();
    let payload = digest.strip_prefix("sha256:").unwrap();

    project.sh(&format!(
        "dunnage copy {GATED} oci:../gated:1
        rm -r ../cache
        mv ../gated/blobs/sha256/{payload} ../layer"
    ));
    project.sh("VERSION=2 dunnage swap oci:../gated:1");
    project.sh(&format!(
        "mv ../layer ../gated/blobs/sha256/{payload}
        dunnage verify example/demo:2-cpu"
    ));
}

#[test]
fn every_kind_of_native_change_is_refused_and_named() {
    let changes = [
        ("printf A > vendor/libs/a.dat", "vendor/libs/a.dat"),
        ("touch vendor/libs/new", "vendor/libs/new"),
        ("rm vendor/libs/more/b.dat", "vendor/libs/more/b.dat"),
        ("chmod +x vendor/libs/a.dat", "vendor/libs/a.dat"),
        ("ln -sf more/b.dat vendor/libs/link", "vendor/libs/link"),
        (
            "sed -i s,lib/demo,lib/other, payloads/libs.toml",
            "payloads/libs.toml [[files]]",
        ),
        (
            "echo 'user = \"1\"' >> images/demo.toml",
            "images/demo.toml",
        ),
    ];
    for (change, named) in changes {
        let project = gated_demo();
        project
            .try_sh(&format!("{change}; {SWAP}"))
            .expect(1, &["native inputs differ", named]);
        project
            .try_sh(&format!("{SWAP} --binary server"))
            .expect(1, &[named]);
    }
}

#[test]
fn a_waiver_lets_one_change_through_and_is_recorded() {
    let project = gated_demo();
    project
        .try_sh(&format!("{SWAP} --waive vendor/libs/a.dat --reason why"))
        .expect(2, &["no native input that changed"]);
    project.sh("printf A > vendor/libs/a.dat; printf B > vendor/libs/more/b.dat");
    project
        .try_sh(&format!("{SWAP} --waive vendor/libs/a.dat --reason why"))
        .expect(1, &["b.dat"]);
    project.sh(&format!(
        "{SWAP} --waive vendor/libs/a.dat --waive vendor/libs/more/b.dat --reason 'only a comment'"
    ));
    project.try_sh("dunnage verify example/demo:2-cpu").expect(
        0,
        &["apart from the waived vendor/libs/a.dat (only a comment)"],
    );
}

#[test]
fn a_given_binary_needs_no_project_and_is_checked_against_the_image() {
    let project = gated_demo();
    let outside = format!("cd ..; {SWAP} --binary");
    project
        .try_sh(&format!("{outside} /bin/true"))
        .expect(1, &["ld-linux", "not tagged"]);
    project.try_sh(&format!("{outside} project/server")).expect(
        0,
        &[
            "whose source was not checked",
            "native inputs were not checked",
        ],
    );
    project
        .try_sh(&format!(
            "{outside} project/server --front /usr/lib/demo/a.dat"
        ))
        .expect(1, &["part of what it tested"]);
}

#[test]
fn there_is_no_gate_without_evidence_and_a_later_failure_outweighs_a_pass() {
    let project = Project::demo();
    let digest = project.digest("VERSION=1 dunnage image --arch cpu");
    project
        .try_sh(&format!("dunnage gate {GATED}"))
        .expect(1, &["nothing has shown"]);
    project.try_sh(SWAP).expect(1, &["has no gate"]);

    let variables = "$DUNNAGE_IMAGE $DUNNAGE_DIGEST $DUNNAGE_VERSION";
    let knows_the_image = format!(r#"test "{variables}" = "{GATED} {digest} 1""#);
    project.sh(&format!(
        "dunnage gate {GATED} --exec '{knows_the_image}'; {SWAP}"
    ));

    project.sh(&format!("printf two >> server; {SWAP}"));
    project
        .try_sh("dunnage gate example/demo:2-cpu --exec false")
        .expect(1, &[]);
    project.try_sh(SWAP).expect(1, &["failed its last gate"]);

    project.sh(&format!("VERSION=3 dunnage swap {GATED} --to oci:../three"));
    project
        .try_sh(&format!("dunnage gate {GATED} --exec false"))
        .expect(1, &["failed   exec"]);
    for later in [
        "verify example/demo:3-cpu",
        "swap oci:../three",
        "deploy oci:../three --dir ../opt",
    ] {
        project
            .try_sh(&format!("dunnage {later}"))
            .expect(1, &["failed its last gate: exec"]);
    }
    project
        .try_sh(SWAP)
        .expect(1, &["failed its last gate: exec"]);
}

#[test]
fn a_run_counts_only_if_it_passed_finished_and_was_of_this_version() {
    let project = gated_demo();
    project.write("matrix.toml", "last_check = 'done'");
    let gate_with = |version: &str, status: &str, last: &str| {
        let results = json!([
            {"check": "version", "status": status, "summary": "at /home/someone"},
            {"check": last, "status": "PASS"},
        ]);
        let meta = json!({
            "host": "http://gpu-box:1",
            "platform": "cpu",
            "version": version,
            "started_utc": "20270101T000000",
        });
        project.write(
            "../run.json",
            json!({"meta": meta, "results": results}).to_string(),
        );
        project.try_sh(&format!(
            "SECRET=hunter2 dunnage gate {GATED} --run ../run.json \
                --exec 'true hunter2' --record checksums/1.json"
        ))
    };

    gate_with("1", "FAIL", "done").expect(1, &["did not pass", "version"]);
    project
        .try_sh(SWAP)
        .expect(1, &["failed its last gate: preflight runs"]);

    project.replace("../run.json", "FAIL", "SKIP");
    project.replace("../run.json", "PASS", "SKIP");
    project
        .try_sh(&format!("dunnage gate {GATED} --run ../run.json"))
        .expect(1, &["skipped every check"]);
    project
        .try_sh(&format!(
            "dunnage gate {GATED} --run ../run.json --stamp 0.9"
        ))
        .expect(2, &["stamped 1, not 0.9"]);

    gate_with("1", "PASS", "more").expect(1, &["cut short"]);
    gate_with("1.1", "PASS", "done").expect(1, &["measured on 1.1"]);
    gate_with("1", "PASS", "done").expect(0, &["passed   preflight runs"]);

    let record = project.read("checksums/1.json");
    assert!(record.contains("https://in-toto.io/Statement/v1"));
    assert!(record.contains("/usr/lib/demo/more/b.dat"));
    for private in [
        "gpu-box",
        "someone",
        "hunter2",
        project.outside("").to_str().unwrap(),
    ] {
        assert!(!record.contains(private), "{private}");
    }
}

#[test]
fn a_file_that_leaves_the_front_is_refused() {
    let project = Project::demo();
    project.append(
        "payloads/server.toml",
        "[[files]]\nlink = \"server\"\nto = \"/usr/bin/alias\"\n",
    );
    project.sh(&format!(
        "VERSION=1 dunnage image --arch cpu
        dunnage gate {GATED} --exec true
        sed -i '4,$d' payloads/server.toml"
    ));
    project.try_sh(SWAP).expect(1, &["/usr/bin/alias: removed"]);
}

#[test]
fn a_swap_of_a_given_binary_installs_and_gates_as_the_gated_image_does() {
    let project = Project::demo();
    project.replace(
        "images/demo.toml",
        "[config]",
        "install_root = \"/usr\"\n[config]",
    );
    project.sh("VERSION=1 dunnage image --arch cpu --to oci:../a:1
        dunnage gate oci:../a:1 --exec true
        rm -r ../cache
        cp -r ../a ../b");
    project.sh("printf two >> server
        for from in a b; do
            VERSION=2 dunnage swap oci:../$from:1 --binary server
        done
        rm -r ../b");
    project.sh("dunnage deploy example/demo:2-cpu --dir ../opt
        cmp server ../opt/current/bin/server");
    project.sh("dunnage gate example/demo:2-cpu --exec true
        VERSION=3 dunnage swap example/demo:2-cpu");
}

#[test]
fn against_compares_any_two_images() {
    let project = gated_demo();
    project.sh("VERSION=2 dunnage image --arch cpu
        printf A > vendor/libs/a.dat
        echo 'cmd = [\"x\"]' >> images/demo.toml
        VERSION=3 dunnage image --arch cpu");
    project
        .try_sh(&format!(
            "dunnage verify example/demo:2-cpu --against {GATED}"
        ))
        .expect(0, &["only /usr/bin/server differs"]);
    project
        .try_sh(&format!(
            "dunnage verify example/demo:3-cpu --against {GATED}"
        ))
        .expect(1, &["/usr/lib/demo/a.dat: content differs", "config Cmd"]);
}

#[test]
fn listed_inputs_are_compared_with_the_work_tree_through_git() {
    let project = Project::demo();
    project.append(
        "images/demo.toml",
        "\n[adopt]\nnative = [\"vendor\", \"!**/*.md\"]\n",
    );
    project.sh("git init -q
        git add .
        git commit -qm one
        VERSION=1 dunnage image --arch cpu
        printf two >> server");
    project.sh(&format!(
        "dunnage gate {GATED} --exec true --commit HEAD; echo words > vendor/README.md"
    ));
    project.try_sh(SWAP).expect(0, &["listed, not derived"]);

    for (change, named) in [
        ("printf A > vendor/libs/a.dat", "a.dat"),
        ("touch vendor/new", "vendor/new"),
        ("git rm -q vendor/libs/link", "link"),
    ] {
        project
            .try_sh(&format!("{change}; {SWAP}"))
            .expect(1, &["native inputs differ", named]);
        project
            .try_sh(&format!(
                "git add vendor
                git commit -qm more
                {SWAP}"
            ))
            .expect(1, &[named]);
        project.sh(&format!("git reset -q --hard HEAD~; {SWAP}"));
    }

    project.replace("images/demo.toml", "\"vendor\"", "\"vnedor\"");
    project
        .try_sh(SWAP)
        .expect(1, &["images/demo.toml [adopt]"]);
    project
        .try_sh(&format!("dunnage gate {GATED} --exec true --commit HEAD"))
        .expect(2, &["`vnedor` matches nothing"]);
}
