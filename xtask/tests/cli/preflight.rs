//! What the recipes and the command line show is refused before any step runs.

use crate::support::Project;

const IMAGE: &str = "images/demo.toml";
const LIBS: &str = "payloads/libs.toml";
const FRONT: &str = "payloads/server.toml";

/// The demo, with a front that comes from a step.
fn with_a_step() -> Project {
    let project = Project::demo();
    project.sh("mkdir front; mv server front");
    let rules = "[source.s]\npath = \"front\"\n[[files]]\nstep = \"s\"\nto = \"/usr/bin\"\n";
    project.write(FRONT, rules);
    project
}

#[track_caller]
fn expect_early(project: &Project, command: &str, status: i32, words: &str) {
    let ran = project.try_sh(command).expect(status, &[words]);
    assert!(!ran.stderr.contains("running"), "{}", ran.stderr);
}

#[test]
fn a_bad_rule_costs_no_step() {
    let cases = [
        ("from = ''\nto = '/x'", "`from` is empty"),
        ("from = '/etc/hosts'\nto = '/x'", "`from` is absolute"),
        ("step = 's'\nto = '/../x'", "climbs out"),
        ("step = 's'\nto = ''", "`to` must name"),
        ("step = 's'\nto = '/.wh.x'", "`.wh.`"),
        ("step = 's'\nto = '/x'\nmode = 777", "`mode` is octal"),
        ("step = 's'\nto = '/x'\nexclude = ['[']", "bad pattern"),
        ("step = 's'\nto = '/x'\nfrom = 'a['", "bad pattern"),
        ("step = 's'\nto = '/x'\nclosure = true", "`closure` needs"),
        ("step = 's'\nto = '/x'\nowner = 'a b'", "not an owner"),
        ("step = 's'\nto = '/x'\nowner = 'nobody'", "no `nobody`"),
        ("step = 's'\nto = '/usr/lib/demo/a.dat'", "two rules claim"),
        ("step = 's'\nto = '/usr/lib/demo/a.dat/x'", "is inside"),
        ("link = 'x'\nto = '/usr/lib/demo/a.dat'", "two rules claim"),
    ];
    for (rule, words) in cases {
        let project = with_a_step();
        project.append(LIBS, &format!("[[files]]\n{rule}\n"));
        expect_early(&project, "dunnage image --arch cpu", 2, words);
    }
}

#[test]
fn an_empty_payload_file_is_refused() {
    for text in ["", "\u{feff}\r\n", "# The libraries.\n"] {
        let project = with_a_step();
        project.write(LIBS, text);
        let words = "payloads/libs.toml is empty";
        expect_early(&project, "dunnage image --arch cpu", 2, words);
    }
}

#[test]
fn a_bad_image_recipe_costs_no_step() {
    let cases = [
        ("install_root = '/../x'\n[config]", "`install_root`"),
        ("install_omits = ['lib']\n[config]", "`install_omits`"),
        ("users.app.uid = 0\n[config]", "uid 0 is root"),
        ("[config]\nuser = 'app'", "[users.app]"),
        ("[config]\nhealthcheck.test = ['x']", "`test` is"),
        ("[config]\nhealthcheck.test = 'true'", "runs /bin/sh"),
        (
            "[config]\nhealthcheck = { test = ['NONE'], timeout = '30' }",
            "not a duration",
        ),
    ];
    for (keys, words) in cases {
        let project = with_a_step();
        project.replace(IMAGE, "[config]", keys);
        expect_early(&project, "dunnage image --arch cpu", 2, words);
    }
}

#[test]
fn a_bad_command_line_costs_no_step() {
    let project = with_a_step();
    project.replace(IMAGE, "[config]", "install_root = '/opt'\n[config]");
    let cases = [
        ("image --platform darwin/arm64", "use --arch metal"),
        ("image --key ../absent", "absent"),
        ("image --to vendor", "no image"),
        ("image --to oci:vendor", "not an OCI layout"),
        ("image --to oci:front/server/x", "not a folder"),
        (
            "image --to oci-archive:images/demo.toml",
            "not an OCI archive",
        ),
        (
            "image --to oci-archive:../a --to docker-archive:../a",
            "one file",
        ),
        ("image --cache-to oci:vendor", "not an OCI layout"),
        ("payload --out ../a.tgz", "/usr/bin: outside /opt"),
    ];
    for (arguments, words) in cases {
        expect_early(
            &project,
            &format!("dunnage {arguments} --arch cpu"),
            2,
            words,
        );
    }
    project
        .try_sh("dunnage image --arch cpu")
        .expect(0, &["running"]);
}

#[test]
fn a_front_that_cannot_hold_the_entrypoint_costs_no_step() {
    let project = with_a_step();
    project.sh("VERSION=1 dunnage image --arch cpu; dunnage gate example/demo:1-cpu --exec true");
    project.sh("printf two >> front/server");
    project.replace(FRONT, "/usr/bin", "/opt/bin");
    expect_early(&project, "dunnage image --arch cpu", 1, "no rule puts it");
    let swap = "dunnage swap example/demo:1-cpu";
    expect_early(&project, swap, 2, "does not hold the front");

    project.append(LIBS, "[[files]]\nlink = '/opt/bin'\nto = '/usr/bin'\n");
    project.sh("dunnage image --arch cpu");
}
