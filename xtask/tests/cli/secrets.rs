//! What must not ship: ignored files, keys, git's own files and links that would dangle.

use crate::support::Project;

const BUILD: &str = "dunnage image --arch cpu";
const LIST: &str = "dunnage payload --arch cpu --out ../out.tgz >&2; tar -tzf ../out.tgz";
const NEW_KEY: &str = "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out";
const LIBS: &str = "payloads/libs.toml";
const THROUGH_A_STEP: &str = r#"
[source.libs]
path = "vendor/libs"

[[files]]
step = "libs"
to = "/usr/lib/demo"
"#;

/// The demo in git, with `rules` for its libraries and `ignore` as its `.gitignore`.
fn checkout(rules: Option<&str>, ignore: &str) -> Project {
    let project = Project::demo();
    if let Some(rules) = rules {
        project.write(LIBS, rules);
    }
    project.write(".gitignore", ignore);
    project.sh("git init -q; git add .; git commit -qm one");
    project
}

#[test]
fn a_file_that_git_ignores_stops_the_build_until_the_rule_decides() {
    for rules in [None, Some(THROUGH_A_STEP)] {
        let project = checkout(rules, ".env\n*.log\n!kept.log\n");
        project.sh("cd vendor/libs; mkdir new only; echo 1 > new/.env; echo 2 > new/kept.log
            echo 3 > only/a.log; git init -q nested; echo token > nested/.gitignore; echo 4 > nested/token");
        let refused = project
            .try_sh(BUILD)
            .expect(2, &["new/.env", "only/a.log", "nested/token", "ignored = "]);
        assert!(!refused.stderr.contains("kept.log"));

        project.append(LIBS, "ignored = \"leave\"\n");
        let listed = project.sh(LIST);
        assert!(listed.contains("kept.log") && listed.contains("a.dat"));
        for name in [".env", "a.log", "token", ".git/"] {
            assert!(!listed.contains(name), "{listed}");
        }
        project.replace(LIBS, "leave", "take");
        assert!(project.sh(LIST).contains("new/.env"));
    }
}

#[test]
fn a_cached_image_does_not_hide_a_file_that_is_ignored_now() {
    for rules in [None, Some(THROUGH_A_STEP)] {
        let project = checkout(rules, "");
        project.sh(&format!(
            "export VERSION=1; echo x > vendor/libs/late; sleep 0.1; {BUILD}"
        ));
        project
            .try_sh(&format!("echo late > .git/info/exclude; VERSION=1 {BUILD}"))
            .expect(2, &["git ignores", "late"]);
    }
}

#[test]
fn what_is_ignored_as_a_whole_is_meant() {
    for rules in [None, Some(THROUGH_A_STEP)] {
        let project = checkout(rules, "vendor/\nserver\n");
        assert!(project.sh(LIST).contains("a.dat"));
    }
    let project = checkout(None, "*.dat\n");
    project.try_sh(BUILD).expect(2, &["a.dat"]);
    project.replace(LIBS, "vendor/libs", "vendor/libs/*.dat");
    assert!(project.sh(LIST).contains("a.dat"));
}

#[test]
fn saying_take_changes_no_input_of_a_gate() {
    let project = checkout(None, "");
    project.sh(&format!(
        "VERSION=1 {BUILD}; dunnage gate example/demo:1-cpu --exec true"
    ));
    project.append(LIBS, "ignored = \"take\"\n");
    project.sh("printf two >> server; VERSION=2 dunnage swap example/demo:1-cpu");
}

#[test]
fn a_private_key_ships_only_when_it_is_named() {
    for rules in [None, Some(THROUGH_A_STEP)] {
        let project = checkout(rules, "");
        project.sh(&format!(
            "{NEW_KEY} ../key; openssl req -x509 -key ../key -subj /CN=a -out vendor/libs/cert.pem; {BUILD}
            cat vendor/libs/cert.pem ../key > vendor/libs/both"
        ));
        project
            .try_sh(BUILD)
            .expect(2, &["private keys", "demo/both"]);

        let unnamed = project.read(LIBS);
        let named = "exclude = [\"both\"]\n[[files]]\nfrom = \"vendor/libs/both\"\nto = \"/usr/lib/demo/\"\n";
        project.append(LIBS, named);
        assert!(project.sh(LIST).contains("demo/both"));

        // The layer is the same, and is in the cache now.
        project.write(LIBS, unnamed);
        project.try_sh(BUILD).expect(2, &["private keys"]);
    }
}

#[test]
fn the_test_keys_in_an_archive_that_a_step_unpacks_raise_no_alarm() {
    let project = Project::with_toolchains();
    project.write_demo();
    project.sh(&format!(
        "{NEW_KEY} test.key; tar -cf vendor.tar test.key; rm test.key"
    ));
    let rules = r#"
        [command.unpack]
        inputs = ["vendor.tar"]
        host_tools = ["tar"]
        run = 'tar -C "$OUT" -xf vendor.tar'

        [[files]]
        step = "unpack"
        to = "/opt/vendor"
    "#;
    project.write(LIBS, rules);
    project.sh("dunnage lock");
    assert!(project.sh(LIST).contains("opt/vendor/test.key"));
}

#[test]
fn the_signing_key_never_ships() {
    let project = Project::demo();
    project.sh(&format!("{NEW_KEY} ../key; cp ../key vendor/libs/innocent"));
    let outright = "[[files]]\nfrom = \"vendor/libs/innocent\"\nto = \"/x\"\n";
    for rules in [&project.read(LIBS), THROUGH_A_STEP, outright] {
        project.write(LIBS, rules);
        project
            .try_sh(&format!("{BUILD} --key ../key"))
            .expect(2, &["innocent` is the signing key"]);
    }

    project.sh(&format!("{NEW_KEY} ../other; {BUILD} --key ../other"));
    project
        .try_sh(&format!("{BUILD} --key ../key"))
        .expect(2, &["signing key"]);
}

#[test]
fn nothing_of_dot_git_ships_under_any_name() {
    let project = checkout(None, "");
    project.sh("ln -s .git history; ln -s .git/config settings");
    for from in [".git", ".git/config", "history", "settings", "history/HEAD"] {
        for rules in [
            format!("[[files]]\nfrom = \"{from}\"\nto = \"/x\"\n"),
            THROUGH_A_STEP.replace("vendor/libs", from),
        ] {
            project.write(LIBS, rules);
            project.try_sh(BUILD).expect(2, &["never ships"]);
        }
    }
}

#[test]
fn a_link_out_of_a_model_cache_must_not_dangle() {
    let project = Project::demo();
    project.sh(
        "mkdir vendor/blobs; echo weights > vendor/blobs/1a; ln -s ../blobs/1a vendor/libs/model
        ln -s /dev/stdout vendor/libs/log; ln -s ../only/in/the/image vendor/libs/later",
    );
    let refused = project
        .try_sh(BUILD)
        .expect(2, &["/usr/lib/demo/model -> ../blobs/1a"]);
    assert!(!refused.stderr.contains("stdout") && !refused.stderr.contains("later"));

    let blobs = "[[files]]\nfrom = \"vendor/blobs\"\nto = \"/usr/lib/blobs\"\n";
    project.append(LIBS, blobs);
    project.sh(BUILD);
}
