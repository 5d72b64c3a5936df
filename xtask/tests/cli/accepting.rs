//! Findings that a recipe or a file accepts, from the build to `verify`.

use crate::support::Project;

const NAME: &str = "failure:broken-link:/usr/lib/libv.so.1:/mounted/libv.so.1";

fn acceptance(name: &str, reason: &str) -> String {
    format!("\n[[accept]]\nfinding = '{name}'\nreason = '{reason}'\n")
}

#[test]
fn what_a_recipe_accepts_holds_for_check_gate_and_swap() {
    let project = Project::demo();
    let link = "[[files]]\nto = '/usr/lib/libv.so.1'\nlink = '/mounted/libv.so.1'\n";
    project.append("payloads/libs.toml", link);
    let build = "dunnage image --arch cpu --to oci:out:v1";
    project
        .try_sh(build)
        .expect(1, &[&format!("name: {NAME}\n")]);

    project.append("images/demo.toml", &acceptance(NAME, " "));
    project
        .try_sh(build)
        .expect(2, &["images/demo.toml", "is blank"]);

    project.replace("images/demo.toml", "' '", "'a volume has it'");
    project.append(
        "images/demo.toml",
        &acceptance("warning:gone", "it was there"),
    );
    let of_other_builds = acceptance("warning:other", "for NVIDIA") + "arch = ['sm_*']\n";
    project.append("images/demo.toml", &of_other_builds);
    let accepted = format!("accepted: {NAME} (a volume has it)");
    let both = [&accepted, "no longer found: warning:gone (it was there)"];
    project.try_sh(build).expect(0, &both);

    // Away from the project and its store, the image's provenance carries them.
    let elsewhere = |verb: &str| {
        project.try_sh(&format!(
            "cd ..; DUNNAGE_CACHE=other dunnage {verb} oci:project/out:v1"
        ))
    };
    let summary = "1 accepted, 1 unused acceptance;";
    elsewhere("check").expect(0, &["reason: a volume has it", summary]);
    elsewhere("gate --exec true --record gate.json").expect(0, &both);
    elsewhere("verify").expect(0, &both);
    let record = &project.sh_json("cat ../gate.json")["predicate"];
    assert_eq!(record["accepted"][0]["name"], NAME);
    assert_eq!(record["accepted"][0]["reason"], "a volume has it");

    project.sh("echo two >> server; dunnage swap oci:out:v1 --binary server --to oci:out:v2");
    project.try_sh("dunnage verify oci:out:v2").expect(0, &both);
}

#[test]
fn a_file_accepts_findings_for_check() {
    let project = Project::new();
    project.sh("mkdir -p root/usr/lib; ln -s /mounted/libv.so.1 root/usr/lib/");
    project.try_sh("dunnage check ./root").expect(1, &[NAME]);

    let check = "dunnage check ./root --accept known.toml";
    project.try_sh(check).expect(2, &["known.toml"]);
    project.write("known.toml", "[[acept]]");
    project.try_sh(check).expect(2, &["missing field `accept`"]);
    project.write(
        "known.toml",
        acceptance("/usr/lib/libv.so.1", "a volume has it"),
    );
    project
        .try_sh(check)
        .expect(2, &["is not the name of a finding"]);

    project.write("known.toml", acceptance(NAME, "a volume has it"));
    let report = project.json(check);
    assert_eq!(report["checks"]["links"], "passed");
    assert_eq!(report["accepted"][0]["path"], "/usr/lib/libv.so.1");
}
